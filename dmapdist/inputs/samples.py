"""Keep some of the samples, with their weights, labels and time order."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.inputs.points import Points
from dmapdist.inputs.views import Delayed, keep_ranges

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
