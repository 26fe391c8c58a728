"""The names and places that no two feeds may both use."""

from collections.abc import Hashable, Iterator

from icefeed.config.settings import STATE_SUFFIXES, Settings
from icefeed.errors import Problem

_Claim = tuple[Hashable, Hashable, Problem]
"""What is claimed, for what, and the mistake if another feed has it for something else."""


class Claims:
    """Two feeds may load one table, if each has a name of its own."""

    def __init__(self) -> None:
        self._taken: dict[Hashable, tuple[Hashable, str]] = {}

    def clash(self, settings: Settings, owner: str) -> tuple[str, Problem] | None:
        """With whom, and the mistake."""
        for what, use, mistake in _claims(settings, owner):
            other_use, other = self._taken.get(what, (use, owner))
            if other_use != use:
                return other, Problem(mistake.key, mistake.message.replace("{other}", other))
        return None

    def take(self, settings: Settings, owner: str) -> Problem | None:
        """Or returns the mistake."""
        if found := self.clash(settings, owner):
            return found[1]
        self._taken |= {what: (use, owner) for what, use, _ in _claims(settings, owner)}
        return None


def _claims(settings: Settings, owner: str) -> Iterator[_Claim]:
    to, job = settings.destination, settings.job
    yield (
        job.lower(),
        owner,
        Problem(
            "name",
            f"{job} is also the name of {{other}}, and the two would share one record of what "
            "has loaded. Give either another destination.table or `name`.",
        ),
    )
    catalog = (to.catalog, to.warehouse, *sorted(settings.catalog.items()))
    schema, stem = to.state_in()
    table = f"{to.namespace}.{to.table}".lower()
    names = {"": table} | {suffix: f"{schema}.{stem}{suffix}".lower() for suffix in STATE_SUFFIXES}
    for suffix, name in names.items():
        yield (
            (catalog, name),
            (table, schema, suffix, owner if to.takes_snapshots else None),
            Problem(
                "destination.table",
                f"{{other}} needs the name {name} too, and one of the two for a "
                "ledger, for rejects or to replace all its rows. Change it, or give both the same "
                "destination.state_schema.",
            ),
        )
        if to.location:
            yield (
                ("place", to.location.rstrip("/") + suffix),
                (table, suffix),
                Problem(
                    "destination.location", "is also that of {other}. Give each table its own."
                ),
            )
