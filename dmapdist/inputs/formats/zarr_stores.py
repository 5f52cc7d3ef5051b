"""Open points in a Zarr store, so that a missing or corrupt chunk is an error and not a block of zeros."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.abc.store import Store
from zarr.storage import StorePath, WrapperStore

from dmapdist.arrays import Array
from dmapdist.errors import DmapError, InputError
from dmapdist.inputs.formats.cf import decode, is_packed
from dmapdist.inputs.formats.request import Request
from dmapdist.inputs.formats.slabs import Slabs
from dmapdist.inputs.options import Option, one_of
from dmapdist.storage.appending import committed_rows
from dmapdist.storage.locations import Location

ABSENT_CHUNKS = Option(
    "absent_chunks",
    "what a missing Zarr chunk means: error (the default) or fill",
    "WHAT",
    clean=one_of("absent_chunks", "error", "fill"),
    repeated=False,
)


def is_strict(request: Request) -> bool:
    """A missing chunk is an error."""
    return request.options.get("absent_chunks") != "fill"


@dataclass(frozen=True)
class StoredArray:
    """Row slices of a stored array, with errors that say where reading failed."""

    array: Any
    name: str
    _slabs: Slabs = field(default_factory=Slabs, repr=False, compare=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape in which it is stored; whole rows if that is unknown."""
        if isinstance(self.array, zarr.Array):
            return self.array.chunks
        preferred = getattr(self.array, "encoding", {}).get("preferred_chunks")
        if not preferred:
            return (1, *self.shape[1:])
        return tuple(preferred.get(dim, size) for dim, size in self.array.sizes.items())

    def __getitem__(self, where: slice | tuple[slice, ...]) -> Array:
        return self._slabs.read(self, where, self._read) if isinstance(where, slice) else self._read(where)

    def _read(self, where: slice | tuple[slice, ...]) -> Array:
        rows = where[0] if isinstance(where, tuple) else where
        try:
            return np.asarray(self.array[where])
        except (DmapError, OSError, MemoryError):
            raise
        except Exception as error:  # each codec has its own exceptions
            raise InputError(f"Rows {rows.start:,} to {rows.stop:,} of {self.name} are corrupt: {error}") from error


class _NoMissingChunks(WrapperStore):
    def __init__(self, store: Store, arrays: Iterable[zarr.Array] = ()) -> None:
        super().__init__(store)
        self._sharded = {array.path: array.metadata for array in arrays if array.shards}

    def _with_store(self, store: Store) -> "_NoMissingChunks":
        other = _NoMissingChunks(store)
        other._sharded = self._sharded
        return other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        value = await self._store.get(key, prototype, byte_range)
        if key.rpartition("/")[2].startswith((".z", "zarr.json")):
            return value
        path = next((path for path in self._sharded if not path or key.startswith(f"{path}/")), None)
        if value is None or (path is not None and _has_holes(self._sharded[path], key[len(path) :], value, byte_range)):
            raise InputError(
                f"{'The' if value is None else 'Part of the'} chunk {key} is missing from the input. Zarr omits chunks "
                "that hold only the fill value; if that is the case here, pass absent_chunks='fill' to open_points "
                "(--absent-chunks fill)."
            )
        return value


