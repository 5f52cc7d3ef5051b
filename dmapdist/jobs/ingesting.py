"""Write points to a well-chunked Zarr store, or add to one, under the lock that a fit takes."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
import zarr

from dmapdist.arrays import Array, check_finite
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.matching import listed, match_features, read_as
from dmapdist.inputs.points import Points
from dmapdist.inputs.samples import FILE, INPUT_ROW
from dmapdist.inputs.sources import open_points
from dmapdist.inputs.views import View
from dmapdist.progress import log
from dmapdist.results.publish import claim_output, flush_to_disk, is_vacant, publish
from dmapdist.results.schema import storable_name
from dmapdist.results.stored import root_attributes
from dmapdist.results.writing import create_rows, write_summary
from dmapdist.storage.appending import INGESTED, row_arrays
from dmapdist.storage.locations import Location
from dmapdist.storage.roots import IDENTITY
from dmapdist.storage.workspace import Workspace

_CHUNK_ROWS = 2**18
_CHUNK_BYTES = 2**23
_RESERVED = ("points", "feature", "weights", "log_weights")
_EPOCH = "microseconds since 1970-01-01"


def ingest(source: Any, output: str | os.PathLike[str], *, append: bool = False, **reading: Any) -> tuple[int, int]:
    """Copy ``open_points(source, **reading)`` to ``output``. Returns the rows added, and the rows it then has."""
    target = Location.of(output, reading.get("storage_options"))
    if not isinstance(reading.get("time", ""), str):
        raise SettingsError("ingest stores times that the input has. Give a step, or none, to the command that fits.")
    # Logarithms are stored as such: their largest, which scales the weights, may be in a later file.
    weights_name = "log_weights" if "log_weights" in reading else "weights"
    if "log_weights" in reading:
        if "weights" in reading:
            raise SettingsError("Give only one of weights and log_weights.")
        reading["weights"] = reading.pop("log_weights")
    with claim_output(target) as workspace:
        existed, arrays = not is_vacant(target), row_arrays(target)
        if existed and not arrays:
            raise SettingsError(f"{target} exists and was not made by ingest, so nothing is written to it.")
        before, killed_at = arrays["points"].shape[0] if arrays else 0, _read_intent(workspace)
        refusal = SettingsError(f"{target} exists. Pass --append to add to it.")
        if existed and not append and killed_at != 0:
            raise refusal
        if existed and append and ("centers" in reading or "umbrella_block" in arrays):
            raise SettingsError(
                "Umbrella windows are weighted together. "
                "Ingest them all at once, or ingest without --kt and give --centers to the fit."
            )
        points = open_points(source, **reading)
        if points.recipe.steps:
            raise SettingsError("ingest stores data as it is read, and this input needs preparing. Fit it directly.")
        points = replace(points, recipe=replace(points.recipe, shares=None))  # the fit weighs several variables
        columns = _columns(_conform(points, target) if existed else points, weights_name, reading)
        if killed_at is not None and killed_at + points.count == before and _holds(arrays, columns, killed_at):
            log.info("ingest: a run that was cut short has already added these rows")
            return points.count, before
        if existed and not append:
            raise refusal
        place = target if existed else _create(workspace.new_draft(), points, columns)
        _append(workspace, place, columns, new_run=reading.get("trajectory") is not False)
        if not existed:
            publish(workspace, place, target, overwrite=False)
        return points.count, before + points.count


def _conform(points: Points, target: Location) -> Points:
    earlier = open_points(target.url, time=False, storage_options=target.options)
    points = match_features(read_as(points, earlier.recipe), earlier.recipe, earlier.features, "the new data")
    if points.period != earlier.period:
        raise InputError(f"The new data has the periods {points.period}, but {target} has {earlier.period}.")
    # The first release did not record a bias.
    if points.recipe.biased != earlier.recipe.biased and IDENTITY in root_attributes(target):
        raise InputError(f"Of the new data and {target}, only one has weights that undo a bias (kt=).")
    return points


def _columns(points: Points, weights_name: str, reading: dict[str, Any]) -> dict[str, xr.Variable | Any]:
    labels = {name: label for name, label in points.sample_labels.items() if name != INPUT_ROW}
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


def _create(draft: Location, points: Points, columns: dict[str, Any]) -> Location:
    """A store without rows."""
    dims, kinds = (storable_name(points.sample_dim, _RESERVED), "feature"), {}
    for name, column in columns.items():
        first, encoding = _encode(column, slice(0, 1))
        kinds[name] = xr.Variable(dims[: first.ndim], first, getattr(column, "attrs", {}) | encoding)
    values = {"points": kinds.pop("points")}
    values["points"].attrs[INGESTED] = [period or 0 for period in points.period or ()]
    chunk_rows = int(np.clip(_CHUNK_BYTES // (points.features * points.dtype.itemsize), 1, _CHUNK_ROWS))
    create_rows(draft, values, 0, chunk_rows, compressed=columns)
    create_rows(draft, kinds, 0, _CHUNK_ROWS, compressed=columns)
    labels = [name for name, column in columns.items() if isinstance(column, xr.Variable)]
    fixed = points.recipe.to_dataset().assign_coords(points.feature_labels)
    write_summary(draft, fixed.assign_attrs(labels=[*labels, *points.feature_labels]))
    return draft


def _append(workspace: Workspace, place: Location, columns: dict[str, Any], new_run: bool) -> None:
    """Rows are written beyond the arrays' ends, where no reader looks. Growing ``points`` commits them."""
    arrays = row_arrays(place)
    if set(arrays) != set(columns):
        raise InputError(f"The store has {listed(sorted(arrays))}, but the new data has {listed(sorted(columns))}.")
    before = arrays["points"].shape[0]
    total = before + columns["points"].shape[0]
    first_file = int(np.asarray(arrays[FILE][before - 1])) + new_run if before else 0
    for name, array in arrays.items():
        metadata: Any = array.metadata.update_shape((total, *array.shape[1:]))
        grown = zarr.Array(zarr.AsyncArray(metadata, array.store_path, {"write_empty_chunks": True}))
        for rows, values, encoding in _chunks(array, columns[name], before):
            if name == FILE:
                values = (values * new_run + first_file).astype(array.dtype)
            fits = np.can_cast(values.dtype, array.dtype) and (values.dtype.kind == "T") == (array.dtype.kind == "T")
            if not fits or encoding.get("calendar") != array.attrs.get("calendar"):
                raise InputError(f"The new {name!r} ({values.dtype}) is not of the stored kind ({array.dtype}).")
            if before:  # a run that was frozen and taken over must not write over another's rows
                workspace.lock.check()
            grown[rows] = values
        log.debug("ingest: wrote %s", name)
    if before:
        flush_to_disk(place)
    _write_intent(workspace, before)
    for name, array in arrays.items():
        workspace.lock.check()
        array.resize((total, *array.shape[1:]))
        log.debug("ingest: grew %s", name)


