"""The names and places that no two feeds may both use."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from icefeed.config.settings import Settings
from icefeed.errors import Problem


class Clash(NamedTuple):
    """A name or place that another feed already uses for something else."""

    other_owner: str
    problem: Problem


@dataclass(frozen=True)
class _Claim:
    """One feed's use of a name or place."""

    resource: Hashable
    use: Hashable
    """What the feed needs it for. Feeds with an equal use may share the resource."""
    owner: str
    key: str
    """The config key to blame for a clash."""
    message: str
    """The message of a clash, in which `{other}` stands for the other owner."""


class Claims:
    """Records which feed uses each job name, table name and location.

    Two feeds may load one table, if each has a name of its own. An `owner` is what messages call
    a feed: its key in the config, or its folder.
    """

    def __init__(self) -> None:
        self._by_resource: dict[Hashable, _Claim] = {}

    def clash(self, settings: Settings, owner: str) -> Clash | None:
        """Returns the feed's first clash with a feed that has been recorded, if there is one."""
        for claim in _claims(settings, owner):
            earlier = self._by_resource.get(claim.resource)
            if earlier and earlier.use != claim.use:
                message = claim.message.replace("{other}", earlier.owner)
                return Clash(earlier.owner, Problem(claim.key, message))
        return None

    def take(self, settings: Settings, owner: str) -> Problem | None:
        """Records the feed's claims. If one clashes, records none and returns the mistake."""
        if clash := self.clash(settings, owner):
            return clash.problem
        self._by_resource |= {claim.resource: claim for claim in _claims(settings, owner)}
        return None


def catalog_key(settings: Settings) -> Hashable:
    """Returns a key that is equal for feeds whose configs name the same catalog."""
    destination = settings.destination
    return destination.catalog, destination.warehouse, *sorted(settings.catalog.items())


def _claims(settings: Settings, owner: str) -> Iterator[_Claim]:
    """Yields the claim to the job's name, and those to each table's name and location."""
    destination = settings.destination
    yield _Claim(
        resource=settings.job.lower(),
        use=owner,
        owner=owner,
        key="name",
        message=f"{settings.job} is also the name of {{other}}, and the two would share one record "
        "of what has loaded. Give either another destination.table or `name`.",
    )
    state_schema, _ = destination.state_schema_and_stem()
    table = f"{destination.namespace}.{destination.table}".lower()
    names_by_suffix = {"": table}
    for suffix, schema_and_name in destination.state_tables.items():
        names_by_suffix[suffix] = ".".join(schema_and_name).lower()
    # A feed whose deliveries replace all rows can share its table with no other.
    sole_owner = owner if destination.takes_snapshots else None
    for suffix, name in names_by_suffix.items():
        yield _Claim(
            resource=(catalog_key(settings), name),
            use=(table, state_schema, suffix, sole_owner),
            owner=owner,
            key="destination.table",
            message=f"{{other}} needs the name {name} too, and one of the two for a ledger, for "
            "rejects or to replace all its rows. Change it, or give both the same "
            "destination.state_schema.",
        )
        if destination.location:
            yield _Claim(
                resource=("place", destination.location.rstrip("/") + suffix),
                use=(table, suffix),
                owner=owner,
                key="destination.location",
                message="is also that of {other}. Give each table its own.",
            )
