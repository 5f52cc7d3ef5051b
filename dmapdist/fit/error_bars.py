"""The sampling error of each rate, from the samples' terms in its first-order change.

For independent samples the variance is the sum of their squares. Where consecutive rows are correlated,
as in a time series, it comes from sums over batches of rows that are long beside the slowest mode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.inputs.points import Points

_MOST_BLOCKS, _FEWEST_BATCHES = 4096, 16
_SAMPLED_TERMS = 2**15
# A mode's mean over a batch has about the variance 2τ / length. Batches grow until it is this small; failing
# that, this small is accepted.
_WELL_MIXED, _MIXED = 0.04, 0.25
# First-order theory holds for a rate this many of its errors away from its neighbours.
_SEPARATION = 5.0


class Summary(NamedTuple):
    """Of one piece: a variance if its rows are independent, and otherwise sums by block."""

    variance: Array
    starts: Array
    sums: Array
    """(block, 1 + 2 × mode): of π, of π φ, and of the terms."""


def block_starts(points: Points, piece: slice) -> Array:
    """Where the piece's blocks start, counted from its first row. No block crosses a trajectory's end."""
    step = _block_rows(points)
    edges = points.timeline.edges if points.timeline else np.zeros(0, int)
    starts = np.union1d(np.arange(-piece.start % step, piece.stop - piece.start, step), edges - piece.start)
    return np.union1d(0, starts[(starts > 0) & (starts < piece.stop - piece.start)])


def summarise(
    piece: slice, starts: Array, stationary: Array, vectors: Array, terms: Callable[[slice], Array]
) -> Summary:
    """``terms`` gives those of some of the piece's rows."""
    count, modes = vectors.shape
    if not _correlated(stationary, vectors):
        rows = slice(0, None, max(count // _SAMPLED_TERMS, 1))
        some = terms(rows)
        return Summary(np.square(some).sum(axis=0) * count / len(some), starts[:0], np.zeros((0, 1 + 2 * modes)))
    columns = (stationary[:, None], stationary[:, None] * vectors, terms(slice(None)))
    return Summary(
        np.zeros(modes), piece.start + starts, np.hstack([np.add.reduceat(part, starts) for part in columns])
    )


@dataclass(frozen=True)
class ErrorBars:
    points: Points
    epsilon: float
    gaps: Array
    next_gap: float

    def __call__(self, summaries: list[Summary]) -> Array:
        variances, starts, sums = zip(*summaries, strict=True)
        errors = np.sqrt(np.sum(variances, axis=0) + self._batch_variance(np.concatenate(starts), np.concatenate(sums)))
        steps = np.diff(-np.log1p(-np.minimum([0, *self.gaps, self.next_gap], 1 - 1e-16)))
        # The constant mode does not mix with the first, but a rate of 0 has no first-order error either.
        below = np.append(steps[0] * _SEPARATION if self.gaps[0] > 1e-11 else 0, steps[1:-1])
        mixed_with = np.maximum(errors, np.append(errors[1:], 0)), np.maximum(errors, np.append(0, errors[:-1]))
        simple = (steps[1:] > _SEPARATION * mixed_with[0]) & (below > _SEPARATION * mixed_with[1])
        return np.where(simple & (self.gaps > 1e-11), errors / self.epsilon, np.nan)

    def _batch_variance(self, starts: Array, sums: Array) -> Array | float:
        if not len(starts):
            return 0.0
        edges = self.points.timeline.edges if self.points.timeline else np.array([0, self.points.count])
        segments = np.searchsorted(edges, starts, "right") - 1
        length, variance = _block_rows(self.points), np.nan
        while True:
            within = (starts - edges[segments]) // length
            firsts = np.flatnonzero(np.diff(segments, prepend=-1) | np.diff(within, prepend=-1))
            mass, modes, terms = np.hsplit(np.add.reduceat(sums, firsts), [1, 1 + len(self.gaps)])
            shares = mass[:, 0] / mass.sum()
            batches = 1 / (shares @ shares)
            if batches < _FEWEST_BATCHES - 1:
                return variance
            spread = np.square(terms - shares[:, None] * terms.sum(axis=0)).sum(axis=0) * batches / (batches - 1)
            mixing = float((np.square(modes).sum(axis=0) / np.square(mass).sum()).max())
            # Whole trajectories are independent of one another.
            if mixing <= _WELL_MIXED or not within.any():
                return spread
            length, variance = 2 * length, spread if mixing <= _MIXED else np.nan


def _block_rows(points: Points) -> int:
    return -(-points.count // _MOST_BLOCKS)


def _correlated(stationary: Array, vectors: Array) -> bool:
    """Whether any mode is correlated between consecutive rows, by more than chance."""
    rows = np.arange(0, len(vectors) - 1, max(len(vectors) // _SAMPLED_TERMS, 1))
    products = (stationary[rows] * stationary[rows + 1])[:, None] * vectors[rows] * vectors[rows + 1]
    return bool((products.sum(axis=0) > 4.5 * np.sqrt(np.square(products).sum(axis=0))).any())
