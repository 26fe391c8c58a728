"""The files in docker/."""

import os
import re
import shutil
from collections import defaultdict
from pathlib import Path

import yaml

from tests.support.processes import ROOT

DOCKER = ROOT / "docker"
UNIT = DOCKER / "local" / "icefeed@.service"


def manifest(name):
    """Its documents, by kind."""
    return {one["kind"]: one for one in yaml.safe_load_all((DOCKER / f"{name}.yaml").read_text())}


def instructions(word, dockerfile="Dockerfile"):
    lines = (DOCKER / dockerfile).read_text().replace("\\\n", "").splitlines()
    return [line.removeprefix(f"{word} ") for line in lines if line.startswith(f"{word} ")]


def unit_settings(text):
    """Returns the values of each key in a systemd unit."""
    settings = defaultdict(list)
    for key, value in re.findall(r"^(\w+)=(.*)", text, re.MULTILINE):
        settings[key].append(value)
    return settings


def path_of_the_system():
    """Returns PATH without the tests' own Python, which has icefeed and all its dependencies."""
    folders = os.environ["PATH"].split(os.pathsep)
    return os.pathsep.join(folder for folder in folders if not folder.startswith(str(ROOT)))


class Image:
    """A folder in the place of an image, in which a Dockerfile's steps run."""

    def __init__(self, root, dockerfile, env):
        """`env` is what the base image sets."""
        self.root = root
        self.env = env | {"PATH": path_of_the_system(), "PYTHONPATH": ""}
        self._dockerfile = dockerfile

    def placed(self, text):
        return re.sub(r"(?<![\w/])/(app|data|etc|src|tmp)\b", rf"{self.root}/\1", text)

    def instructions(self, word):
        return instructions(word, self._dockerfile)

    def build(self, processes):
        (self.root / "tmp").mkdir()
        for *sources, target in map(str.split, self.instructions("COPY")):
            target = Path(self.placed(target))
            target.mkdir(parents=True, exist_ok=True)
            for source in (ROOT / source for source in sources):
                if source.is_dir():
                    shutil.copytree(source, target, dirs_exist_ok=True)
                else:
                    shutil.copy(source, target)
        arguments = dict(line.replace('"', "").split("=", 1) for line in self.instructions("ARG"))
        for command in map(self.placed, self.instructions("RUN")):
            processes.start("sh", "-c", command, env=self.env | arguments).succeed(seconds=1200)
        for name, value in (line.split("=", 1) for line in self.instructions("ENV")):
            self.env[name] = self.placed(value).replace("${PATH}", self.env["PATH"])
        shutil.rmtree(self.root / "src", ignore_errors=True)
