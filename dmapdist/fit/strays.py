"""Decide which samples to set aside, so that they do not take the leading modes.

A mode is *stray* if fewer than ``size`` samples hold half of Σ π φ². Those samples lose their mass, and keep their
conductance (``solvers/kron.py``). Small groups that the chain is slow to leave go all at once, without a solve each.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.sparse.csgraph import connected_components

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.fit.fitting import Fitting
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.products import sparse_matrix

# Chances that the chain leaves a group in one step. Below the first it is plainly detached; below the
# second, separate.
_PLAINLY_DETACHED, _SEPARATE = 1e-4, 0.05
# A group's own mode has about its chance of escape as its gap, and at most this many times that.
_OWN_MODE = 3.0
# Strays raise a rate by their share of its mode, so their weight is limited: in all, and for each forecast.
_MOST_WEIGHT, _MOST_FORECAST_WEIGHT = 0.04, 0.01
# Among few samples, so many may go as long as they hold no more than this.
_FEW, _MOST_WEIGHT_OF_FEW = 5, 0.1
_SAMPLES_PER_SIZE, _LARGEST_SIZE = 200, 20
# A mode with this much of its norm on each sign lies within a small real cluster.
_MINORITY = 0.15
_LINK_STRENGTHS = (1e-1, 1e-2, 1e-3, 1e-5)
_LINK_FLOOR, _LINK_BYTES = 1e-7, 3e8
# Where every mode is stray and slower than this, the real ones lie this many times higher.
_ALL_SLOW, _REAL_ABOVE = 0.01, 10
_MOST_ESCAPE = 0.5

Links = Callable[[Array], csr_array | None]
"""From suspects' ``points`` to the kernel among them, or None if that is too large."""


class Suspects(NamedTuple):
    """Samples around which there is so little weight that a heavy one would often stay put."""

    rows: Array
    points: Array
    weights: Array
    u: Array
    v: Array

    @property
    def staying(self) -> Array:
        return self.weights * self.u * self.v

    @classmethod
    def among(cls, rows: Array, weights: Array, u: Array, v: Array, thinness: float, most: int) -> "Suspects":
        """From a partition's columns. Their ``points`` are their places in it."""
        index = np.flatnonzero((u * v >= thinness) & (weights > 0))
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


class _Grouping(NamedTuple):
    """For each suspect, of the group that links of some strength put it in."""

    sizes: Array
    escapes: Array
    """The chance of leaving it in one step."""
    separate: Array
    """That chance is small for its typical member, however light."""


def gaussian_links(kernel: Gaussian) -> Links:
    return lambda points: sparse_matrix(kernel._replace(floor=_LINK_FLOOR, precision=1e-6), points, _LINK_BYTES)


