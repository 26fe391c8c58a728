"""The MERGE that writes a change. It states no rule: it deletes, replaces and inserts as told."""

from collections.abc import Mapping

from icefeed.engines.spark.merging.tasks import ACTION
from icefeed.engines.spark.sql.session import SqlSession, quoted
from icefeed.merge.rules import MergeRules
from icefeed.schema.own_columns import VALIDITY

_BLOOM_FILTER = "spark.sql.optimizer.runtime.bloomFilter"
# A merge on read joins the table to the change, and can broadcast neither. With these settings,
# Spark first drops the table's other rows by a Bloom filter, and does not shuffle them.
_FILTERING_THE_TABLE = {
    f"{_BLOOM_FILTER}.applicationSideScanSizeThreshold": "32MB",
    f"{_BLOOM_FILTER}.creationSideThreshold": "1GB",
    "spark.sql.autoBroadcastJoinThreshold": "-1",  # It filters no join that it hopes to broadcast.
}


def merge_statement(rules: MergeRules, target: str, change: str) -> str:
    """Returns the MERGE of the view `change`, which has a task's `change_schema`."""
    same = " AND ".join(
        f"t.{quoted(name)} {'=' if name in rules.keys else '<=>'} c.{quoted(name)}"
        for name in rules.identity
    )
    inserted = _inserted_columns(rules)
    names = ", ".join(map(quoted, inserted))
    values = ", ".join(quoted("c", name) for name in inserted)
    insert = f"WHEN NOT MATCHED AND c.{ACTION} = 'write' THEN INSERT ({names}) VALUES ({values})"
    # Spark builds a Bloom filter only from a source that has such a comparison.
    source = f"(SELECT * FROM {change} WHERE {ACTION} != 'report')"
    head = f"MERGE INTO {target} AS t USING {source} AS c ON {same}"
    if rules.mode == "insert_missing":  # Spark then only appends.
        return f"{head} {insert}"
    sets = ", ".join(f"t.{name} = c.{name}" for name in map(quoted, _updated_columns(rules)))
    return f"""{head}
        WHEN MATCHED AND c.{ACTION} = 'delete' THEN DELETE
        WHEN MATCHED THEN UPDATE SET {sets}
        {insert}"""


def merge_settings(sql: SqlSession, properties: Mapping[str, str]) -> dict[str, str]:
    """Returns the settings for the MERGE into a table with these properties. The user's win."""
    if properties.get("write.merge.mode") != "merge-on-read":
        return {}
    return {
        key: value
        for key, value in _FILTERING_THE_TABLE.items()
        if sql.spark.conf.get(key, None) is None
    }


def _given_columns(rules: MergeRules) -> set[str]:
    """Returns the columns that the records or the rules fill.

    A statement names no other without need, since the table may compute that one itself.
    """
    given = set(rules.written)
    if rules.deleted_flag:
        given.add(rules.deleted_flag)
    if rules.mode == "history":
        given.update(VALIDITY)
    return given


def _inserted_columns(rules: MergeRules) -> list[str]:
    given = _given_columns(rules)
    return [f.name for f in rules.table.fields if f.name in given or f.default is not None]


def _updated_columns(rules: MergeRules) -> list[str]:
    updated = _given_columns(rules)
    if rules.mode == "upsert" and (rules.removes_rows or rules.is_truncating):
        # A row that is deleted and inserted again keeps nothing.
        updated.update(_inserted_columns(rules))
        updated.update(field.name for field in rules.table.fields if not field.required)
    return [field.name for field in rules.table.fields if field.name in updated]
