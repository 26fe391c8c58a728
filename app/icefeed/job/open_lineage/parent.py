"""Reads which run of an orchestrator has started this one, from OpenLineage's variables."""

import json
import os
from uuid import UUID

from openlineage.client.facet_v2 import parent_run

from icefeed.logs import log

_Run = tuple[str, str, str]
"""A job's namespace and name, and the id of its run."""


def parent_facet(producer: str) -> parent_run.ParentRunFacet | None:
    """Returns the facet of the parent run, if one is given. Its root is by default itself."""
    try:
        runs = _from_context() or _from_ids()
        if not runs:
            return None
        (namespace, name, run_id), (root_namespace, root_name, root_id) = runs[0], runs[-1]
        root = parent_run.Root(
            parent_run.RootRun(str(UUID(root_id))), parent_run.RootJob(root_namespace, root_name)
        )
        return parent_run.ParentRunFacet(
            parent_run.Run(str(UUID(run_id))),
            parent_run.Job(namespace, name),
            root,
            producer=producer,
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        log.warning(
            "The run is reported without its parent: %r. Check OPENLINEAGE_CONTEXT, or give "
            "OPENLINEAGE_PARENT_ID as NAMESPACE/JOB/UUID.",
            error,
        )
        return None


def _from_context() -> list[_Run]:
    parent = json.loads(os.environ.get("OPENLINEAGE_CONTEXT") or "{}").get("parent") or {}
    return [
        (run["job"]["namespace"], run["job"]["name"], run["run"]["runId"])
        for run in (parent, parent.get("root"))
        if run
    ]


def _from_ids() -> list[_Run]:
    runs = []
    for variable in ("OPENLINEAGE_PARENT_ID", "OPENLINEAGE_ROOT_PARENT_ID"):
        if not (text := os.environ.get(variable)):
            break
        namespace, name, run_id = text.rsplit("/", 2)  # A namespace may be a URL.
        runs.append((namespace, name, run_id))
    return runs