def _chunks(array: zarr.Array, column: Any, first_row: int) -> Iterator[tuple[slice, Array, dict[str, str]]]:
    """A column's rows, encoded and cut at the chunks of the array that is to hold them from ``first_row`` on."""
    step, stop = array.chunks[0], first_row + column.shape[0]
    for start in range(first_row - first_row % step, stop, step):
        rows = slice(max(start, first_row), min(start + step, stop))
        yield rows, *_encode(column, slice(rows.start - first_row, rows.stop - first_row))


def _holds(arrays: dict[str, zarr.Array], columns: dict[str, Any], first_row: int) -> bool:
    return set(arrays) == set(columns) and all(
        np.array_equal(array[rows], values, equal_nan=values.dtype.kind == "f")
        for name, array in arrays.items()
        if name != FILE
        for rows, values, _ in _chunks(array, columns[name], first_row)
    )


def _write_intent(workspace: Workspace, first_row: int) -> None:
    """It outlives only a run that is cut short, whose retry must not add the same rows twice."""
    workspace.checkpoint.make_folder()
    (workspace.checkpoint / "manifest.json").write(json.dumps({"key": "ingest", "first_row": first_row}).encode())


def _read_intent(workspace: Workspace) -> int | None:
    return json.loads((workspace.checkpoint / "manifest.json").read() or b"{}").get("first_row")
