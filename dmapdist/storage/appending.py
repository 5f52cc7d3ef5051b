"""An ingested store grows in one step: its rows are those of ``points``, which is the last array to grow."""

import json
from typing import Any

import zarr
from zarr.abc.store import Store
from zarr.storage import WrapperStore

from dmapdist.storage.locations import Location
from dmapdist.storage.roots import ROOT, metadata

INGESTED = "dmapdist_points"
"""Marks the points that ``ingest`` wrote. Its value holds their periods."""


def committed_rows(store: Store) -> Store:
    """The store as it is now, without the rows of an append that is under way or was killed."""
    points = _ingested_points(store)
    return store if points is None else _Committed(store, _dims(points)[0], points.shape[0])


def row_arrays(place: Location) -> dict[str, zarr.Array]:
    """The arrays of an ingested store that have a row per sample, with ``points`` last. Any other place has none."""
    if INGESTED not in metadata((place / "points" / ROOT).read())["attributes"]:
        return {}
    arrays = dict(zarr.open_group(place.store(read_only=False), mode="r+", use_consolidated=False).arrays())
    points = arrays.pop("points")
    return {name: array for name, array in arrays.items() if _dims(array)[:1] == _dims(points)[:1]} | {"points": points}


def drop_uncommitted_rows(place: Location) -> None:
    """So that other programs can open the store too. The caller holds its lock."""
    arrays = row_arrays(place)
    for array in arrays.values():
        if array.shape[0] > (count := arrays["points"].shape[0]):
            array.resize((count, *array.shape[1:]))


class _Committed(WrapperStore):
    def __init__(self, store: Store, dim: str, count: int) -> None:
        super().__init__(store)
        self._dim, self._count = dim, count

    def _with_store(self, store: Store) -> "_Committed":
        return _Committed(store, self._dim, self._count)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        value = await self._store.get(key, prototype, byte_range)
        array = metadata(value.to_bytes()) if value is not None and key.endswith(ROOT) else {}
        if (array.get("dimension_names") or [None])[0] != self._dim:
            return value
        array["shape"][0] = min(array["shape"][0], self._count)
        return prototype.buffer.from_bytes(json.dumps(array).encode())


def _ingested_points(store: Store) -> zarr.Array | None:
    try:
        points = zarr.open_array(store, path="points", mode="r", zarr_format=3)
    except (FileNotFoundError, NotADirectoryError, zarr.errors.NodeTypeValidationError):
        return None
    return points if INGESTED in points.attrs else None


def _dims(array: zarr.Array) -> tuple[str, ...]:
    return tuple(getattr(array.metadata, "dimension_names", None) or ())