def _has_holes(metadata: Any, place: str, value: Any, byte_range: Any) -> bool:
    """Whether a shard's index, if this is it or the whole shard, lacks an inner chunk that lies within the array."""
    codec, counts = metadata.codecs[0], np.array(metadata.shards) // metadata.chunks
    size = 16 * math.prod(counts) + 4 * (len(codec.index_codecs) - 1)  # a pair of numbers each, and a checksum
    at_end = codec.to_dict()["configuration"]["index_location"] == "end"
    is_index = hasattr(byte_range, "suffix") if at_end else getattr(byte_range, "start", None) == 0
    if not (byte_range is None or is_index) or len(value) < size:
        return False
    index = np.frombuffer((value[-size:] if at_end else value[:size]).to_bytes(), np.int64, 2 * math.prod(counts))
    left = np.array(metadata.shape) - np.array(re.findall(r"\d+", place), int) * metadata.shards
    within = tuple(slice(count) for count in -(-left // metadata.chunks))
    return bool((index[::2].reshape(counts)[within] == -1).any())


def open_node(source: Any, name: str) -> zarr.Array | zarr.Group:
    """From a ``Location``, a store or a group."""
    if isinstance(source, zarr.Group):
        source = source.store_path
    place = StorePath(source.store(read_only=True)) if isinstance(source, Location) else source
    place = place if isinstance(place, StorePath) else StorePath(place)
    # Consolidated metadata goes stale when rows are appended.
    for opener in (partial(zarr.open_group, use_consolidated=False), zarr.open_array):
        try:
            return opener(place.store, path=place.path, mode="r")
        except DmapError:
            raise
        except (FileNotFoundError, NotADirectoryError, ValueError):
            continue
    raise InputError(f"{name} is not a Zarr store. For the files in a folder, give a pattern such as 'runs/*.csv'.")


def open_zarr(source: Any, request: Request) -> zarr.Array | xr.Dataset | dict[str, zarr.Array]:
    """A bare array, an xarray group, or the arrays of any other group."""
    node, strict = open_node(source, request.name), is_strict(request)
    if isinstance(node, zarr.Array):
        return checked(node, strict)
    arrays, store = dict(node.arrays()), committed_rows(node.store)
    if not arrays and isinstance(source, Location) and source.is_web:
        raise InputError(
            f"The server does not list the arrays of {request.name}. Consolidate the store's metadata, "
            "or give the URL of one array."
        )
    if not all(_has_dimension_names(array) for array in arrays.values()):
        return {name: checked(array, strict) for name, array in arrays.items()}
    raw = _open_raw(store, node)
    if strict:
        # Coordinates stay lenient: a label of 0 alone in its chunk is ordinary.
        labels = {*raw.dims, *" ".join(str(v.attrs.get("coordinates", "")) for v in (raw, *raw.values())).split()}
        whole = _open_raw(_NoMissingChunks(store, arrays.values()), node)
        raw = raw.assign({name: whole.variables[name] for name in raw.data_vars if name not in labels})
    if node.metadata.zarr_format == 2:
        _keep_zeros(raw)
    return decode(raw, request.name)


def checked(array: zarr.Array, strict: bool) -> zarr.Array:
    if not strict:
        return array
    return zarr.Array(zarr.AsyncArray(array.metadata, StorePath(_NoMissingChunks(array.store, [array]), array.path)))


def _has_dimension_names(array: zarr.Array) -> bool:
    return (
        "_ARRAY_DIMENSIONS" in array.attrs or bool(getattr(array.metadata, "dimension_names", None)) or not array.ndim
    )


def _open_raw(store: Store, group: zarr.Group) -> xr.Dataset:
    return xr.open_dataset(
        store, engine="zarr", group=group.path or None, consolidated=False, zarr_format=group.metadata.zarr_format,  # type: ignore[arg-type]
        decode_cf=False, create_default_indexes=False, cache=False,
    )  # fmt: skip


def _keep_zeros(raw: xr.Dataset) -> None:
    """Format 2 has one fill value for absent chunks and missing data. Zarr's default of 0 means only the former.

    It is no default where the values are packed, or where the writer gave other arrays of numbers other fill values.
    """
    numbers = {name: variable for name, variable in raw.variables.items() if variable.dtype.kind in "iuf"}
    zero = [name for name, variable in numbers.items() if np.all(variable.attrs.get("_FillValue") == 0)]
    for name in zero:
        if name in raw.dims or not (is_packed(numbers[name].attrs) or len(zero) < len(numbers)):
            del numbers[name].attrs["_FillValue"]
