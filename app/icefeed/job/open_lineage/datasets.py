"""Names a feed's source and table, and describes the table's schema, as OpenLineage does."""

from openlineage.client.facet_v2 import schema_dataset

from icefeed.config.settings import Settings
from icefeed.discovery.paths.selection import Selection
from icefeed.schema.types import Field, Type, children
from icefeed.storage.files import bucket_and_key, canonical, escape_surrogates, is_local, local_path
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.table import Table

Name = tuple[str, str]
"""A dataset's namespace and name."""


def source_names(settings: Settings) -> list[Name]:
    """Returns the folders that the feed loads, or its queue if the config names none for sure."""
    selection = Selection.of(settings)
    if not selection.is_guessing:
        return list(dict.fromkeys(location_name(folder.root) for folder in selection.folders))
    if "://" in selection.source:
        return [location_name(selection.source)]
    _, project, _, subscription = selection.source.split("/")
    return [("pubsub", f"subscription:{project}:{subscription}")]


def table_name(table: Table) -> Name:
    """Returns the table's location, by which OpenLineage's listener for Spark knows it too."""
    if isinstance(table, IcebergTable):
        return location_name(table.location())
    return location_name(table.folders()[0])


def location_name(location: str) -> Name:
    url = escape_surrogates(canonical(location))
    if is_local(url):
        return "file", local_path(url)
    bucket, key = bucket_and_key(url)
    return f"{url.partition('://')[0]}://{bucket}", key.strip("/") or "/"


def schema_fields(type_: Type) -> list[schema_dataset.SchemaDatasetFacetFields]:
    return list(map(_schema_field, children(type_)))


def _schema_field(field: Field) -> schema_dataset.SchemaDatasetFacetFields:
    return schema_dataset.SchemaDatasetFacetFields(
        field.name, str(field.type), fields=schema_fields(field.type)
    )
