"""The free energies of harmonic windows, by MBAR (Shirts and Chodera, J. Chem. Phys. 129, 2008)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import scipy.linalg
import scipy.optimize

from dmapdist.arrays import Array
from dmapdist.errors import InputError

_VALUES_AT_ONCE = 2**17
_PILOT_ROWS = 200
_TOLERANCE = 1e-7
_UNLIKELY, _MOST_UNLIKELY = 1e-4, 0.02
"""In equilibrium, about the first share of a window's samples are that unlikely. The second is allowed."""
_LARGEST_VARIANCE = 1.0
"""Of a difference of free energies in kT, if all samples were independent."""


@dataclass(frozen=True)
class Windows:
    samples: list[Array]
    """For each window: (row, restrained coordinate)."""
    centers: Array
    stiffness: Array
    """κ/kT, by window and coordinate like the centers."""
    period: Array

    @property
    def counts(self) -> Array:
        return np.array([len(own) for own in self.samples])

    def energies(self, rows: Array) -> Array:
        """(row, window), in kT."""
        total = np.zeros((len(rows), len(self.centers)))
        for axis, period in enumerate(self.period):
            apart = rows[:, axis, None] - self.centers[:, axis]
            if period:
                apart -= period * np.rint(apart / period)
            total += apart * apart * (self.stiffness[:, axis] / 2)
        return total

    def ranges(self, start: int, stop: int) -> Iterator[slice]:
        step = max(_VALUES_AT_ONCE // len(self.centers), 1)
        return (slice(first, min(first + step, stop)) for first in range(start, stop, step))

    def weigh(self, free: Array, rows: Array) -> tuple[Array, Array]:
        """Each row's log-weight, and the chance that it came from each window."""
        exponents = free + np.log(self.counts) - self.energies(rows)
        largest = exponents.max(axis=1, keepdims=True)
        chances = np.exp(exponents - largest)
        totals = chances.sum(axis=1, keepdims=True)
        return -(largest + np.log(totals))[:, 0], chances / totals

    def objective(self, free: Array) -> tuple[float, Array, Array]:
        """The convex function whose minimum MBAR is, with its gradient and Hessian."""
        value, overlap = -float(self.counts @ free), np.zeros((len(free), len(free)))
        for own in self.samples:
            for rows in self.ranges(0, len(own)):
                log_weights, chances = self.weigh(free, own[rows])
                value -= log_weights.sum()
                overlap += chances.T @ chances
        return value, overlap.sum(axis=1) - self.counts, np.diag(overlap.sum(axis=1)) - overlap


def solve(windows: Windows) -> tuple[Array, Array]:
    """The windows' free energies from the first's, and the Hessian there. A pilot on few rows saves most passes."""
    pilot = replace(windows, samples=[own[:: -(-len(own) // _PILOT_ROWS)] for own in windows.samples])
    free, _, _ = _minimise(pilot, np.zeros(len(windows.centers)))
    free, gradient, hessian = _minimise(windows, free)
    # Under the right restraints, a window's own samples are as likely to be its own as the solution expects.
    for window, own in enumerate(pilot.samples):
        expected = 1 - hessian[window, window] / windows.counts[window]
        if np.mean(windows.weigh(free, own)[1][:, window] < _UNLIKELY * expected) > _MOST_UNLIKELY:
            raise InputError(
                f"Many samples of window {window} cannot have come from its restraint. Check the order and the units "
                "of centers, give restraint_period= for a periodic coordinate, and skip equilibration with rows=."
            )
    # The Hessian is the Laplacian of the windows' overlap, whose weakest cut bounds what they can tell.
    strengths, cuts = scipy.linalg.eigh(hessian + windows.counts.sum())
    if np.ptp(cuts[:, 0]) ** 2 > _LARGEST_VARIANCE * strengths[0] or np.abs(gradient / windows.counts).max() > 1e-4:
        side = cuts[:, 0] * np.sign(cuts[0, 0]) > 0
        raise InputError(
            f"The windows {np.flatnonzero(side).tolist()} hardly overlap with the others, so the data cannot tell "
            "their weights. Add windows between them, and check the order of centers and the units of kappa."
        )
    return free, hessian


def shifts_without_blocks(windows: Windows, free: Array, hessian: Array, blocks: int) -> Array:
    """(window, block): to first order, how the free energies change without that block of every window."""
    terms = np.zeros((len(free), blocks))
    for own in windows.samples:
        edges = -(-np.arange(blocks + 1) * len(own) // blocks)
        sums = np.zeros_like(terms)
        for block in range(blocks):
            for rows in windows.ranges(edges[block], edges[block + 1]):
                sums[:, block] += windows.weigh(free, own[rows])[1].sum(axis=0)
        # About the window's own mean, since its blocks differ in length by a row.
        terms += sums - np.outer(sums.sum(axis=1), np.diff(edges) / len(own))
    return scipy.linalg.solve(hessian + windows.counts.sum(), terms) * blocks / (blocks - 1)


def _minimise(windows: Windows, start: Array) -> tuple[Array, Array, Array]:
    count = windows.counts.mean()

    @lru_cache(2)
    def at(*others: float) -> tuple[float, Array, Array]:
        return windows.objective(np.array([0, *others]))

    if len(start) > 1:
        found = scipy.optimize.minimize(
            lambda x: at(*x)[0] / count, start[1:], method="trust-exact", options={"gtol": _TOLERANCE},
            jac=lambda x: at(*x)[1][1:] / count, hess=lambda x: at(*x)[2][1:, 1:] / count,
        )  # fmt: skip
        start = np.append(0, found.x)
    return start, *at(*start[1:])[1:]