class Strays:
    """The samples set aside so far, and the rules for adding to them."""

    def __init__(self, fitting: Fitting, epsilon: float | None) -> None:
        self._fitting, self.epsilon = fitting, epsilon
        settings, survey = fitting.settings, fitting.survey
        effective_count = (fitting.untargeted or fitting).survey.effective_count
        automatic = int(np.clip(effective_count // _SAMPLES_PER_SIZE, 2, _LARGEST_SIZE))
        # With few samples per mode, honest modes are narrow too.
        self.size = settings.min_cluster_size or (automatic if survey.weighted_count >= 4 * settings.n_modes else 1)
        self.rows = np.zeros(0, np.int64)
        self.weight = 0.0
        """Their share of all."""
        self._most_weight = max(_MOST_WEIGHT, min(_FEW / survey.effective_count, _MOST_WEIGHT_OF_FEW))
        self.most_suspects = int(np.clip(survey.weighted_count // 50, 20_000, 200_000))
        self._solves = 0

    @property
    def least_staying(self) -> float:
        """A member of a stray group stays put at least this often."""
        return 0.4 / self.size

    @property
    def thinness(self) -> float:
        """The least u v of a suspect. A group's light members are suspects too, so that its true size shows."""
        return self.least_staying / self._fitting.survey.heaviest_share

    def add_detached(self, links: Links, suspects: Suspects) -> None:
        """Before any solve: set aside the small groups that would surely take a mode."""
        self._suspects, self._groupings = _group(links, suspects.most_suspect(self.most_suspects))
        escape = _PLAINLY_DETACHED
        if self.epsilon:
            gap = self._fitting.profile.last_gap(self.epsilon, self._fitting.settings.n_modes)
            escape = float(np.clip(gap / 10, escape, 0.02))
        self._add_groups(escape)

    def add_holders(self, holders: Holders, gaps: Array) -> bool:
        """Set aside the samples that hold half of a stray mode. Returns whether there were any."""
        order = np.lexsort((holders.rows, -np.abs(holders.shares)), axis=0)[: self.size]
        shares, rows, weights = (np.take_along_axis(field, order, axis=0) for field in holders)
        needed = (np.cumsum(np.abs(shares), axis=0) < 0.5).sum(axis=0) + 1
        needed[np.minimum(shares.clip(min=0).sum(axis=0), -shares.clip(max=0).sum(axis=0)) > _MINORITY] = self.size
        own_sizes, own_escapes = self._own_groups(rows)
        is_own_mode = gaps <= _OWN_MODE * own_escapes + _PLAINLY_DETACHED

        def chosen(size: int) -> tuple[Array, Array]:
            mask = (np.arange(len(shares))[:, None] < needed) & (needed < size) & (needed <= len(shares))
            mask &= ~(is_own_mode & (own_sizes >= size))
            return rows[mask], weights[mask]

        if not self._add(chosen):
            return False
        # Any group that is left less often than the last mode decays would take a mode next. Each further solve
        # raises the bar, or a long tail would take one for every few samples.
        escape = gaps.max() * (_REAL_ABOVE if (needed < self.size).all() and gaps.max() < _ALL_SLOW else 1)
        self._solves += 1
        self._add_groups(min(escape * 2 ** (self._solves - 1), _MOST_ESCAPE))
        return True

    def _own_groups(self, rows: Array) -> tuple[Array, Array]:
        """The size and the chance of escape of the smallest separate group that holds each row; 0 if none does."""
        sizes, escapes = np.zeros((2, len(self._suspects.rows) + 1))
        for grouping in reversed(self._groupings):
            np.copyto(sizes[:-1], grouping.sizes, where=grouping.separate)
            np.copyto(escapes[:-1], grouping.escapes, where=grouping.separate)
        known = np.append(self._suspects.rows, np.iinfo(np.int64).max)
        order = np.argsort(known)
        places = order[np.searchsorted(known, rows, sorter=order)]
        places[known[places] != rows] = -1
        return sizes[places], escapes[places]

    def _add_groups(self, escape: float) -> None:
        most = min(self.weight + _MOST_FORECAST_WEIGHT, self._most_weight)
        # Where they are too many to take on a forecast, all but the plainer cases are left to the modes.
        while escape > _PLAINLY_DETACHED and self._weight_with(*self._groups(escape, self.size)) > most:
            escape = max(escape / 2, _PLAINLY_DETACHED)
        self._add(partial(self._groups, escape))

    def _groups(self, escape: float, size: int) -> tuple[Array, Array]:
        """The rows and weights of the groups below this chance of escape and this size."""
        mask = np.zeros(len(self._suspects.rows), bool)
        for grouping in self._groupings:
            mask |= (grouping.escapes < escape) & (grouping.sizes < size)
        return self._suspects.rows[mask], self._suspects.weights[mask]

    def _weight_with(self, rows: Array, weights: Array) -> float:
        """The strays' share of the weight, if these were added."""
        rows, first = np.unique(rows, return_index=True)
        fresh = ~np.isin(rows, self.rows)
        if self._fitting.untargeted:
            # A target gives a lone sample the weight of all the space around it, so count samples instead.
            return (len(self.rows) + int(fresh.sum())) / self._fitting.survey.weighted_count
        return self.weight + float(weights[first][fresh].sum())

    def _add(self, chosen: Callable[[int], tuple[Array, Array]]) -> bool:
        """``chosen`` gives the rows and their weights for a cluster size."""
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


def _group(links: Links, suspects: Suspects) -> tuple[Suspects, list[_Grouping]]:
    """As many of the suspects as can be linked, and their groups from the strongest links to the weakest."""
    matrix = None
    while len(suspects.rows) and (matrix := links(suspects.points)) is None:
        suspects = suspects.most_suspect(len(suspects.rows) // 2)
    if matrix is None:
        return suspects, []
    stationary, groupings = suspects.weights * suspects.u / suspects.v, []
    steps = (diags_array(suspects.v) @ matrix @ diags_array(suspects.weights * suspects.u)).tocoo()
    for strength in _LINK_STRENGTHS:
        labels = connected_components(steps > strength, directed=False)[1]
        leaving = 1 - np.bincount(steps.row, (labels[steps.row] == labels[steps.col]) * steps.data, len(labels))
        sizes = np.bincount(labels)
        escapes = np.bincount(labels, stationary * leaving) / np.bincount(labels, stationary)
        separate = np.bincount(labels, leaving) < _SEPARATE * sizes
        groupings.append(_Grouping(sizes[labels], escapes[labels], separate[labels]))
    return suspects, groupings
