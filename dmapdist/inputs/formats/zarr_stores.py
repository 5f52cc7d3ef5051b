"""Open points in a Zarr store, so that a missing or corrupt chunk is an error and not a block of zeros."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.storage import WrapperStore

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.formats.request import Request
from dmapdist.inputs.options import Option, one_of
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
        rows = where[0] if isinstance(where, tuple) else where
        try:
            return np.asarray(self.array[where])
        except (InputError, OSError, MemoryError):
            raise
        except Exception as error:  # each codec has its own exceptions
            raise InputError(f"Rows {rows.start:,} to {rows.stop:,} of {self.name} are corrupt: {error}") from error


class _NoMissingChunks(WrapperStore):
    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        value = await self._store.get(key, prototype, byte_range)
        if value is None and not key.rpartition("/")[2].startswith((".z", "zarr.json")):
            raise InputError(
                f"The chunk {key} is missing from the input. Zarr omits chunks that hold only the fill value; "
                "if that is the case here, pass absent_chunks='fill' to open_points (--absent-chunks fill)."
            )
        return value


def open_zarr(location: Location, strict: bool) -> zarr.Array | xr.Dataset | dict[str, zarr.Array]:
    """A bare array, an xarray group, or the arrays of any other group."""
    if not location.exists():
        raise InputError(f"There is nothing at {location}.")
    store = location.store(read_only=True)
    try:
        # Consolidated metadata goes stale when rows are appended.
        node = (
            zarr.open(store, mode="r", use_consolidated=False)
            if _is_group(location)
            else zarr.open_array(store, mode="r")
        )
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise InputError(f"{location} is not a Zarr store.") from error
    if isinstance(node, zarr.Array):
        return checked(node, strict)
    arrays = dict(node.arrays())
    if not all(_has_dimension_names(array) for array in arrays.values()):
        return {name: checked(array, strict) for name, array in arrays.items()}
    dataset = _open_dataset(store, node.metadata.zarr_format)
    if strict:
        # Coordinates stay lenient: a label of 0 alone in its chunk is ordinary.
        checked_dataset = _open_dataset(_NoMissingChunks(store), node.metadata.zarr_format)
        dataset = dataset.assign({name: checked_dataset[name].variable for name in dataset.data_vars})
    return dataset


def checked(array: zarr.Array, strict: bool) -> zarr.Array:
    if not strict:
        return array
    path = zarr.storage.StorePath(_NoMissingChunks(array.store), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, path))


def _is_group(location: Location) -> bool:
    try:
        zarr.open_group(location.store(read_only=True), mode="r", use_consolidated=False)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def _has_dimension_names(array: zarr.Array) -> bool:
    return (
        "_ARRAY_DIMENSIONS" in array.attrs or bool(getattr(array.metadata, "dimension_names", None)) or not array.ndim
    )


def _open_dataset(store: Any, zarr_format: int) -> xr.Dataset:
    raw = xr.open_dataset(
        store, engine="zarr", consolidated=False, zarr_format=zarr_format, decode_cf=False,
        create_default_indexes=False, cache=False,
    )  # fmt: skip
    for variable in raw.variables.values():
        # Format 2 has one fill value for absent chunks and missing data. Zarr's default of 0 means the former.
        if zarr_format == 2 and np.all(variable.attrs.get("_FillValue") == 0):
            del variable.attrs["_FillValue"]
    return xr.decode_cf(raw)
