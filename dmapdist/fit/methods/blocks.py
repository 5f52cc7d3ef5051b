"""Fit by the blocks method: exact products on samples sorted into tiles."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.error_bars import ErrorBars
from dmapdist.fit.fitting import Fit
from dmapdist.fit.methods.columns import make_columns
from dmapdist.fit.methods.returning import error_terms
from dmapdist.fit.methods.sampled import SampleSolver
from dmapdist.fit.strays import Links, Suspects, gaussian_links
from dmapdist.native.tiles.exact_rows import merge_scaled_rows, scaled_rows
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.tiling import Tiles
from dmapdist.operators.blocks import Blocks, build_blocks
from dmapdist.operators.bypass import gaussian_border
from dmapdist.operators.coarse import Pilot, solve_pilot
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.runner import Handle
from dmapdist.runtime.shuffle import Layout
from dmapdist.solvers.accuracy import allowed_errors, float32_suffices
from dmapdist.solvers.graph_modes import SMALL_GAP
from dmapdist.solvers.lanczos import Modes

_FAR_BATCH = 2**16
_FEW_SAMPLES = 3500
_GAPS_WITHOUT_PILOT = np.array([0.01])


@dataclass
class TileSolver(SampleSolver):
    """For the Gaussian on samples in tiles."""

    sorted: Layout | None = field(default=None, kw_only=True)
    pilot: Pilot | None = field(default=None, init=False)
    _piloted: int = field(default=-1, init=False)
    """How many strays the pilot left out."""

    @property
    def kernel(self) -> Gaussian:
        return Gaussian(self.epsilon, self.fitting.period)

    def sort(self) -> Parts:
        """Returns the weights. The samples are sorted once, whichever solvers follow."""
        self.sorted = self.sorted or self.fitting.samples(self.plan.chosen.partitions).sort()
        weights = self.begin(self.sorted)
        if self.u is None:
            self.solve_pilot(weights)
            self.u, self._piloted = self.pilot.u if self.pilot else None, 0
        return weights

    def solve_pilot(self, weights: Parts) -> None:
        fitting, layout, settings = self.fitting, self.layout, self.fitting.settings
        count = fitting.survey.count
        few = count <= max(_FEW_SAMPLES, 2 * fitting.points.features)
        if few and fitting.profile.last_gap(self.epsilon, settings.n_modes) > 2 * SMALL_GAP:
            return  # it would cost more than the products that it saves
        with stage("pilot"):
            shared = self.kernel, settings.alpha, settings.n_modes, count
            self.pilot = solve_pilot(layout.space, layout.tiles, weights, *shared)
        if self.pilot and self.pilot.gaps.min() > 0.999:  # an absurdly large ε is refused before the long work
            fitting.check_eigenvalues(self.epsilon, self.pilot.gaps)

    def suspects(self) -> tuple[Links, Suspects]:
        parts = self.layout.space.collect(_with_points, self.layout.tiles, self.find_suspects())
        return gaussian_links(self.kernel), Suspects.join(parts)

    def reduce(self) -> Array | None:
        self.bypass_strays()
        if self._piloted != len(self.strays.rows):
            self.solve_pilot(self.markov.weights)
            self._piloted = len(self.strays.rows)
        return np.minimum(self.pilot.gaps, 0.99) if self.pilot else None

    def border(self) -> tuple[Parts, Handle]:
        return gaussian_border(self.layout.space, self.layout.tiles, self.kernel, self.places)

    def diagonalise(self, dtype: type[np.floating]) -> Modes:
        markov, start, precondition = self.markov, self.vectors, None
        if self.pilot:
            start = start or self.pilot.coarse.start(markov.stationary, dtype)
            if self.pilot.gaps.max() < SMALL_GAP:
                precondition = self.pilot.coarse.correction(markov.stationary, dtype)
        return self.solve_modes(markov.eigenproblem(dtype, precondition), dtype, start)

    def columns(self, modes: Modes, least: float) -> Parts:
        """Where Ku is below ``least``, a sample without mass takes exact sums."""
        repair = partial(far_sums, self.layout, self.kernel, least)
        return make_columns(self.fitting, self.layout, self.literal, self.markov, modes, repair)

    def with_error_bars(self, modes: Modes, columns: Parts, **more: Any) -> Fit:
        fitting, layout, terms = self.fitting, self.layout, None
        if fitting.settings.alpha is None:
            terms = error_terms(fitting, layout, self.literal, layout.space.map(getattr, columns, "eigenvector"))
            more["error_bars"] = ErrorBars(
                fitting.labelled, self.epsilon, modes.gaps, modes.next_gap, bool(fitting.target)
            )
        return self.posted(modes, columns, terms, **more)


@dataclass
class BlockSolver(TileSolver):
    operator: Blocks | None = field(default=None, init=False)

    def normalise(self) -> None:
        weights, pilot = self.sort(), self.pilot
        # Gaps near zero at this point are more often strays than real, so they wait their turn.
        gaps = np.clip(pilot.gaps, max(pilot.gaps.max() / 100, 1e-3), 0.99) if pilot else None
        amplification = 10 * pilot.amplification if pilot else self.fitting.survey.effective_count
        self._assemble(self._floor(gaps, amplification), self.float32_suffices(gaps), weights)

    def float32_suffices(self, gaps: Array | None) -> bool:
        gaps = _GAPS_WITHOUT_PILOT if gaps is None else gaps
        return float32_suffices(gaps, self.fitting.settings.tol, *self.fitting.survey.repetition())

    def sharpen(self, gaps: Array | None, single: bool) -> bool:
        assert self.operator
        largest_v, total_mass = self._extremes()
        floor, kernel = self._floor(gaps, largest_v * total_mass), self.operator.kernel
        if kernel.floor <= floor and (single or kernel.dtype == np.float64):
            return False
        weights = self.literal.weights
        del self.literal, self.markov  # or two kernels would be in memory at once
        self._assemble(floor, single, weights)
        return True

    def border(self) -> tuple[Parts, Handle]:
        assert self.operator
        return gaussian_border(self.layout.space, self.layout.tiles, self.operator.kernel, self.places)

    def finish(self, modes: Modes) -> Fit:
        assert self.operator
        least = 100 * self.operator.kernel.floor * self._extremes()[1] / self.fitting.settings.tol
        attributes = {"method": "blocks", "bytes_per_product": self.operator.bytes_moved(1)}
        return self.with_error_bars(modes, self.columns(modes, least), attributes=attributes)

    def _extremes(self) -> tuple[float, float]:
        """max v and Σ w u."""
        scaling = self.literal.scaling
        parts = np.array(self.layout.space.collect(_scaling_extremes, self.literal.weights, scaling.u, scaling.v))
        return float(parts[:, 0].max()), float(parts[:, 1].sum())

    def _floor(self, gaps: Array | None, amplification: float) -> float:
        """Dropped entries take at most floor × amplification from a row of P, and move a gap by at most twice that."""
        tol = self.fitting.settings.tol
        allowed = allowed_errors(_GAPS_WITHOUT_PILOT if gaps is None else gaps, tol).min()
        return max(min(allowed, tol / 10) / (8 * amplification), 1e-280)

    def _assemble(self, floor: float, single: bool, weights: Parts) -> None:
        tol, layout, self.operator = self.fitting.settings.tol, self.layout, None
        kernel = Gaussian(self.epsilon, self.fitting.period, floor / 4, tol / 10 if single else min(tol / 10, 1e-9))
        with stage("assemble") as progress:
            self.operator = build_blocks(
                layout.space, layout.tiles, kernel, self.plan.chosen.spare_memory(kernel.dtype)
            )
            progress.status = (
                f"{2 * self.operator.entries / self.fitting.survey.count:,.0f} {kernel.dtype.__name__} "
                f"entries per sample, {self.operator.kept_share:.0%} kept"
            )
        self.solve_scaling(self.operator, weights)


def far_sums(layout: Layout, kernel: Gaussian, least: float, mass: Parts, values: Parts, sums: Parts) -> Parts:
    """Redo exactly the sums of samples that have no mass and less Ku than ``least``."""
    space = layout.space
    far = space.map(_far_rows, sums, mass, least)
    repairs: list[list[object]] = [[] for _ in range(space.count)]
    for home, count in enumerate(space.collect(len, far)):
        for start in range(0, count, _FAR_BATCH):
            (queries,) = space.runner.map(_far_points, [(layout.tiles.handles[home], far.handles[home], start)], [home])
            parts = space.map(_exact_sums, kernel, queries, layout.tiles, mass, values)
            repairs[home] += space.runner.map(merge_scaled_rows, [(parts.handles,)], [home])
    return space.map(_repaired, sums, far, Parts(repairs))


def _scaling_extremes(weights: Array, u: Array, v: Array) -> Array:
    return np.array([np.max(v, where=weights > 0, initial=0), (weights * u).sum()])


def _with_points(tiles: Tiles, suspects: Suspects) -> Suspects:
    return suspects._replace(points=tiles.points[suspects.points])


def _far_rows(sums: Array, mass: Array, least: float) -> Array:
    return np.flatnonzero((sums[:, 0] < least) & (mass[:, 0] == 0))


def _far_points(tiles: Tiles, far: Array, start: int) -> Array:
    return tiles.points[far[start : start + _FAR_BATCH]]


def _exact_sums(kernel: Gaussian, queries: Array, tiles: Tiles, mass: Array, values: Array) -> tuple[Array, Array]:
    return scaled_rows(kernel, queries, tiles, mass[:, 0], values)


def _repaired(sums: Array, far: Array, repairs: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    shift, sums = np.zeros(len(sums)), sums.copy()
    if repairs:
        shift[far], sums[far] = map(np.concatenate, zip(*repairs, strict=True))
    return shift, sums
