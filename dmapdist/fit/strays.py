"""Decide which samples to set aside, so that they do not take the leading modes.

A mode is *stray* if fewer than ``size`` samples hold half of Σ π φ². Those samples lose their weight and
the solve restarts warm. Small groups that the chain hardly ever leaves go without a solve, all at once.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.sparse.csgraph import connected_components

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.fit.fitting import Fitting, Unaffordable
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.products import sparse_matrix
from dmapdist.progress import log

_PLAINLY_DETACHED = 1e-4
"""A group whose chance of being left in one step is below this."""
_MOST_WEIGHT = 0.01
_MINORITY = 0.15
THIN_TAIL = 0.002
_LINK_STRENGTHS = (1e-1, 1e-2, 1e-3, 1e-5)

Links = Callable[[Array], csr_array | None]
"""From suspects' ``points`` to the kernel among them, or None if that is too large."""


class Suspects(NamedTuple):
    """Samples with a high chance of staying put."""

    rows: Array
    points: Array
    weights: Array
    u: Array
    v: Array

    @property
    def staying(self) -> Array:
        return self.weights * self.u * self.v

    @classmethod
    def among(cls, rows: Array, weights: Array, u: Array, v: Array, least: float, most: int) -> "Suspects":
        """From a partition's columns. Their ``points`` are their places in it."""
        index = np.flatnonzero(weights * u * v >= least)
        return cls(rows[index], index, weights[index, 0], u[index, 0], v[index, 0]).most_suspect(most)

    @classmethod
    def join(cls, parts: list["Suspects"]) -> "Suspects":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, index: Array) -> "Suspects":
        return Suspects(*(field[index] for field in self))

    def most_suspect(self, count: int) -> "Suspects":
        return self.take(np.lexsort((self.rows, -self.staying))[:count])


class Holders(NamedTuple):
    """The samples with the largest shares of each mode: arrays of (candidate, mode)."""

    shares: Array
    """π φ², with the sign of φ."""
    rows: Array
    weights: Array


def gaussian_links(kernel: Gaussian) -> Links:
    return lambda points: sparse_matrix(kernel._replace(floor=1e-12, precision=1e-6), points, 3e8)


