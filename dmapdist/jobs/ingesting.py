"""Write points to a well-chunked Zarr store, or add to one."""

import os
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from dmapdist.arrays import Array, check_finite
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.collecting import FILE
from dmapdist.inputs.formats.arrays import INGESTED
from dmapdist.inputs.matching import listed, match_features
from dmapdist.inputs.points import Points
from dmapdist.inputs.sources import open_points
from dmapdist.inputs.views import View
from dmapdist.results.schema import storable_name
from dmapdist.storage.locations import Location

_CHUNK_ROWS = 2**18
_CHUNK_BYTES = 2**23
_RESERVED = ("points", "feature", "weights", "log_weights")
_EPOCH = "microseconds since 1970-01-01"


def ingest(source: Any, output: str | os.PathLike[str], *, append: bool = False, **reading: Any) -> tuple[int, int]:
    """Copy ``open_points(source, **reading)`` to ``output``. Returns the rows added, and the rows it then has."""
    target = Location.of(output, reading.get("storage_options"))
    existed = target.exists()
    if existed and not append:
        raise SettingsError(f"{target} exists. Pass --append to add to it.")
    if not isinstance(reading.get("time", ""), str):
        raise SettingsError("ingest stores times that the input has. Give a step, or none, to the command that fits.")
    # Logarithms are stored as such: their largest, which scales the weights, may be in a later file.
    weights_name = "log_weights" if "log_weights" in reading else "weights"
    if "log_weights" in reading:
        if "weights" in reading:
            raise SettingsError("Give only one of weights and log_weights.")
        reading["weights"] = reading.pop("log_weights")
    points = open_points(source, **reading)
    if existed:
        points = _conform(points, target)
    columns = _columns(points, weights_name, reading)
    try:
        group = zarr.open_group(target.store(read_only=False), mode="a", use_consolidated=False)
        if not existed:
            _create(group, points, columns)
        return points.count, _append(group, columns, new_run=reading.get("trajectory") is not False)
    except BaseException:
        if not existed:
            target.remove()
        raise


def _conform(points: Points, target: Location) -> Points:
    try:
        stored = zarr.open_array((target / "points").store(read_only=True), mode="r")
    except (FileNotFoundError, NotADirectoryError, ValueError):
        stored = None
    if stored is None or INGESTED not in stored.attrs:
        raise SettingsError(f"{target} was not made by ingest, so nothing is added to it.")
    earlier = open_points(target.url, time=False, storage_options=target.options)
    points = match_features(points, earlier.recipe, earlier.features, "the new data")
    if points.period != earlier.period:
        raise InputError(f"The new data has the periods {points.period}, but {target} has {earlier.period}.")
    return points


def _columns(points: Points, weights_name: str, reading: dict[str, Any]) -> dict[str, xr.Variable | Any]:
    labels = dict(points.sample_labels)
    for role in ("time", "trajectory"):
        if reading.get(role):
            labels[role] = labels[reading[role]]
    for name in list(labels):
        label = labels.pop(name)
        labels[storable_name(name, {*_RESERVED, *labels, *[FILE] * (label.dtype.kind != "i")})] = label
    labels.setdefault(FILE, xr.Variable(points.sample_dim, np.broadcast_to(np.int32(0), points.count)))
    weights = {} if points.weights is None else {weights_name: points.weights}
    return {**labels, **weights, "points": _Checked(points)}


class _Checked(View):
    def __init__(self, points: Points) -> None:
        self.points, self.shape = points, points.values.shape

    def __getitem__(self, rows: slice) -> Array:
        values = np.asarray(self.points.values[rows], self.points.dtype)
        check_finite(values, rows.start)
        return values


def _encode(column: Any, rows: slice) -> tuple[Array, dict[str, str]]:
    """Some rows as Zarr holds them, and the attributes from which xarray restores dates."""
    values = np.asarray(column[rows])
    calendar = getattr(values.flat[0], "calendar", None) if values.size else None
    if values.dtype.kind == "M":
        return values.astype("M8[us]").view(np.int64), {"units": _EPOCH, "calendar": "proleptic_gregorian"}
    if calendar:
        from cftime import date2num  # whoever made such dates has it

        return date2num(values, _EPOCH, calendar).astype(np.int64), {"units": _EPOCH, "calendar": calendar}
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "s"), {"units": "s"}
    return values if values.dtype.kind in "biuf" else values.astype(np.dtypes.StringDType()), {}


def _create(group: zarr.Group, points: Points, columns: dict[str, Any]) -> None:
    fixed = points.recipe.to_dataset().assign_coords(points.feature_labels)
    fixed.to_zarr(group.store, mode="a", consolidated=False, zarr_format=3, write_empty_chunks=True)
    chunk_rows = int(np.clip(_CHUNK_BYTES // (points.features * points.dtype.itemsize), 1, _CHUNK_ROWS))
    labels = [name for name, column in columns.items() if isinstance(column, xr.Variable)]
    for name, column in columns.items():
        first, encoding = _encode(column, slice(0, 1))
        attributes: dict[str, Any] = getattr(column, "attrs", {}) | encoding
        if name == "points":
            attributes[INGESTED] = [period or 0 for period in points.period or ()]
        group.create_array(
            name,
            shape=(0, *first.shape[1:]),
            chunks=(chunk_rows if name == "points" else _CHUNK_ROWS, *first.shape[1:]),
            dtype=first.dtype.newbyteorder("=") if first.dtype.kind != "T" else str,
            compressors=[BloscCodec(cname="lz4", clevel=1), Crc32cCodec()],
            dimension_names=[storable_name(points.sample_dim, _RESERVED), "feature"][: first.ndim],
            attributes=attributes,
        )
    group.update_attributes(fixed.attrs | {"labels": [*labels, *points.feature_labels]})


def _append(group: zarr.Group, columns: dict[str, Any], new_run: bool) -> int:
    """Rows are written beyond the arrays' ends, and the arrays grow last, so a failure leaves the store as it was."""
    arrays = dict(group.arrays())
    before, dim = arrays["points"].shape[0], _dims(arrays["points"])[0]
    arrays = {name: array for name, array in arrays.items() if _dims(array)[:1] == (dim,)}
    if set(arrays) != set(columns):
        raise InputError(f"The store has {listed(sorted(arrays))}, but the new data has {listed(sorted(columns))}.")
    total = before + columns["points"].shape[0]
    first_file = int(np.asarray(arrays[FILE][before - 1])) + new_run if before else 0
    for name, array in arrays.items():
        metadata: Any = array.metadata.update_shape((total, *array.shape[1:]))
        grown = zarr.Array(zarr.AsyncArray(metadata, array.store_path, {"write_empty_chunks": True}))
        step = array.chunks[0]
        for start in range(before - before % step, total, step):
            rows = slice(max(start, before), min(start + step, total))
            values, encoding = _encode(columns[name], slice(rows.start - before, rows.stop - before))
            if name == FILE:
                values = (values * new_run + first_file).astype(array.dtype)
            fits = np.can_cast(values.dtype, array.dtype) and (values.dtype.kind == "T") == (array.dtype.kind == "T")
            if not fits or encoding.get("calendar") != array.attrs.get("calendar"):
                raise InputError(f"The new {name!r} ({values.dtype}) is not of the stored kind ({array.dtype}).")
            grown[rows] = values
    for array in arrays.values():
        array.resize((total, *array.shape[1:]))
    return total


def _dims(array: zarr.Array) -> tuple[str, ...]:
    return tuple(getattr(array.metadata, "dimension_names", None) or ())
