"""The metrics. Each is the Euclidean distance after a map of every row, so every kernel and method serves it.

To add one, write its map and enter it in ``METRICS``.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.checks import check
from dmapdist.errors import InputError


class Metric(NamedTuple):
    row_map: Callable[[Array], Array] | None = None
    """Of a block of rows, to float64 of the same shape. Stored points are fitted again, so it must be idempotent."""
    description: str = ""
    """Of the mapped rows, for a result's summary."""


def _unit_length(block: Array, refusal: str) -> Array:
    norms = np.sqrt(np.square(block, dtype=np.float64).sum(axis=1, keepdims=True))
    if (norms == 0).any():
        raise InputError(f"{refusal}. Leave such rows out.")
    return block / norms


def _cosine(block: Array) -> Array:
    """d² = 2(1 − cos θ)."""
    return _unit_length(block, "A sample is all zeros, so it has no direction for the cosine metric")


def _correlation(block: Array) -> Array:
    """d² = 2(1 − r), with Pearson's r over the features."""
    # The mean of a constant row may round, which would leave noise in place of zeros.
    shifted = np.subtract(block, block[:, :1], dtype=np.float64, order="C")
    shifted -= shifted.mean(axis=1, keepdims=True)
    return _unit_length(shifted, "A sample has one value in all its features, so it has no correlation with others")


DEFAULT_METRIC = "euclidean"
METRICS = {
    DEFAULT_METRIC: Metric(),
    "cosine": Metric(_cosine, "scaled to unit length"),
    "correlation": Metric(_correlation, "each sample centred and scaled to unit length"),
}


def metric_named(name: str) -> Metric:
    check("metric", name, isinstance(name, str) and name in METRICS, f"one of {', '.join(METRICS)}")
    return METRICS[name]


def maps_rows(name: str) -> bool:
    """Such a metric's points have neither the input's units nor its periods."""
    return metric_named(name).row_map is not None
