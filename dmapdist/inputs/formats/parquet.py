"""Parquet files, and folders of them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.extras import require
from dmapdist.inputs.formats.request import USUAL, Format, Opened, Request, natural_order
from dmapdist.inputs.formats.tables import HEAD_ROWS, column_values, read_table
from dmapdist.storage.locations import Location

_BATCH_VALUES = 2**20


def read_parquet(location: Location, request: Request) -> Opened:
    arrow, parquet = (require(name, "tables", "Reading Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    found = location.filesystem.find(location.path)
    paths = [path for path in found if path == location.path or not path.rpartition("/")[2].startswith(("_", "."))]

    def record_batches(columns: list[str] | None, rows: int) -> Iterator[Any]:
        for path in sorted(paths, key=natural_order):
            with location.filesystem.open(path, "rb") as stream:
                file = parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
                yield from file.iter_batches(rows, columns=columns, use_threads=False)

    def batches(columns: list[str]) -> Iterator[Mapping[str, Array]]:
        for batch in record_batches(columns, max(_BATCH_VALUES // len(columns), 1)):
            if set(columns) - set(batch.schema.names):
                raise InputError(f"The files in {request.name} have different columns.")
            yield {name: column_values(batch[name].to_pandas()) for name in columns}

    try:
        first = next(record_batches(None, HEAD_ROWS), None)
        if first is None:
            raise InputError(f"There are no rows in {request.name}.")
        # pandas stores a frame's index as columns, and says which.
        index = [
            name for name in (first.schema.pandas_metadata or {}).get("index_columns", []) if isinstance(name, str)
        ]
        head = first.to_pandas(ignore_metadata=True)
        return read_table(head, batches, replace(request, labels=(*request.labels, *index)))
    except arrow.ArrowException as error:
        raise InputError(f"Cannot read {request.name} as Parquet: {error}") from error


def _is_parquet(source: Any, request: Request) -> bool:
    return request.suffix in (".parquet", ".pq") if request.folder else request.starts_with(b"PAR1")


PARQUET = Format("Parquet", _is_parquet, read_parquet, rank=USUAL)
