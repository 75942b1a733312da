"""Writes an input's rows to Parquet, with more columns of text or of vectors."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sennit.checkpoint.files import one_line
from sennit.errors import InvalidArgumentError
from sennit.jobs.entries import Cell, Entry, unique_names

_CHUNK_ROWS = 256
_GROUP_BYTES = 32 << 20
_EXACT_IN_FLOAT = 2**53

Rows = Iterable[tuple[Entry, list[Cell]]]


def write_parquet(
    path: Path, entries: Iterable[Entry], added: list[str], rows: Rows, *, vectors: list[str]
) -> None:
    """`entries` is a first pass over the input, for its types. `rows` has each again, with the `added` cells."""
    try:
        own = _schema(entries)
        types = [pa.list_(pa.float32()) if name in vectors else pa.string() for name in added]
        fields = [*own, *map(pa.field, added, types)]
        names = unique_names(_encodable(field.name) for field in fields)
        schema = pa.schema(map(pa.Field.with_name, fields, names), own.metadata)
        with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
            group, num_bytes = [], 0
            for chunk in _chunks(rows):
                replies = zip(*(reply for _, reply in chunk), strict=True)
                columns = [_column([entry for entry, _ in chunk], field) for field in own]
                columns += map(_array, replies, types)
                group.append(pa.Table.from_arrays(columns, schema=schema))
                if (num_bytes := num_bytes + group[-1].nbytes) >= _GROUP_BYTES:
                    writer.write_table(pa.concat_tables(group))
                    group, num_bytes = [], 0
            if group:
                writer.write_table(pa.concat_tables(group))
    except (pa.ArrowException, KeyError) as error:  # a KeyError for two columns of one name
        raise InvalidArgumentError(
            f"the input's columns don't fit one Parquet file ({one_line(error)}); every reply is kept in the "
            "file of records beside --out"
        ) from None


def _schema(entries: Iterable[Entry]) -> Any:
    """A table keeps its types. A column of a text file has its values' type, or is JSON if they differ."""
    schemas: list[Any] = []
    kinds: dict[str, set[str]] = {}
    batch = None
    for entry in entries:
        if entry.batch is not batch:
            batch = entry.batch
            if batch.schema not in schemas:
                schemas.append(batch.schema)
        for name, value in entry.cells.items():
            kinds.setdefault(name, set()).update(() if value is None else [_kind(value)])
    if len(schemas) > 1:
        unified = pa.unify_schemas(schemas, promote_options="permissive")
        return pa.schema([field.with_nullable(True) for field in unified])
    return schemas[0] if schemas else pa.schema([(_encodable(name), _type(kinds[name])) for name in kinds])


def _kind(value: Any) -> str:
    if type(value) is int and abs(value) > _EXACT_IN_FLOAT:
        return "long" if -(2**63) <= value < 2**63 else "huge"
    return type(value).__name__


def _type(kinds: set[str]) -> Any:
    choices = [
        ({"str"}, pa.string()),
        ({"bool"}, pa.bool_()),
        ({"int", "long"}, pa.int64()),
        ({"int", "float"}, pa.float64()),
    ]
    return next((arrow_type for allowed, arrow_type in choices if kinds <= allowed), pa.json_())


def _chunks(rows: Rows) -> Iterator[list[tuple[Entry, list[Cell]]]]:
    """A table's rows come in its own batches."""
    numbered = enumerate(rows)
    for _, chunk in itertools.groupby(numbered, lambda item: _chunk_key(item[0], item[1][0])):
        yield [row for _, row in chunk]


def _chunk_key(index: int, entry: Entry) -> int:
    return index // _CHUNK_ROWS if entry.batch is None else id(entry.batch)


def _column(entries: list[Entry], field: Any) -> Any:
    if (batch := entries[0].batch) is None:
        return _array([entry.cells.get(field.name) for entry in entries], field.type)
    if field.name not in batch.schema.names:
        return pa.nulls(len(batch), field.type)
    column = batch[field.name]
    return column if column.type == field.type else column.cast(field.type)


def _array(values: Iterable[Any], arrow_type: Any) -> Any:
    if arrow_type == pa.json_():
        values = (None if value is None else json.dumps(value, ensure_ascii=False) for value in values)
    return pa.array([_encodable(value) if isinstance(value, str) else value for value in values], arrow_type)


def _encodable(text: str) -> str:
    """JSON can hold a lone surrogate, and UTF-8 can't."""
    return text.encode(errors="backslashreplace").decode()
