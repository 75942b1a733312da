"""Parquet and Arrow: one file, a folder of files, or what `datasets` writes with `save_to_disk`."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sennit.checkpoint.files import one_line
from sennit.errors import InvalidArgumentError
from sennit.jobs.entries import Entry, Wanted

_BATCH_ROWS = 256


def read_table(path: Path, wanted: Wanted, *, all_columns: bool = False) -> Iterator[Entry]:
    """An entry's values are of the wanted columns, and so is its batch unless `all_columns` is set."""
    index = 0
    for file in _files(path) if path.is_dir() else [path]:
        try:
            for whole in _batches(file, wanted, all_columns=all_columns):
                names = _columns(file, whole.schema.names, wanted)
                restorers = {name: _restorer(whole.schema.field(name).type) for name in names}
                for start in range(0, len(whole), _BATCH_ROWS):
                    batch = whole.slice(start, _BATCH_ROWS)
                    for stored in batch.select(names).to_pylist(maps_as_pydicts="lossy"):
                        values = {name: restorers[name](value) for name, value in stored.items()}
                        yield Entry(f"row {index}", values, batch=batch, stored=stored)
                        index += 1
        except InvalidArgumentError:
            raise
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise InvalidArgumentError(
                f"can't read {file} as Parquet or Arrow ({one_line(error)}); check that it is complete"
            ) from None


def cells_of(batch: Any) -> list[dict[str, Any]]:
    """Each row of a batch, as JSON would hold it. Times are text, since Python's can't hold all of Arrow's."""
    columns = []
    for column in batch.columns:
        if pa.types.is_temporal(column.type):
            with contextlib.suppress(pa.ArrowException):
                column = column.cast(pa.string())
        columns.append(map(_restorer(column.type), column.to_pylist(maps_as_pydicts="lossy")))
    return [dict(zip(batch.schema.names, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _restorer(arrow_type: Any) -> Callable[[Any], Any]:
    """What gives a value back as it was before it went into a column of this type.

    A struct has the keys of every object in its column, so its nulls are dropped. A null in JSON text is meant.
    """
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return _parse_json
    if pa.types.is_struct(arrow_type):
        parts = {field.name: _restorer(field.type) for field in arrow_type}

        def restore(value: Any) -> Any:
            return {key: parts[key](item) for key, item in value.items() if item is not None}
    elif pa.types.is_map(arrow_type):
        restore_item = _restorer(arrow_type.item_type)

        def restore(value: Any) -> Any:
            return {key: restore_item(item) for key, item in value.items()}
    elif hasattr(arrow_type, "value_field") and (part := _restorer(arrow_type.value_type)) is not _unchanged:

        def restore(value: Any) -> Any:
            return list(map(part, value))
    else:
        return _unchanged
    return lambda value: None if value is None else restore(value)


def _unchanged(value: Any) -> Any:
    return value


def _parse_json(value: Any) -> Any:
    try:
        return json.loads(value)
    except (TypeError, ValueError, RecursionError):  # a null, or text that its row's check will name
        return value


def _files(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").exists():
        splits = sorted(str(state.parent) for state in folder.glob("*/state.json"))
        raise InvalidArgumentError(f"{folder} holds a data set's splits; pass one of {', '.join(splits)}")
    if (state := folder / "state.json").exists():  # `datasets` leaves its cache files beside the data
        try:
            return [
                folder / Path(file["filename"]).name for file in json.loads(state.read_bytes())["_data_files"]
            ]
        except (ValueError, KeyError, TypeError):
            raise InvalidArgumentError(f"{state} lists no _data_files; save the data set again") from None
    found = (file for file in folder.iterdir() if file.suffix in (".parquet", ".arrow"))
    if files := sorted(file for file in found if not file.name.startswith(".")):
        return files
    raise InvalidArgumentError(
        f"{folder} has no .parquet or .arrow files; pass a file or a data set's folder"
    )


def _batches(file: Path, wanted: Wanted, *, all_columns: bool) -> Iterator[Any]:
    with pa.OSFile(str(file)) as source:  # a mapped file would count as memory as it is read
        magic = source.read(6)
        source.seek(0)
        if magic.startswith(b"PAR1"):
            reader = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            columns = _columns(file, reader.schema_arrow.names, wanted)
            yield from reader.iter_batches(
                _BATCH_ROWS, columns=None if all_columns else columns, use_threads=False
            )
            return
        if magic == b"ARROW1":
            reader = pa.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(source)
        columns = _columns(file, reader.schema.names, wanted)
        yield from (batch if all_columns else batch.select(columns) for batch in batches)


def _columns(file: Path, names: list[str], wanted: Wanted) -> list[str]:
    if not wanted.is_met(names):
        raise wanted.refuse(file, names)
    columns = [name for name in names if name in wanted.keys]
    if len(set(columns)) < len(columns):
        raise InvalidArgumentError(f"{file} has the columns {', '.join(columns)}; rename those that repeat")
    return columns
