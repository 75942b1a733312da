"""Parquet and Arrow: one file, a folder of files, or what `datasets` writes with `save_to_disk`."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sennit.checkpoint.files import one_line
from sennit.errors import InvalidArgumentError

_BATCH_ROWS = 256


def read_table(path: Path, keys: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place and its values in the columns `keys`."""
    index = 0
    for file in _files(path) if path.is_dir() else [path]:
        try:
            for batch in _batches(file, keys):
                for start in range(0, len(batch), _BATCH_ROWS):
                    for values in batch.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="lossy"):
                        yield f"row {index}", values
                        index += 1
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InvalidArgumentError(
                f"can't read {file} as Parquet or Arrow ({one_line(error)}); check that it is complete"
            ) from None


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


def _batches(file: Path, keys: Collection[str]) -> Iterator[Any]:
    with pa.OSFile(str(file)) as source:  # a mapped file would count as memory as it is read
        magic = source.read(6)
        source.seek(0)
        if magic.startswith(b"PAR1"):
            reader = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            columns = _columns(file, reader.schema_arrow.names, keys)
            yield from reader.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            return
        if magic == b"ARROW1":
            reader = pa.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(source)
        columns = _columns(file, reader.schema.names, keys)
        yield from (batch.select(columns) for batch in batches)


def _columns(file: Path, names: list[str], keys: Collection[str]) -> list[str]:
    if columns := [name for name in names if name in keys]:
        return columns
    raise InvalidArgumentError(
        f"{file} has the columns {', '.join(names):.200}; expected text, messages or input_ids, so rename one"
    )
