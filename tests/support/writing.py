"""The same rows in each format."""

import csv
import io
import json

import fastavro
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet

FORMATS = ["json", "csv", "parquet", "orc", "avro"]
_AVRO_TYPES = {"int64": "long", "int32": "int", "bool": "boolean", "null": "string"}


def written(rows, format_, **options):
    """`rows` are dictionaries, or a table. In CSV, a nested value is JSON text."""
    if format_ == "json":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    data = io.BytesIO()
    if format_ == "csv":
        text = io.StringIO()
        writer = csv.DictWriter(text, list({name: None for row in rows for name in row}))
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()}
            )
        return text.getvalue().encode()
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_struct_array(pa.array(rows))
    if format_ == "avro":
        fastavro.writer(data, _avro_type(pa.struct(table.schema), "row"), table.to_pylist())
    else:
        getattr(pyarrow, format_).write_table(table, data, **options)
    return data.getvalue()


def _avro_type(kind, name):
    if pa.types.is_struct(kind):
        fields = [
            {"name": f.name, "type": ["null", _avro_type(f.type, f"{name}_{f.name}")]} for f in kind
        ]
        return {"type": "record", "name": name, "fields": fields}
    if pa.types.is_list(kind):
        return {"type": "array", "items": ["null", _avro_type(kind.value_type, name)]}
    return _AVRO_TYPES.get(str(kind), str(kind))


def avro(schema, records, **options):
    fastavro.writer(data := io.BytesIO(), schema, records, **options)
    return data.getvalue()


def avro_record(name="row", /, **types):
    fields = [{"name": field, "type": type_} for field, type_ in types.items()]
    return {"type": "record", "name": name, "fields": fields}
