"""The rate of transitions as the trajectories themselves show it.

Watch the committor q over a window of the lag, at its ends and at every visit to the source or the sink. Between
visits q is a martingale, so its squared steps add up to the expected number of crossings, even in a window that
holds only part of one. An error in q can only add to that sum. So q is first corrected, in the basis of the modes,
to make the sum least, and what remains of its error is dropped by counting only the growth over the second half of
the window. With a long lag this is a plain count of transitions. With a short one it is a Markov model's answer.
"""

from functools import partial
from typing import cast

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
    # Each block is given its range of rows, and reads on to the end of its last window.
    terms = partial(_sum_windows, basis, segments, weights, lag, fitted.count)
    sums = block_sums(session, terms, cast(Table, range(fitted.count)))
    if not sums.whole[-1, 0]:
        raise InputError(f"No two samples of one trajectory are {lag:,} time steps apart.")
    return sums.jackknife(partial(_rate, lag - lag // 2))


def _sum_windows(basis: Table, segments: Table, weights: Table, lag: int, count: int, rows: range) -> Array:
    """For the lag and its half, the products of the basis' steps and their sums. Then the sums of it and of 1."""
    with_lag = slice(rows.start, min(rows.stop + lag, count))
    values, runs = basis[with_lag], segments[with_lag][:, 0]
    index, last, inside = np.arange(len(values)), len(values) - 1, values[:, 1] == 0
    size, width = max(len(values) - lag, 0), values.shape[1]
    masses = weights[with_lag][:size, 0] * (runs[:size] == runs[lag:])
    following = np.minimum.accumulate(np.where(inside, index, last)[::-1])[::-1][:size]
    preceding = np.maximum.accumulate(np.where(inside, index, 0))
    # In the source or the sink, the basis' first column is 0 or 1.
    arrivals, sums = np.cumsum(np.diff(values[preceding, 0], prepend=0) > 0), []
    for span in (lag, lag // 2):
        start, stop = index[:size], index[span : span + size]
        first = np.minimum(following, stop)
        final = np.maximum(preceding[stop], first)
        products, linear = np.zeros((width, width)), np.zeros(width)
        for before, after in ((start, first), (final, stop)):
            moved = np.flatnonzero(after > before)
            steps = values[after[moved]] - values[before[moved]]
            products += (steps.T * masses[moved]) @ steps
            linear += masses[moved] @ steps
        linear[0] += 2 * masses @ np.where(final > first, arrivals[final] - arrivals[first], 0)
        sums += [products, linear]
    return np.vstack([*sums, masses @ values[:size], np.full(width, masses.sum())])


def _rate(steps: int, sums: Array) -> Array:
    long, short = np.vsplit(sums[:-2], 2)
    inverse = scipy.linalg.pinvh(long[1:-1, 1:], atol=_NEGLIGIBLE * sums[-1, 0])
    mix = np.append(1, -inverse @ long[1:-1, 0])
    growth, time = long - short, sums[-1, 0] - sums[-2] @ mix
    # Half of step² + step counts a crossing as 1, and a crossing back as 0.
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
