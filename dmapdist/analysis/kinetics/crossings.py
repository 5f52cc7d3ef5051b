"""The rate of transitions as the trajectories themselves show it.

Watch the committor q over a window of the lag, at its ends and at every visit to the source or the sink. Between
visits q is a martingale, so its squared steps add up to the expected number of crossings, even in a window that
holds only part of one. An error in q can only add to that sum. So q is first corrected, in the basis of the modes,
to make the sum least, and what remains of its error is dropped by counting only the growth over the second half of
the window. With a long lag this is a plain count of transitions. With a short one it is a Markov model's answer.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.linalg

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.reopened.blocks_of_time import Ahead, Estimate, block_sums
from dmapdist.reopened.session import Session
from dmapdist.runtime.tables import Derived, Table

_MOST_MODES = 12
_NEGLIGIBLE = 1e-10
"""Corrections that change this little along the trajectories are not determined by them."""


def measured_rate(session: Session, chances: Table, between: Table, lag: int) -> Estimate:
    """The rate per time step, and the share of the time since the source was last visited."""
    fitted = session.fitted
    segments = session.table("segment") if "segment" in fitted.result.variables else Derived(np.zeros_like, between)
    weights: Table = session.table("weight")
    rows = chances, weights, segments
    entries, reweighted = session.total(_changes, *rows, *(Ahead(table, 1, fitted.count, -1) for table in rows))
    if reweighted:
        raise InputError(
            "The weights change along a trajectory, as when they undo a bias, so its time is not that of the weighted "
            "ensemble. Give diffusion= instead of lag=, or fit without weights for the rate of the run as it was."
        )
    # Where no trajectory enters or leaves what the kernel cuts off, its time belongs to neither side.
    if not entries:
        weights = Derived(_outside_cut, weights, chances)
    basis = Derived(_basis, chances, between, session.table("eigenvector"))
    windows = _Windows(basis, between, segments, weights, lag, fitted.count)
    sums = block_sums(session, _sum_windows, windows, width=8 * (min(fitted.n_modes, _MOST_MODES) + 2))
    if not sums.whole[-1, 0]:
        raise InputError(f"No two samples of one trajectory are {lag:,} time steps apart.")
    return sums.jackknife(partial(_rate, lag - lag // 2))


@dataclass(frozen=True)
class _Windows:
    """For the window that starts at each row: its weight, the basis there, and ``_steps`` for the lag and its half."""

    basis: Table
    between: Table
    segments: Table
    weights: Table
    lag: int
    count: int

    def __getitem__(self, rows: slice) -> Array:
        size, reach = rows.stop - rows.start, slice(rows.start, min(rows.stop + self.lag, self.count))
        basis, segments, inside = self.basis[reach], self.segments[reach][:, 0], ~self.between[reach][:, 0]
        index, last = np.arange(len(basis)), len(basis) - 1
        start, end = index[:size], np.minimum(index[:size] + self.lag, last)
        whole = (end - start == self.lag) & (segments[start] == segments[end])
        following = np.minimum.accumulate(np.where(inside, index, last)[::-1])[::-1][:size]
        preceding = np.maximum.accumulate(np.where(inside, index, 0))
        # In the source or the sink, the basis' first column is 0 or 1.
        switches = np.cumsum(np.abs(np.diff(basis[preceding, 0], prepend=0)))
        columns = [self.weights[rows] * whole[:, None], basis[:size]]
        for stop in (end, np.minimum(start + self.lag // 2, last)):
            first = np.minimum(following, stop)
            final = np.maximum(preceding[stop], first)
            crossed = np.where(final > first, switches[final] - switches[first], 0)
            net = basis[final, 0] - basis[first, 0]
            columns += [basis[first] - basis[:size], basis[stop] - basis[final], (crossed + net)[:, None]]
        return np.hstack(columns)


def _sum_windows(windows: Array) -> Array:
    """For the lag and its half, the products of the steps and their sums. Then the sums of the basis and of 1."""
    width = (windows.shape[1] - 3) // 5
    weights, sums = windows[:, 0], []
    for steps in np.hsplit(windows[:, 1 + width :], 2):
        linear, products = weights @ steps, np.zeros((width, width))
        for step in np.hsplit(steps[:, :-1], 2):
            moved = np.flatnonzero(step.any(axis=1))
            products += (step[moved].T * weights[moved]) @ step[moved]
        sums += [products, linear[:width] + linear[width:-1] + linear[-1] * np.eye(width)[0]]
    return np.vstack([*sums, weights @ windows[:, 1 : 1 + width], np.full(width, weights.sum())])


def _rate(steps: int, sums: Array) -> Array:
    long, short = np.vsplit(sums[:-2], 2)
    inverse = scipy.linalg.pinvh(long[1:-1, 1:], atol=_NEGLIGIBLE * sums[-1, 0])
    mix = np.append(1, -inverse @ long[1:-1, 0])
    growth, time = long - short, sums[-1, 0] - sums[-2] @ mix
    # A step of 1 has a square and a sum of 1, and a step back has a square of 1 and a sum of −1.
    forward = (mix @ growth[:-1] @ mix + growth[-1] @ mix) / 2
    return np.array([forward / steps / time, time / sums[-1, 0]])


def _basis(chances: Array, between: Array, vectors: Array) -> Array:
    """q, then corrections that vanish in the source and the sink."""
    return np.hstack([np.nan_to_num(chances, nan=0.5), between, between * np.nan_to_num(vectors[:, :_MOST_MODES])])


def _changes(chances: Array, weights: Array, segments: Array, *following: Array) -> Array:
    """How often a step enters or leaves what is cut off, and how often it changes a weight other than to or from 0."""
    next_chances, next_weights, next_segments = following
    entries = np.isnan(chances) != np.isnan(next_chances)
    reweighted = (weights * next_weights > 0) & ~np.isclose(weights, next_weights, atol=0)
    return np.sum(np.hstack([entries, reweighted]) & (segments == next_segments), axis=0)


def _outside_cut(weights: Array, chances: Array) -> Array:
    return weights * ~np.isnan(chances)
