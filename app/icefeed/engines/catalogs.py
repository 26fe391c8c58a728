"""Chooses the job's catalog, and says what follows: Spark's settings and jars, and the folders.

Both engines use it, and it needs no JVM. `conf` is always Spark's settings, as a mapping.
"""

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
from icefeed.config.settings import OWN_CATALOG, Settings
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
from icefeed.ledger.tables import configured_locations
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
    """The SQLite file, if this is the embedded Iceberg catalog."""
    options: dict[str, str] = field(default_factory=dict, repr=False)
    """The settings to add to Spark's, under Spark's keys."""
    delta_folder: Callable[[str], str | None] = lambda _schema: None
    """Gives the folder of a schema's Delta tables, if no metastore knows them."""
    warehouse: Path | None = None
    """The local folder in which icefeed keeps its own catalog, or its Delta tables."""
    locations: Mapping[str, str] = field(default_factory=dict)
    """The folders that `destination.location` gives to the embedded catalog's tables."""
    settings: Settings | None = field(default=None, repr=False, compare=False)
    """The settings of the job for which the embedded catalog is opened."""

    def properties(self, conf: Mapping[str, str]) -> dict[str, str]:
        """Returns the catalog's properties under Iceberg's own keys. `conf` overrides `options`."""
        prefix = f"{_PREFIX}{self.name}."
        return {
            k.removeprefix(prefix): v
            for k, v in {**self.options, **conf}.items()
            if k.startswith(prefix)
        }


def is_local_master(master: str) -> bool:
    return bool(re.fullmatch(r"local(\[.*\])?", master))


def choose_catalog(settings: Settings, conf: Mapping[str, str]) -> CatalogChoice:
    """Returns the catalog for the job's tables. It opens and creates nothing.

    For Iceberg, the config's own `catalog` comes first. Then comes the one of Spark's catalogs that
    `destination.catalog` names, or Spark's default or only one. The embedded one comes last.
    """
    if settings.destination.format == "delta":
        return _for_delta(settings, conf)
    if settings.catalog:
        return CatalogChoice(OWN_CATALOG, options=_as_spark_conf(settings.catalog))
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
    """Returns the jars that the job needs and Spark lacks.

    They cover all of Spark's catalogs, since a query may name any of them.
    """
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
    if is_delta:
        hadoop_places += [location, conf.get("spark.sql.warehouse.dir", "")]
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


def check_own_catalog(choice: CatalogChoice, creates: bool) -> None:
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
    """Raises if the embedded catalog was copied, moved, or restored from a backup."""
    from icefeed.engines.embedded.outdated import check_up_to_date

    has_record = check_home(database, choice.locations)
    if choice.settings:
        check_up_to_date(
            database, choice.settings, choice.properties({}), is_surely_home=has_record
        )
    if creates and not has_record:
        record_home(database)


def own_places(settings: Settings, choice: CatalogChoice, conf: Mapping[str, str]) -> list[str]:
    """Returns the files and folders that the job writes besides its tables, on either engine."""
    places = [checkpoint_location(settings, choice, conf)]
    if warehouse := choice.warehouse:
        places.append(str(warehouse))
    if database := choice.embedded_database:
        places += [str(database), f"{database}-journal"]
    return places


def table_places(settings: Settings, choice: CatalogChoice, conf: Mapping[str, str]) -> list[str]:
    """Returns the folders that the job's tables will have, if the catalog has a usual layout."""
    destination = settings.destination
    names = [(destination.namespace, destination.table), *destination.state_tables.values()]
    homes = list(configured_locations(destination).values())
    if destination.format == "delta":
        return homes or _delta_homes(choice, names)
    if not homes:
        homes = _iceberg_homes(choice.properties(conf).get("warehouse", "").rstrip("/"), names)
    return [f"{home}/{folder}" for home in homes for folder in ("data", "metadata")]


def _delta_homes(choice: CatalogChoice, names: list[tuple[str, str]]) -> list[str]:
    """Returns the folders of these tables, as far as no metastore chooses them."""
    homes = []
    for schema, table in names:
        if folder := choice.delta_folder(schema):
            homes.append(f"{folder}/{table}")
    return homes


