"""Write a result to Zarr, a piece per task, and open it again."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import WrapperStore

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.results.schema import FORMAT_VERSION, make_variable
from dmapdist.storage.locations import Location
from dmapdist.storage.workspace import existing_workspace, read_commit

_CHUNK_ROWS = 2**19
DATED_FORMAT = "%Y-%m-%dT%H%M%SZ.zarr"
# The others look like noise to a compressor, which would only cost time.
_COMPRESSIBLE = {"weight", "stationary", "isolated"}


@dataclass(frozen=True)
class RowWriter:
    """The per-sample arrays of a result. Each piece is whole chunks, so tasks never share one."""

    arrays: dict[str, zarr.Array]

    def write(self, piece: slice, rows: dict[str, Array]) -> None:
        for name, values in rows.items():
            self.arrays[name][piece] = values


def create_rows(location: Location, empty_rows: dict[str, Array], pieces: list[slice], sample_dim: str) -> RowWriter:
    """``empty_rows`` gives each variable's type and trailing shape."""
    group = zarr.create_group(location.store(read_only=False), zarr_format=3)
    arrays = {}
    for name, empty in empty_rows.items():
        variable = make_variable(name, empty, sample_dim)
        compressors = [BloscCodec(cname="lz4", clevel=1)] if name in _COMPRESSIBLE else []
        arrays[name] = group.create_array(
            name,
            shape=(pieces[-1].stop, *empty.shape[1:]),
            chunks=(_chunk_rows(pieces), *empty.shape[1:]),
            dtype=empty.dtype,
            fill_value=np.nan if empty.dtype.kind == "f" else 0,
            compressors=[*compressors, Crc32cCodec()],
            dimension_names=[str(dim) for dim in variable.dims],
            attributes=variable.attrs,
            config={"write_empty_chunks": True},
        )
    return RowWriter(arrays)


def write_summary(location: Location, summary: xr.Dataset) -> None:
    """Add everything but the rows. The root's attributes mark the result as whole."""
    summary = summary.copy()
    for name, label in summary.coords.items():
        if label.dtype.kind in "UST" or label.chunks:
            # Fixed-width text has no Zarr specification, and Zarr needs even chunks.
            values = label.variable.astype(object) if label.dtype.kind in "UT" else label.variable
            summary = summary.assign_coords({name: values.chunk(_CHUNK_ROWS) if label.chunks else values})
    attributes, summary.attrs = summary.attrs, {}
    store = location.store(read_only=False)
    summary.to_zarr(store, mode="a", consolidated=False, zarr_format=3, write_empty_chunks=True)
    zarr.open_group(store, mode="r+", use_consolidated=False).update_attributes(attributes)


def is_result(location: Location) -> bool:
    return "dmapdist_version" in _root_attributes(location)


def missing_chunks(location: Location) -> list[str]:
    """The variables that lack some of their chunks."""
    location.filesystem.invalidate_cache()
    group = zarr.open_group(location.store(read_only=True), mode="r", use_consolidated=False)
    return sorted(name for name, array in group.arrays() if array.size and array.nchunks_initialized < array.nchunks)


def dated_results(folder: Location) -> list[Location]:
    """The whole results that ``dmapdist refresh`` has put in a folder, oldest first."""
    dated = (folder / name for name in folder.children() if date_of(name))
    return [location for location in dated if is_result(location)]


def date_of(name: str) -> datetime | None:
    try:
        return datetime.strptime(name, DATED_FORMAT).replace(tzinfo=UTC)
    except ValueError:
        return None


def open_result(path: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None) -> xr.Dataset:
    """Open a stored result lazily, after checking that it is complete.

    For a folder that ``dmapdist refresh`` fills, this is its latest result.
    """
    location = _find_result(Location.of(path, storage_options))
    version = _root_attributes(location).get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise InputError(f"{location} has format {version}. Upgrade dmapdist to open it.")
    if damaged := missing_chunks(location):
        raise InputError(f"{location} is damaged: chunks of {damaged[0]!r} are missing.")
    result = xr.open_zarr(_WholeResult(location.store(read_only=True)), consolidated=False, zarr_format=3)
    result.encoding["source"] = str(location)
    return result


class _WholeResult(WrapperStore):
    """A lazy Dataset may outlive its store, and Zarr would then read fill values."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        value = await self._store.get(key, prototype, byte_range)
        if value is None and not key.endswith("zarr.json"):
            raise InputError(f"The chunk {key} is gone: the result was removed or replaced after it was opened.")
        return value


def _find_result(output: Location) -> Location:
    if is_result(output):
        return output
    if dated := dated_results(output):
        return dated[-1]
    # A replacement that is under way, or was cut short, has its whole result still in the workspace.
    workspace = existing_workspace(output)
    if workspace and (commit := read_commit(workspace)) and is_result(commit.draft):
        return commit.draft
    if is_result(output):  # the replacement has just ended
        return output
    raise InputError(f"{output} {'is not a complete dmapdist result' if output.exists() else 'does not exist'}.")


def _root_attributes(location: Location) -> dict[str, Any]:
    try:
        return dict(zarr.open_group(location.store(read_only=True), mode="r", use_consolidated=False).attrs)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}


def _chunk_rows(pieces: list[slice]) -> int:
    """A whole fraction of a piece, since huge input chunks make huge pieces."""
    rows = pieces[0].stop
    if len(pieces) == 1:
        return min(rows, _CHUNK_ROWS)
    least = max(rows // _CHUNK_ROWS, 1)
    return next((rows // parts for parts in range(least, 8 * least) if rows % parts == 0), rows)
