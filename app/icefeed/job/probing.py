"""What `check --connect` tries for a feed: all that its first batch will need."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import cast

from icefeed.clouds.aws.access import s3a_options, writing_as_s3a
from icefeed.clouds.aws.source import bucket_access, queue_access
from icefeed.clouds.stores import store_for, table_store
from icefeed.commands.check import Probe, inspect_tables, probe_queue, probe_source
from icefeed.config.schemes import cloud_of
from icefeed.engines.catalogs import choose_catalog
from icefeed.engines.spark.conf import checked_spark, is_submitted
from icefeed.engines.spark.java import find_java
from icefeed.engines.spark.platforms import installed_spark, supported
from icefeed.errors import NeedsSpark
from icefeed.feed.source import Source
from icefeed.job.wiring import Wiring, bucket_of
from icefeed.storage.files import bucket_and_key, is_s3
from icefeed.storage.store import put
from icefeed.tables.iceberg.layout import is_reachable


def probes_for(wiring: Wiring, source: Source) -> dict[str, Probe]:
    return {
        "engine": partial(_engine, wiring),
        **({} if source.selection.listed else _of_the_queue(wiring, source)),
        "source": partial(probe_source, source),
        "catalog": partial(_catalog, wiring),
    }


def _engine(wiring: Wiring) -> str:
    """Spark's own jars are checked whenever it starts."""
    if (why := wiring.why_spark(is_question=False)) is None:
        return "local, unless the table or its catalog needs Spark"
    version = checked_spark()
    if not (wiring.session or is_submitted()):
        supported("Spark", version := installed_spark())
        find_java(version)
    return f"Spark {version}, because {why}"


def _of_the_queue(wiring: Wiring, source: Source) -> dict[str, Probe]:
    if wiring.settings.source.cloud != "s3":
        return {"queue": partial(probe_queue, source)}
    from icefeed.clouds.aws.provisioning.cloud import Cloud
    from icefeed.clouds.aws.provisioning.diagnosis import diagnose_queue, diagnose_rule
    from icefeed.clouds.aws.sqs import Sqs

    selection = source.selection
    where = wiring.settings, wiring.conf, bucket_of(selection)
    cloud = Cloud(bucket_access(*where), queue_access(*where), give_up_after_seconds=0)
    queue = cast(Callable[[], Sqs], source.open_queue)
    return {
        "queue": lambda: diagnose_queue(queue(), selection, source.store),
        "rule": lambda: diagnose_rule(queue(), selection, cloud),
    }


def _catalog(wiring: Wiring) -> str:
    inspect = partial(inspect_tables, wiring.settings, writes=True)
    if wiring.settings.has_sql:
        with wiring.for_sql() as engine:
            found = inspect(engine)
    else:
        found = wiring.asking(inspect)
    return found.summary + ("" if found.exists else _new_location(wiring))


def _new_location(wiring: Wiring) -> str:
    to, choice = wiring.settings.destination, choose_catalog(wiring.settings, wiring.conf)
    properties, url = choice.properties(wiring.conf), f"{(to.location or '').rstrip('/')}/_probe"
    # Any other catalog may hand out keys of its own, or leave the files to Hadoop.
    is_known = to.format == "delta" or choice.embedded_database or properties.get("type") == "glue"
    is_direct = is_s3(url) or (cloud_of(url) and is_reachable(url) and to.format != "delta")
    if is_direct and is_known:
        s3a = s3a_options(choice.options | wiring.conf, bucket_and_key(url)[0])
        with suppress(NeedsSpark):
            is_delta = to.format == "delta"
            store = (
                store_for(url, writing_as_s3a(s3a)) if is_delta else table_store(url, properties)
            )
            put(store, url, b"")
            store.delete(url)
            return f"; {to.location} can be written"
    return ""