def _iceberg_homes(warehouse: str, names: list[tuple[str, str]]) -> list[str]:
    """Returns the possible folders of these tables. Some catalogs add `.db` to a schema's name."""
    if not warehouse:
        return []
    return [
        f"{warehouse}/{schema}{ending}/{table}" for schema, table in names for ending in ("", ".db")
    ]


def checkpoint_location(settings: Settings, choice: CatalogChoice, conf: Mapping[str, str]) -> str:
    """Returns the folder of Spark's checkpoint: the configured one, or else one for this job."""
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
    """Returns the place that the config or Spark names for checkpoints, if either does."""
    return settings.checkpoint_location or conf.get("spark.sql.streaming.checkpointLocation")


def _for_delta(settings: Settings, conf: Mapping[str, str]) -> CatalogChoice:
    """Chooses for Delta: Spark's metastore, else Spark's warehouse folder, else icefeed's."""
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
                options=options,
                delta_folder=lambda schema: top if schema == "default" else f"{top}/{schema}.db",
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
        options=options,
        delta_folder=lambda schema: f"file://{warehouse}/{schema}",
        warehouse=None if destination.location else warehouse,
    )


def _s3a_options(location: str) -> dict[str, str]:
    """Returns Hadoop's settings for S3's endpoint, since it does not read the SDK's variables."""
    if not is_s3(location):
        return {}
    env = os.environ
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    options = {
        "endpoint": endpoint,
        "path.style.access": "true" if endpoint else None,
        "endpoint.region": env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION"),
    }
    return {f"spark.hadoop.fs.s3a.{key}": value for key, value in options.items() if value}


def _embedded(settings: Settings, conf: Mapping[str, str]) -> CatalogChoice:
    """Chooses the embedded catalog: Iceberg's JDBC catalog, in a SQLite file in the warehouse."""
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
        embedded_database=database,
        options=_as_spark_conf(options),
        warehouse=database.parent,
        locations=configured_locations(settings.destination),
        settings=settings,
    )


def _as_spark_conf(properties: Mapping[str, str]) -> dict[str, str]:
    """Returns Spark's settings that define icefeed's own catalog with these properties."""
    options = {f"{_PREFIX}{OWN_CATALOG}.{key}": value for key, value in properties.items()}
    return options | {_PREFIX + OWN_CATALOG: ICEBERG_CATALOG}


def _s3_options(location: str, conf: Mapping[str, str]) -> dict[str, str]:
    """Returns the embedded catalog's properties for tables on S3, from Hadoop's settings."""
    if not is_s3(location):
        return {}
    bucket, _ = bucket_and_key(location)
    s3a = s3a_options(conf, bucket)
    access = from_s3a(s3a)
    try:
        encryption = s3a_encryption(s3a)
    except NeedsSpark:  # Only Hadoop's own client can encrypt in this way.
        return {"io-impl": "org.apache.iceberg.hadoop.HadoopFileIO"}
    env = os.environ
    endpoint = access.endpoint or env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    # Java's SDK reads AWS_REGION alone, and insists on a region even for another vendor's store.
    region = access.region or env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
    if endpoint and not region:
        region = "us-east-1"
    options = {
        "io-impl": _BY_SCHEME,
        "s3.endpoint": endpoint,
        "s3.path-style-access": "true" if endpoint else None,
        "client.region": region,
        "s3.access-key-id": access.access_key,
        "s3.secret-access-key": access.secret_key,
        "s3.session-token": access.session_token,
    } | encryption
    return {key: value for key, value in options.items() if value}


def _gcs_options(location: str, endpoint: str | None) -> dict[str, str]:
    """Returns the embedded catalog's properties for tables on GCS."""
    if cloud_of(location) != "gcs":
        return {}
    options = {"io-impl": _BY_SCHEME}
    if endpoint:
        options["gcs.service.host"] = endpoint
    if gcs.from_config(endpoint, {}).is_anonymous:  # Java would ask the machine for a project.
        options |= {"gcs.no-auth": "true", "gcs.project-id": "icefeed"}
    return options