class Strays:
    """The samples set aside so far, and the rules for adding to them."""

    def __init__(self, fitting: Fitting, epsilon: float | None) -> None:
        self._fitting, self.epsilon = fitting, epsilon
        settings, count = fitting.settings, fitting.survey.weighted_count
        # With few samples per mode, honest modes are narrow too.
        automatic = (
            int(np.clip((fitting.untargeted or fitting).survey.effective_count // 200, 2, 20))
            if count >= 4 * settings.n_modes
            else 1
        )
        self.size = settings.min_cluster_size or automatic
        self.rows = np.zeros(0, np.int64)
        self._escape_below, self._solves = 0.0, 0
        self._sure_escape = _PLAINLY_DETACHED
        if epsilon and self.size > 1:
            # A group that is left less often than the last mode decays would take a mode.
            gap = fitting.profile.last_gap(epsilon, settings.n_modes)
            self._sure_escape = float(np.clip(gap / 10, _PLAINLY_DETACHED, 0.02))
        self.weight = 0.0
        """Their share of the weight as given."""
        self._most_weight = max(_MOST_WEIGHT, min(5 / fitting.survey.effective_count, 0.1))
        self.most_suspects = int(np.clip(count // 50, 20_000, 200_000))

    @property
    def least_staying(self) -> float:
        """A member of a stray group stays put at least this often."""
        return 0.4 / self.size

    def remove_detached(self, links: Links, suspects: Suspects) -> bool:
        """Set aside small groups that are rarely left. Returns whether there were any."""
        escape_below, self._escape_below = max(self._escape_below, self._sure_escape), 0.0
        groups = self._groups(links, suspects)
        if escape_below > _PLAINLY_DETACHED and self._weight_with(*groups(escape_below, self.size)) > self._most_weight:
            # Too many to take on a forecast: leave all but the plain cases to the modes.
            escape_below = _PLAINLY_DETACHED
        found = self._remove(partial(groups, escape_below))
        if found and len(self.rows) > THIN_TAIL * self._fitting.survey.count:
            self._spend(1)  # a tail this thin goes on shedding
        return found

    def remove_holders(self, holders: Holders, gaps: Array) -> bool:
        """Set aside the samples that hold half of a stray mode. Returns whether there were any."""
        order = np.lexsort((holders.rows, -np.abs(holders.shares)), axis=0)[: self.size]
        shares, rows, weights = (np.take_along_axis(field, order, axis=0) for field in holders)
        needed = (np.cumsum(np.abs(shares), axis=0) < 0.5).sum(axis=0) + 1
        # A mode within a small real cluster is narrow too, but it has both signs there.
        needed[np.minimum(shares.clip(min=0).sum(axis=0), -shares.clip(max=0).sum(axis=0)) > _MINORITY] = self.size
        # Any group that is left less often than the fastest mode decays would take a mode next. If every
        # mode is stray, the real ones lie well above.
        escape_below = gaps.max() * (10 if (needed < self.size).all() and gaps.max() < 0.01 else 1)

        def chosen(size: int) -> tuple[Array, Array]:
            mask = (np.arange(len(shares))[:, None] < needed) & (needed < size) & (needed <= len(shares))
            return rows[mask], weights[mask]

        if found := self._remove(chosen):
            self._spend(1)
            # Peeling a long tail a few samples at a time would take a solve for every few.
            self._escape_below = min(escape_below * 2 ** max(self._solves - 3, 0), 0.5)
        return found

    def _spend(self, solves: int) -> None:
        self._solves += solves
        if self._solves > self._fitting.spare_solves:
            raise Unaffordable("thin tails would take too many solves with one width")

    def _weight_with(self, rows: Array, weights: Array) -> float:
        """The strays' share of the weight as given, if these were added with their current weights."""
        rows, first = np.unique(rows, return_index=True)
        fresh = ~np.isin(rows, self.rows)
        if self._fitting.untargeted:
            # A target gives a lone sample the weight of all the space around it, so count samples instead.
            return (len(self.rows) + int(fresh.sum())) / self._fitting.survey.weighted_count
        return self.weight + float(weights[first][fresh].sum()) * (1 - self.weight)

    def attributes(self) -> dict[str, int]:
        return {"min_cluster_size": int(self.size), "isolated_count": len(self.rows)}

    def report(self) -> None:
        if len(self.rows):
            log.info("strays: set aside %d samples with %.3g%% of the weight", len(self.rows), 100 * self.weight)

    def _remove(self, chosen: Callable[[int], tuple[Array, Array]]) -> bool:
        """``chosen`` gives the rows and their current weights for a cluster size."""
        while True:
            rows, weights = chosen(self.size)
            if (weight := self._weight_with(rows, weights)) <= self._most_weight:
                before, self.rows, self.weight = len(self.rows), np.union1d(self.rows, rows), weight
                return len(self.rows) > before
            if self.size <= 2 or self._fitting.settings.min_cluster_size:
                evidence = (
                    f"stray samples would take the leading modes, and they hold over {self._most_weight:.0%} of "
                    "the weight (min_cluster_size=1 keeps them)"
                )
                if self.epsilon is None:
                    raise InputError(f"The graph falls apart: {evidence}.")
                raise self._fitting.too_narrow(self.epsilon, evidence)
            # Groups this common are the data's structure.
            self.size = max(self.size // 2, 2)

    def _groups(self, links: Links, suspects: Suspects) -> Callable[[float, int], tuple[Array, Array]]:
        """From a chance of escape and a cluster size to the rows and weights of the groups below both."""
        suspects, matrix = suspects.take(suspects.staying >= self.least_staying).most_suspect(self.most_suspects), None
        while len(suspects.rows) and (matrix := links(suspects.points)) is None:
            suspects = suspects.most_suspect(len(suspects.rows) // 2)
        groupings = []
        if matrix is not None:
            mass = suspects.weights * suspects.u / suspects.v
            steps = (diags_array(suspects.v) @ matrix @ diags_array(suspects.weights * suspects.u)).tocoo()
            for strength in _LINK_STRENGTHS:
                labels = connected_components(steps > strength, directed=False)[1]
                inside = labels[steps.row] == labels[steps.col]
                staying = np.bincount(labels[steps.row], inside * mass[steps.row] * steps.data, labels.max() + 1)
                groupings.append(((1 - staying / np.bincount(labels, mass))[labels], np.bincount(labels)[labels]))

        def chosen(escape_below: float, size: int) -> tuple[Array, Array]:
            mask = np.zeros(len(suspects.rows), bool)
            for escapes, sizes in groupings:
                mask |= (escapes < escape_below) & (sizes <= 2 * size - 2)
            return suspects.rows[mask], suspects.weights[mask]

        return chosen
