"""Which catalog the job uses, and what Spark must be given for it. No JVM is needed to decide."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from icefeed.clouds.aws.access import from_s3a, s3a_encryption, s3a_options
from icefeed.clouds.gcs import access as gcs
from icefeed.config.schemes import cloud_of
from icefeed.config.settings import OWN_CATALOG, STATE_SUFFIXES, Settings
from icefeed.engines.embedded.database import BUSY_SECONDS
from icefeed.engines.embedded.moved import check_home, record_home
from icefeed.engines.spark.platforms import (
    DELTA_EXTENSION,
    ICEBERG_CATALOG,
    ICEBERG_GCP,
    SQLITE,
    Jar,
    Jars,
)
from icefeed.errors import ConfigError, IcefeedError, NeedsSpark, NoCatalogYet
from icefeed.ledger.tables import locations_of
from icefeed.storage.files import bucket_and_key, canonical, for_hadoop, is_s3, local_path

_PREFIX = "spark.sql.catalog."
_SESSION = "spark_catalog"
_DELTA_CATALOG = "org.apache.spark.sql.delta.catalog.DeltaCatalog"
_BY_SCHEME = "org.apache.iceberg.io.ResolvingFileIO"
_EXTENSIONS = "spark.sql.extensions"
_OWN_S3_CLIENT = re.compile(r"^(glue|rest)$|iceberg\.(aws|rest)\.|ResolvingFileIO")


@dataclass(frozen=True)
class CatalogChoice:
    """A catalog by its name in Spark, with the settings that Spark lacks for it."""

    name: str
    embedded_database: Path | None = None
    options: dict[str, str] = field(default_factory=dict, repr=False)
    delta_folder: Callable[[str], str | None] = lambda _schema: None
    """Where the Delta tables of a schema are, if no metastore knows them."""
    warehouse: Path | None = None
    """Of the embedded catalog."""
    locations: Mapping[str, str] = field(default_factory=dict)
    """The folders that `destination.location` gives to the embedded catalog's tables."""
    settings: Settings | None = field(default=None, repr=False, compare=False)
    """Of the job for which the embedded catalog is opened."""

    def properties(self, conf: Mapping[str, str]) -> dict[str, str]:
        """In Iceberg's own names."""
        prefix = f"{_PREFIX}{self.name}."
        return {
            k.removeprefix(prefix): v
            for k, v in {**self.options, **conf}.items()
            if k.startswith(prefix)
        }


def is_local_master(master: str) -> bool:
    return bool(re.fullmatch(r"local(\[.*\])?", master))


def choose_catalog(settings: Settings, conf: Mapping[str, str]) -> CatalogChoice:
    if settings.destination.format == "delta":
        return _for_delta(settings, conf)
    if settings.catalog:
        return CatalogChoice(OWN_CATALOG, options=_as_sparks(settings.catalog))
    names = (key.removeprefix(_PREFIX) for key in conf if key.startswith(_PREFIX))
    configured = sorted(
        name for name in names if "." not in name and conf[_PREFIX + name] != _DELTA_CATALOG
    )
    wanted = settings.destination.catalog
    default = conf.get("spark.sql.defaultCatalog", "spark_catalog")
    if (wanted or default) in configured:
        return CatalogChoice(wanted or default)
    if wanted is None and len(configured) == 1:
        return CatalogChoice(configured[0])
    if wanted == OWN_CATALOG or (wanted is None and not configured):
        return _embedded(settings, conf)
    problem = f"Spark has no catalog {wanted!r}" if wanted else "none of Spark's is the default"
    raise ConfigError.at(
        "destination.catalog",
        f"{problem}. Set it to one of: {', '.join([*configured, OWN_CATALOG])}.",
    )


def needed_jars(
    settings: Settings,
    choice: CatalogChoice,
    conf: Mapping[str, str],
    jars: Jars,
    spark_has: Callable[[Jar], bool],
) -> list[Jar]:
    """For all of Spark's catalogs, since a query may name any of them."""
    options = {**choice.options, **conf}
    values = [value for key, value in options.items() if key.startswith(_PREFIX)]
    classes = " ".join([*values, options.get(_EXTENSIONS, "")])
    is_delta = settings.destination.format == "delta"
    location = settings.destination.location or ""
    uses_iceberg = not is_delta or "org.apache.iceberg" in classes
    needed = [jars.iceberg] if uses_iceberg else []
    if _DELTA_CATALOG in classes or DELTA_EXTENSION in classes:
        needed += jars.delta
    if any(value.startswith("jdbc:sqlite:") for value in values):
        needed.append(SQLITE)
    hadoop_places = [checkpoint_root(settings, conf) or ""]
    hadoop_places += [location, conf.get("spark.sql.warehouse.dir", "")] if is_delta else []
    # Whoever put Iceberg on the class path chose its storage jars too, and may have no network.
    if uses_iceberg and (choice.embedded_database or not spark_has(jars.iceberg)):
        if any(map(_OWN_S3_CLIENT.search, values)):
            needed.append(jars.iceberg_aws)
        else:
            hadoop_places += [*values, location]
        is_on_gcs = "gcs" in map(cloud_of, [*values, location])
        if "iceberg.gcp." in classes or (is_on_gcs and jars.iceberg_aws in needed):
            needed.append(ICEBERG_GCP)
    if any(map(is_s3, hadoop_places)) and not spark_has(jars.hadoop_aws[0]):
        needed += jars.hadoop_aws
    return [jar for jar in needed if not spark_has(jar)]


