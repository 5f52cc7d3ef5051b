"""Keep some of the samples, with their weights, labels and time order."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.points import Points
from dmapdist.inputs.views import Delayed, keep_ranges, take_rows

FILE = "file"
"""The label that numbers the sources, where there are several."""
INPUT_ROW = "input_row"
"""The label that says which rows of the input are samples, where not all are."""


def keep_labels(points: Points, starts: Array, stops: Array) -> dict[str, xr.Variable]:
    dim, rows = points.sample_dim, Delayed(points.values, 0, 1, starts, stops).source_rows(slice(None))
    labels = {
        name: xr.Variable(dim, keep_ranges(label.data, starts, stops), label.attrs)
        for name, label in points.sample_labels.items()
    }
    labels.setdefault(INPUT_ROW, xr.Variable(dim, rows, {"long_name": "row of the input"}))
    return labels


def keep_samples(points: Points, starts: Array, stops: Array, values: Any = None) -> Points:
    """The rows in these ranges, which ascend. ``values`` replaces theirs. Each range begins a segment of time."""
    timeline = points.timeline
    if timeline is not None:
        rows = Delayed(points.values, 0, 1, starts, stops).source_rows(slice(None))
        edges = np.searchsorted(rows, np.concatenate([timeline.edges, starts]))
        timeline = replace(timeline, edges=np.unique(edges))
    return replace(
        points,
        values=keep_ranges(points.values, starts, stops) if values is None else values,
        weights=None if points.weights is None else keep_ranges(points.weights, starts, stops),
        chunk_rows=1,
        sample_labels=keep_labels(points, starts, stops),
        timeline=timeline,
    )


def clean_rows(given: Any) -> list[int | None]:
    """Start, stop and step, from a slice, a list of those, or text such as ``1000::10``."""
    parts = given
    if isinstance(given, slice | range):
        parts = [given.start, given.stop, given.step]
    elif isinstance(given, str):
        parts = [
            int(part) if part.removeprefix("-").isdecimal() else part or None
            for part in given.replace(" ", "").split(":")
        ]
    if isinstance(parts, list | tuple) and len(parts) in (2, 3) and all(isinstance(p, Integral | None) for p in parts):
        start, stop, step = (None if part is None else int(part) for part in [*parts, None][:3])
        if step is None or step > 0:
            return [start, stop, step or 1]
    raise SettingsError(f"rows must be a slice, or text such as '1000::10', with a positive step, not {given!r}.")


def slice_samples(points: Points, rows: slice, first_row: int, name: str) -> Points:
    """Some rows of one source, which begins at ``first_row`` of the whole input."""
    dim, kept = points.sample_dim, range(points.count)[rows]
    if not kept:
        raise InputError(f"rows= (--rows) leaves none of the {points.count:,} rows of {name}.")
    labels = {key: xr.Variable(dim, take_rows(v.data, rows), v.attrs) for key, v in points.sample_labels.items()}
    frames = np.arange(kept.start, kept.stop, kept.step)
    labels.setdefault("frame", xr.Variable(dim, frames, {"long_name": "row of its own file, from 0"}))
    labels[INPUT_ROW] = xr.Variable(dim, first_row + frames, {"long_name": "row of the input"})
    return replace(
        points,
        values=take_rows(points.values, rows),
        weights=None if points.weights is None else take_rows(points.weights, rows),
        chunk_rows=max(points.chunk_rows // kept.step, 1),
        sample_labels=labels,
    )
