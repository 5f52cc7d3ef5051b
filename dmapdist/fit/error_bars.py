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
# Rates within this many errors of one another may be one multiple rate, split by chance.
_SEPARATION = 6.0
# A mode that lives in the tails depends on excursions so rare that the run may hold none, and its terms then show
# no sign of them. So the error allows for this many more like the furthest seen (``benchmarks/quality.py``).
_UNSEEN_EXCURSIONS = 3.2
# In a series, an excursion lasts about this share of the rows over which the mode is correlated.
_EXCURSION_SHARE = 0.2
_ZERO_GAP = 1e-11


class Summary(NamedTuple):
    """Of one piece: a variance if its rows are independent, and otherwise sums by block."""

    variance: Array
    starts: Array
    sums: Array
    """(block, 1 + 2 × mode): of π, of π φ, and of the terms."""
    peak: Array
    """The largest π φ²."""
    squares: Array
    """The sum of (π φ)², which is the variance of the mode's mean if rows are independent."""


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
    rows = slice(0, None, max(count // _SAMPLED_TERMS, 1))
    masses = stationary[rows, None] * vectors[rows]
    tails = (masses * vectors[rows]).max(axis=0), np.square(masses).sum(axis=0) * count / len(masses)
    if not _correlated(stationary, vectors):
        variance = np.square(terms(rows)).sum(axis=0) * count / len(masses)
        return Summary(variance, starts[:0], np.zeros((0, 1 + 2 * modes)), *tails)
    columns = (stationary[:, None], stationary[:, None] * vectors, terms(slice(None)))
    sums = np.hstack([np.add.reduceat(part, starts) for part in columns])
    return Summary(np.zeros(modes), piece.start + starts, sums, *tails)


@dataclass(frozen=True)
class ErrorBars:
    points: Points
    epsilon: float
    gaps: Array
    next_gap: float
    targeted: bool
    """A target sets the mass in the tails, whatever the run has sampled there."""

    def __call__(self, summaries: list[Summary]) -> Array:
        variances, starts, sums, peaks, squares = zip(*summaries, strict=True)
        of_terms, of_means = self._batch_variances(np.concatenate(starts), np.concatenate(sums))
        rates = -np.log1p(-np.minimum([*self.gaps, self.next_gap], 1 - 1e-16))
        rows_per_excursion = np.maximum(_EXCURSION_SHARE * of_means / np.sum(squares, axis=0), 1)
        unseen = _UNSEEN_EXCURSIONS * rates[:-1] * np.minimum(np.max(peaks, axis=0) * rows_per_excursion, 1)
        seen = np.sqrt(np.sum(variances, axis=0) + of_terms)
        # Each rate of a multiple one also takes on the noise that couples it to the others.
        close = np.abs(rates[:-1, None] - rates) <= _SEPARATION * np.minimum.outer(seen, [*seen, seen[-1]])
        errors = np.sqrt(seen**2 * close.sum(axis=1) + (0 if self.targeted else unseen**2))
        return np.where(self.gaps > _ZERO_GAP, errors / self.epsilon, np.nan)

    def _batch_variances(self, starts: Array, sums: Array) -> Array:
        """Of the terms' sum, and of each mode's mean."""
        if not len(starts):
            return np.zeros(2)
        edges = self.points.timeline.edges if self.points.timeline else np.array([0, self.points.count])
        segments = np.searchsorted(edges, starts, "right") - 1
        length, variance = _block_rows(self.points), np.full(2, np.nan)
        while True:
            within = (starts - edges[segments]) // length
            firsts = np.flatnonzero(np.diff(segments, prepend=-1) | np.diff(within, prepend=-1))
            mass, modes, terms = np.hsplit(np.add.reduceat(sums, firsts), [1, 1 + len(self.gaps)])
            shares = mass[:, 0] / mass.sum()
            batches = 1 / (shares @ shares)
            if batches < _FEWEST_BATCHES - 1:
                return variance
            spread = np.square(terms - shares[:, None] * terms.sum(axis=0)).sum(axis=0) * batches / (batches - 1)
            found = np.array([spread, np.square(modes).sum(axis=0)])
            mixing = float(found[1].max() / np.square(mass).sum())
            # Whole trajectories are independent of one another.
            if mixing <= _WELL_MIXED or not within.any():
                return found
            length, variance = 2 * length, found if mixing <= _MIXED else np.full(2, np.nan)


def _block_rows(points: Points) -> int:
    return -(-points.count // _MOST_BLOCKS)


def _correlated(stationary: Array, vectors: Array) -> bool:
    """Whether any mode is correlated between consecutive rows, by more than chance."""
    rows = np.arange(0, len(vectors) - 1, max(len(vectors) // _SAMPLED_TERMS, 1))
    products = (stationary[rows] * stationary[rows + 1])[:, None] * vectors[rows] * vectors[rows + 1]
    return bool((products.sum(axis=0) > 4.5 * np.sqrt(np.square(products).sum(axis=0))).any())
