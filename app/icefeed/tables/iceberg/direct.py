"""Decides whether Python can write a table's files, and tells it how."""

from dataclasses import replace

from icefeed.logs import hide_secrets
from icefeed.schema.types import DOUBLE, FLOAT, UUID, Scalar, walk
from icefeed.staging.layout import TableLayout
from icefeed.staging.parquet import CODECS
from icefeed.storage.access import AwsAccess, from_s3a, s3a_options
from icefeed.storage.files import bucket_and_key, is_local, is_s3
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.jvm import as_dict, iceberg, translated
from icefeed.tables.staged import Shape

_TRANSFORMS = {"identity", "void", "year", "month", "day", "hour", "bucket", "truncate"}
_NEEDS_JVM = ("write.location-provider.impl", "encryption.key-id")
_IO_NEEDS_JVM = (
    "client.factory",
    "client.credentials-provider",
    "s3.write.tags.",
    "s3.access-points.",
)
_FILE_NAME = "name"


class NotDirect(Exception):
    """Only Spark's writer can honour this table; the message says why."""


def direct_layout(table: IcebergTable, shape: Shape, spark_conf: dict[str, str]) -> TableLayout:
    properties = table.properties()
    _check_table(shape, properties)
    with translated(f"read {table.name}"):
        if table.handle.sortOrder().isSorted():
            raise NotDirect("it has a sort order")
        prefix = (
            table.handle.locationProvider().newDataLocation(_FILE_NAME).removesuffix(_FILE_NAME)
        )
        if not (is_s3(prefix) or is_local(prefix)):
            raise NotDirect("it is neither on S3 nor in a local folder")
        metrics = iceberg("MetricsConfig").forTable(table.handle)
        leaves = [
            path[-1].id or 0 for path in walk(shape.schema) if isinstance(path[-1].type, Scalar)
        ]
        return TableLayout(
            shape.schema,
            shape.spec_id,
            shape.partitions,
            {k: v for k, v in properties.items() if k.startswith(("write.", "parquet."))},
            {leaf: metrics.columnMode(leaf).toString() for leaf in leaves},
            prefix,
            _access(table, prefix, spark_conf) if is_s3(prefix) else AwsAccess(),
        )


def takes_probe(table: IcebergTable, url: str) -> bool:
    """Whether Iceberg finds the file that Python wrote, which is then removed."""
    with translated(f"look into the folder of {table.name}"):
        found = bool(table.handle.io().newInputFile(url).exists())
        if found:
            table.handle.io().deleteFile(url)
        return found


def _check_table(shape: Shape, properties: dict[str, str]) -> None:
    types = {path[-1].id: path[-1].type for path in walk(shape.schema)}
    if properties.get("write.format.default", "parquet").lower() != "parquet":
        raise NotDirect("its files are not Parquet")
    if properties.get("write.parquet.compression-codec", "gzip").lower() not in CODECS:
        raise NotDirect("of its compression codec")
    for key in properties.keys() & _NEEDS_JVM:
        raise NotDirect(f"it sets {key}")
    if UUID in types.values():
        raise NotDirect("it has a uuid column")
    for field in shape.partitions:
        if field.transform not in _TRANSFORMS or types.get(field.source_id) in (FLOAT, DOUBLE):
            raise NotDirect(f"of its partition field {field.name}")


def _access(table: IcebergTable, prefix: str, spark_conf: dict[str, str]) -> AwsAccess:
    io = table.handle.io()
    if io.getClass().getSimpleName() == "HadoopFileIO":
        options = s3a_options(spark_conf, bucket_and_key(prefix)[0])
        for key in options.keys() & {"encryption.algorithm", "assumed.role.arn", "acl.default"}:
            raise NotDirect(f"Spark sets fs.s3a.{key}")
        return from_s3a(options)
    options = as_dict(io.properties())
    hide_secrets(options)
    if options.get("s3.remote-signing-enabled", "").lower() == "true":
        raise NotDirect("its catalog signs each request")
    for key in options:
        if key.startswith(_IO_NEEDS_JVM):
            raise NotDirect(f"its catalog sets {key}")
    access = AwsAccess(
        options.get("s3.endpoint"),
        options.get("client.region"),
        options.get("s3.access-key-id"),
        options.get("s3.secret-access-key"),
        options.get("s3.session-token"),
    )
    return replace(access, upload_arguments=_upload_arguments(options))


def _upload_arguments(options: dict[str, str]) -> tuple[tuple[str, str], ...]:
    encryption = options.get("s3.sse.type", "none").lower()
    algorithms = {"none": None, "s3": "AES256", "kms": "aws:kms", "dsse-kms": "aws:kms:dsse"}
    if encryption not in algorithms:
        raise NotDirect(f"its catalog sets s3.sse.type={encryption}")
    arguments = {
        "ServerSideEncryption": algorithms[encryption],
        "SSEKMSKeyId": options.get("s3.sse.key") if "kms" in encryption else None,
        "ACL": options.get("s3.acl"),
        "StorageClass": options.get("s3.write.storage-class"),
    }
    return tuple((name, value) for name, value in arguments.items() if value)
