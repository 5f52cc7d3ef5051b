"""Parquet files, and folders of them as ``pyarrow.dataset`` reads those."""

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
_SUFFIXES = (".parquet", ".pq")


def read_parquet(location: Location, request: Request) -> Opened:
    arrow = require("pyarrow", "tables", "Reading Parquet")
    with location.reached() as filesystem:
        try:
            return _read(arrow, location, None if location.is_local else filesystem, request)
        except arrow.ArrowException as error:
            raise InputError(f"Cannot read {request.name} as Parquet: {error}") from error


def _read(arrow: Any, location: Location, filesystem: Any, request: Request) -> Opened:
    datasets = require("pyarrow.dataset", "tables", "Reading Parquet")
    streamed = datasets.ParquetFragmentScanOptions(pre_buffer=False, use_buffered_stream=True, buffer_size=2**20)
    dataset = datasets.dataset(
        location.path,
        filesystem=filesystem,
        format=datasets.ParquetFileFormat(default_fragment_scan_options=streamed),
        partitioning="hive" if request.folder else None,
    )
    parts = sorted(dataset.get_fragments(), key=lambda part: natural_order(part.path))
    schema = _common_schema(arrow, [*(part.physical_schema for part in parts), dataset.schema])
    partitions = [name for name in dataset.schema.names if parts and name not in parts[0].physical_schema.names]

    def record_batches(columns: list[str], rows: int) -> Iterator[Any]:
        for part in parts:
            # A scan of the whole part reads ahead without bound.
            for group in part.split_by_row_group():
                batches = group.to_batches(schema, columns, batch_size=rows, batch_readahead=0, use_threads=False)
                yield from (batch for batch in batches if batch.num_rows)

    def batches(columns: list[str]) -> Iterator[Mapping[str, Array]]:
        for batch in record_batches(columns, max(_BATCH_VALUES // len(columns), 1)):
            yield {name: column_values(batch[name].to_pandas()) for name in columns}

    first = next(record_batches(schema.names, HEAD_ROWS), None)
    if first is None:
        raise InputError(f"There are no rows in {request.name}.")
    # pandas stores a frame's index as columns, and says which. A partition's key labels its rows too.
    index = [name for name in (dataset.schema.pandas_metadata or {}).get("index_columns", []) if isinstance(name, str)]
    labels = [name for name in (*index, *partitions) if name not in (request.columns or ())]
    return read_table(
        first.to_pandas(ignore_metadata=True), batches, replace(request, labels=(*request.labels, *labels))
    )


def _common_schema(arrow: Any, schemas: list[Any]) -> Any:
    """Types that hold every part's values. The first part's own would round the others'."""

    def plain(field: Any) -> Any:
        kind = field.type.value_type if arrow.types.is_dictionary(field.type) else field.type
        return field.with_type(arrow.float64() if arrow.types.is_decimal(kind) else kind)

    return arrow.unify_schemas([arrow.schema(map(plain, schema)) for schema in schemas], promote_options="permissive")


def _is_parquet(source: Any, request: Request) -> bool:
    if not request.folder or request.suffix == ".zarr":
        return request.starts_with(b"PAR1")
    return request.suffix in _SUFFIXES or any(name.endswith(_SUFFIXES) or "=" in name for name in source.children())


PARQUET = Format("Parquet", _is_parquet, read_parquet, rank=USUAL)
