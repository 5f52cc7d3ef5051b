"""Fit by the blocks method: exact products on samples sorted into tiles."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.choice.costs import Cost
from dmapdist.fit.fitting import Fit, Fitting
from dmapdist.fit.methods.columns import make_columns
from dmapdist.fit.methods.rounds import Rounds
from dmapdist.fit.methods.sampled import solve_modes, solve_scaling, sort_input
from dmapdist.fit.strays import Links, Strays, Suspects, gaussian_links
from dmapdist.native.tiles.exact_rows import merge_scaled_rows, scaled_rows
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.tiling import Tiles
from dmapdist.operators.blocks import Blocks, build_blocks
from dmapdist.operators.coarse import Pilot, solve_pilot
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout
from dmapdist.solvers.accuracy import allowed_errors, float32_suffices
from dmapdist.solvers.graph_modes import SMALL_GAP
from dmapdist.solvers.lanczos import Modes
from dmapdist.solvers.markov import Markov

_FAR_BATCH = 2**16
_FEW_SAMPLES = 3500


@dataclass
class GaussianRounds(Rounds):
    """For samples in tiles."""

    has_error_bars = True
    epsilon: float
    pilot: Pilot | None = field(default=None, kw_only=True)

    @property
    def kernel(self) -> Gaussian:
        return Gaussian(self.epsilon, self.fitting.period)

    def solve_pilot(self, weights: Parts) -> Pilot | None:
        fitting, layout, settings = self.fitting, self.layout, self.fitting.settings
        if (
            fitting.survey.count <= max(_FEW_SAMPLES, 2 * fitting.points.features)
            and fitting.profile.last_gap(self.epsilon, settings.n_modes) > 2 * SMALL_GAP
        ):
            return None  # it would cost more than the products that it saves
        with stage("pilot"):
            pilot = solve_pilot(
                layout.space, layout.tiles, weights, self.kernel, settings.alpha, settings.n_modes, fitting.survey.count
            )
        if pilot and pilot.gaps.min() > 0.999:  # an absurdly large ε is refused before the long work
            fitting.check_eigenvalues(self.epsilon, pilot.gaps)
        return pilot

    def suspects(self, markov: Markov) -> tuple[Links, Suspects]:
        layout, scaling = self.layout, markov.scaling
        parts = layout.space.collect(
            _suspects, layout.tiles, layout.rows, markov.weights, scaling.u, scaling.v,
            self.strays.least_staying, self.strays.most_suspects,
        )  # fmt: skip
        return gaussian_links(self.kernel), Suspects.join(parts)


@dataclass
class BlockRounds(GaussianRounds):
    operator: Blocks | None = None

    def fit(self) -> Fit:
        fitting, space = self.fitting, self.layout.space
        markov, modes = self.solve()
        fitting.check_eigenvalues(self.epsilon, modes.gaps)
        assert self.operator
        total_mass = sum(
            part[1] for part in space.collect(_scaling_extremes, markov.weights, markov.scaling.u, markov.scaling.v)
        )
        least = 100 * self.operator.kernel.floor * total_mass / fitting.settings.tol
        columns = make_columns(fitting, self.layout, markov, modes, partial(far_sums, self.layout, self.kernel, least))
        attributes = {"method": "blocks", "bytes_per_product": self.operator.bytes_moved(1)}
        return self.finish(markov, modes, columns, attributes)

    def normalise(self, weights: Parts) -> Markov:
        pilot = self.pilot = self.solve_pilot(weights)
        if self.operator is None:
            # Gaps near zero at this point are more often strays than real, so they wait their turn.
            amplification = 10 * pilot.amplification if pilot else self.fitting.survey.effective_count
            self._require(np.maximum(self._expected_gaps(), 1e-3), amplification)
        return self._normalise(weights, self.u or (pilot.u if pilot else None))

    def diagonalise(self, markov: Markov) -> tuple[Markov, Modes]:
        """Solve for the modes, again with a more exact kernel if the gaps found call for one."""
        gaps, start, modes = self._expected_gaps(), self.vectors, None
        while True:
            if self._require(gaps, _amplification(markov), modes is None or modes.settled):
                markov = self.noted(self._normalise(markov.weights, markov.scaling.u))
            elif modes:
                return markov, modes
            assert self.operator
            dtype, precondition = self.operator.kernel.dtype, None
            if self.pilot:
                coarse = self.pilot.coarse
                start = start or coarse.start(markov.stationary, dtype)
                precondition = coarse.correction(markov.stationary, dtype) if gaps.max() < SMALL_GAP else None
            modes = solve_modes(self.fitting, self.cost, markov.eigenproblem(dtype, precondition), dtype, start)
            self.lanczos_residuals += modes.history
            gaps, start = modes.gaps, modes.vectors

    def _expected_gaps(self) -> Array:
        return np.minimum(self.pilot.gaps, 0.99) if self.pilot else np.array([0.01])

    def _normalise(self, weights: Parts, start: Parts | None) -> Markov:
        assert self.operator
        return solve_scaling(self.fitting, self.layout.space, self.operator, weights, start)

    def _require(self, gaps: Array, amplification: float, may_be_single: bool = True) -> bool:
        """Rebuild the operator unless it is exact enough for these gaps. Returns whether it did.

        Dropped entries take at most floor × amplification from a row of P, which moves an eigenvalue by
        at most twice that.
        """
        tol = self.fitting.settings.tol
        floor = max(min(allowed_errors(gaps, tol).min(), tol / 10) / (8 * amplification), 1e-280)
        single = may_be_single and float32_suffices(gaps, tol, *self.fitting.survey.repetition())
        if self.operator:
            kernel = self.operator.kernel
            if kernel.floor <= floor and (single or kernel.dtype == np.float64):
                return False
        kernel = Gaussian(self.epsilon, self.fitting.period, floor / 4, tol / 10 if single else min(tol / 10, 1e-9))
        self.operator = None
        with stage("assemble") as progress:
            self.operator = build_blocks(
                self.layout.space, self.layout.tiles, kernel, self.cost.spare_memory(kernel.dtype)
            )
            progress.status = (
                f"{2 * self.operator.entries / self.fitting.survey.count:,.0f} {kernel.dtype.__name__} "
                f"entries per sample, {self.operator.kept_share:.0%} kept"
            )
        return True


def fit_blocks(fitting: Fitting, epsilon: float, cost: Cost) -> Fit:
    return BlockRounds(fitting, sort_input(fitting, cost), cost, Strays(fitting, epsilon), epsilon).fit()


def _amplification(markov: Markov) -> float:
    parts = np.array(markov.space.collect(_scaling_extremes, markov.weights, markov.scaling.u, markov.scaling.v))
    return float(parts[:, 0].max() * parts[:, 1].sum())


def far_sums(layout: Layout, kernel: Gaussian, least: float, mass: Parts, values: Parts, sums: Parts) -> Parts:
    """Redo exactly the sums of samples that have no weight and less Ku than ``least``."""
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


def _suspects(tiles: Tiles, *columns: Any) -> Suspects:
    suspects = Suspects.among(*columns)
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