def check_exists(choice: CatalogChoice, creates: bool) -> None:
    """Raises unless icefeed's own catalog is at home and up to date, or may be created now.

    Either engine calls this before it opens the catalog, whatever it is opened for.
    """
    warehouse = choice.warehouse
    if warehouse is None:
        return
    catalog = choice.embedded_database or warehouse
    if catalog.exists():
        # Delta names its files relative to the table, so a copy of its folders is its own table.
        if choice.embedded_database:
            _check_embedded(choice, catalog, creates)
        return
    if not creates:
        raise NoCatalogYet(
            f"There is no catalog at {catalog} yet. `icefeed run` creates it, and `icefeed adopt "
            "CONF --tables` restores one that was lost; otherwise check destination.warehouse."
        )
    if choice.embedded_database and not choice.locations:
        _check_fit_for_urls(warehouse)
    try:
        warehouse.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise IcefeedError(
            f"Cannot create {warehouse}: {error.strerror}. Check destination.warehouse."
        ) from error


def _check_fit_for_urls(warehouse: Path) -> None:
    """Raises for a new warehouse whose files pyiceberg could not find by their URLs."""
    unfit = re.search(r"[#?]", str(warehouse))
    # One that has lost its catalog must still be able to adopt its tables.
    if unfit and not any(warehouse.rglob("*.metadata.json")):
        raise ConfigError.at(
            "destination.warehouse",
            f"{warehouse} has a {unfit[0]!r}, at which readers such as "
            "pyiceberg cut a file's path short. Set it to a folder without '#' or '?' in its path.",
        )


def _check_embedded(choice: CatalogChoice, database: Path, creates: bool) -> None:
    from icefeed.engines.embedded.outdated import check_up_to_date

    has_record = check_home(database, choice.locations)
    if choice.settings:
        check_up_to_date(database, choice.settings, choice.properties({}), has_record)
    if creates and not has_record:
        record_home(database)


def own_places(settings: Settings, choice: CatalogChoice, conf: Mapping[str, str]) -> list[str]:
    """What the job writes besides its tables, on either engine."""
    places = [checkpoint_location(settings, choice, conf)]
    if warehouse := choice.warehouse:
        places.append(str(warehouse))
    if database := choice.embedded_database:
        places += [str(database), f"{database}-journal"]
    return places


def table_places(settings: Settings, choice: CatalogChoice, conf: Mapping[str, str]) -> list[str]:
    """The folders that its tables will have, if the catalog keeps to the usual layouts."""
    to = settings.destination
    state, stem = to.state_in()
    names = [(to.namespace, to.table), *((state, stem + suffix) for suffix in STATE_SUFFIXES)]
    homes = list(locations_of(to).values())
    if to.format == "delta":
        return homes or [f"{top}/{name}" for s, name in names if (top := choice.delta_folder(s))]
    if not homes and (top := choice.properties(conf).get("warehouse", "").rstrip("/")):
        homes = [f"{top}/{s}{ending}/{name}" for s, name in names for ending in ("", ".db")]
    return [f"{home}/{folder}" for home in homes for folder in ("data", "metadata")]


def checkpoint_location(settings: Settings, choice: CatalogChoice, conf: Mapping[str, str]) -> str:
    location = settings.checkpoint_location
    if location is None:
        root = checkpoint_root(settings, conf)
        warehouse = choice.warehouse
        local_root = warehouse / "_checkpoints" if warehouse else Path(tempfile.gettempdir())
        destination = settings.destination
        # Jobs with one name may feed different tables.
        table = f"{choice.name}.{destination.namespace}.{destination.table}"
        digest = hashlib.sha256(f"{settings.job}\n{table}".encode()).hexdigest()[:8]
        name = f"icefeed-{quote(settings.job, safe='').replace('%', '_')[:80]}-{digest}"
        location = f"{(root or str(local_root)).rstrip('/')}/{name}"
    return for_hadoop(location)


def checkpoint_root(settings: Settings, conf: Mapping[str, str]) -> str | None:
    return settings.checkpoint_location or conf.get("spark.sql.streaming.checkpointLocation")


