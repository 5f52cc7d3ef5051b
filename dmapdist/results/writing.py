"""The one Zarr writer, of fits, of analysis answers and of ingested points."""

import uuid
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from dmapdist.arrays import Rows
from dmapdist.storage.locations import Location
from dmapdist.storage.roots import IDENTITY, MEMBERS, ROOT

_CHUNK_ROWS = 2**19


@dataclass(frozen=True)
class RowWriter:
    """Arrays with a row per sample, in Zarr or in memory. Each piece is whole chunks, so tasks never share one."""

    arrays: dict[str, Any]

    def write(self, piece: slice, rows: Rows, columns: slice = slice(None)) -> None:
        for name, values in rows.items():
            array = self.arrays[name]
            if array.ndim == 1:
                array[piece] = values.reshape(-1)
            elif values.size:
                array[piece, columns] = values.reshape(len(values), -1, *array.shape[2:])


def create_rows(
    draft: Location,
    kinds: dict[str, xr.Variable],
    count: int,
    chunk_rows: int,
    *,
    batch: int | None = None,
    compressed: Container[str] = (),
) -> RowWriter:
    """``kinds`` give all but the number of rows. A chunk has at most ``batch`` columns."""
    group = zarr.open_group(draft.store(read_only=False), mode="a", zarr_format=3, use_consolidated=False)
    arrays = {}
    for name, kind in kinds.items():
        trailing = kind.shape[1:]
        arrays[name] = group.create_array(
            name,
            shape=(count, *trailing),
            chunks=(chunk_rows, *((batch, *trailing[1:]) if batch and trailing else trailing)),
            dtype=str if kind.dtype.kind in "OT" else kind.dtype.newbyteorder("="),
            fill_value=np.nan if kind.dtype.kind in "fc" else None,
            compressors=[BloscCodec(cname="lz4", clevel=1)] * (name in compressed) + [Crc32cCodec()],
            dimension_names=[str(dim) for dim in kind.dims],
            attributes=kind.attrs,
            config={"write_empty_chunks": True},
        )
    return RowWriter(arrays)


def rows_per_chunk(pieces: list[slice]) -> int:
    """A whole fraction of a piece, since huge input chunks make huge pieces."""
    rows = pieces[0].stop
    if len(pieces) == 1:
        return min(rows, _CHUNK_ROWS)
    least = max(rows // _CHUNK_ROWS, 1)
    return next((rows // parts for parts in range(least, 8 * least) if rows % parts == 0), rows)


def write_summary(draft: Location, summary: xr.Dataset) -> None:
    """Add everything but the rows. The root's attributes come last, and say what the store holds."""
    summary = summary.copy()
    for name, label in summary.coords.items():
        if label.dtype.kind in "UST" or label.chunks:
            # Fixed-width text has no Zarr specification, and Zarr needs even chunks.
            values = label.variable.astype(object) if label.dtype.kind in "UT" else label.variable
            summary = summary.assign_coords({name: values.chunk(_CHUNK_ROWS) if label.chunks else values})
    attributes, summary.attrs = summary.attrs, {}
    store = draft.store(read_only=False)
    summary.to_zarr(store, mode="a", consolidated=False, zarr_format=3, write_empty_chunks=True)
    members = "/".join(name for name in draft.children() if name != ROOT)
    root = zarr.open_group(store, mode="r+", use_consolidated=False)
    root.update_attributes({**root.attrs, **attributes, IDENTITY: uuid.uuid4().hex, MEMBERS: members})
