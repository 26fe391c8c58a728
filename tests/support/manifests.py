"""The files in docker/."""

import yaml

from tests.support.processes import ROOT

DOCKER = ROOT / "docker"


def manifest(name):
    """Its documents, by kind."""
    return {one["kind"]: one for one in yaml.safe_load_all((DOCKER / f"{name}.yaml").read_text())}


def instructions(word):
    lines = (DOCKER / "Dockerfile").read_text().splitlines()
    return [line.removeprefix(f"{word} ") for line in lines if line.startswith(f"{word} ")]