def _for_delta(settings: Settings, conf: Mapping[str, str]) -> CatalogChoice:
    destination = settings.destination
    if destination.catalog not in (None, OWN_CATALOG, _SESSION):
        raise ConfigError.at(
            "destination.catalog",
            f"Delta tables are kept in {_SESSION} or in folders, not in "
            f"{destination.catalog!r}. Remove the key.",
        )
    if DELTA_EXTENSION not in conf.get(_EXTENSIONS, DELTA_EXTENSION):
        raise ConfigError(f"Delta needs its extension. Add {DELTA_EXTENSION} to {_EXTENSIONS}.")
    if conf.get(_PREFIX + _SESSION, "").startswith("org.apache.iceberg"):
        raise ConfigError(
            f"Delta needs {_PREFIX}{_SESSION} = {_DELTA_CATALOG}. Give Iceberg's catalog another "
            "name."
        )
    options = {_EXTENSIONS: DELTA_EXTENSION, _PREFIX + _SESSION: _DELTA_CATALOG}
    options |= _s3a_options(destination.location or "")
    if destination.catalog != OWN_CATALOG:
        if conf.get("spark.sql.catalogImplementation") == "hive":
            return CatalogChoice(_SESSION, options=options)
        if root := conf.get("spark.sql.warehouse.dir"):
            top = (for_hadoop(root) if cloud_of(root) == "azure" else canonical(root)).rstrip("/")
            return CatalogChoice(
                _SESSION,
                None,
                options,
                lambda name: top if name == "default" else f"{top}/{name}.db",
            )
    master = conf.get("spark.master", "local")
    if not (is_local_master(master) or destination.location):
        raise ConfigError(
            f"Spark has no metastore, and executors on {master} cannot reach the driver's folder. "
            "Set destination.location or spark.sql.warehouse.dir to a place that they share."
        )
    warehouse = Path(local_path(destination.warehouse))
    return CatalogChoice(
        _SESSION,
        None,
        options,
        lambda name: f"file://{warehouse}/{name}",
        None if destination.location else warehouse,
    )


def _s3a_options(location: str) -> dict[str, str]:
    """Hadoop does not read the SDK's variables for the endpoint."""
    if not is_s3(location):
        return {}
    env = os.environ
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    options = {
        "endpoint": endpoint,
        "path.style.access": endpoint and "true",
        "endpoint.region": env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION"),
    }
    return {f"spark.hadoop.fs.s3a.{key}": value for key, value in options.items() if value}


def _embedded(settings: Settings, conf: Mapping[str, str]) -> CatalogChoice:
    master = conf.get("spark.master", "local")
    if not is_local_master(master):
        raise ConfigError(
            f"Spark has no catalog configured, and the embedded one cannot be used on {master}: "
            "it is a SQLite file and a folder on the driver's disk, which executors cannot reach "
            "and which would be lost with the driver. Set `catalog`, or run "
            "with a local master."
        )
    warehouse = local_path(settings.destination.warehouse)
    database = Path(warehouse, "catalog.db")
    options = {
        "type": "jdbc",
        "uri": f"jdbc:sqlite:{database}?busy_timeout={BUSY_SECONDS * 1000}",
        "jdbc.schema-version": "V1",
        "warehouse": f"file://{warehouse}",
        "cache-enabled": "false",
    }
    location = settings.destination.location or ""
    options |= _s3_options(location, conf) | _gcs_options(location, settings.gcs.endpoint)
    return CatalogChoice(
        OWN_CATALOG,
        database,
        _as_sparks(options),
        warehouse=database.parent,
        locations=locations_of(settings.destination),
        settings=settings,
    )


def _as_sparks(properties: Mapping[str, str]) -> dict[str, str]:
    own = {f"{_PREFIX}{OWN_CATALOG}.{key}": value for key, value in properties.items()}
    return own | {_PREFIX + OWN_CATALOG: ICEBERG_CATALOG}


def _s3_options(location: str, conf: Mapping[str, str]) -> dict[str, str]:
    if not is_s3(location):
        return {}
    access = from_s3a(s3a := s3a_options(conf, bucket_and_key(location)[0]))
    try:
        encryption = s3a_encryption(s3a)
    except NeedsSpark:
        return {"io-impl": "org.apache.iceberg.hadoop.HadoopFileIO"}
    env = os.environ
    endpoint = access.endpoint or env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    # Java's SDK reads AWS_REGION alone, and insists on a region even for another vendor's store.
    region = access.region or env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
    options = {
        "io-impl": _BY_SCHEME,
        "s3.endpoint": endpoint,
        "s3.path-style-access": endpoint and "true",
        "client.region": region or (endpoint and "us-east-1"),
        "s3.access-key-id": access.access_key,
        "s3.secret-access-key": access.secret_key,
        "s3.session-token": access.session_token,
    } | encryption
    return {key: value for key, value in options.items() if value}


def _gcs_options(location: str, endpoint: str | None) -> dict[str, str]:
    if cloud_of(location) != "gcs":
        return {}
    options = {"io-impl": _BY_SCHEME} | ({"gcs.service.host": endpoint} if endpoint else {})
    if gcs.from_config(endpoint, {}).is_anonymous:  # Java would ask the machine for a project.
        options |= {"gcs.no-auth": "true", "gcs.project-id": "icefeed"}
    return options
