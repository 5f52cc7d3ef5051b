"""Fit by the blocks method: exact products on samples sorted into tiles."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from dmapdist.arrays import Array
from dmapdist.kernels.gaussian import Gaussian, merge_scaled_rows, scaled_rows
from dmapdist.kernels.tiling import Tiles
from dmapdist.operators.blocks import Blocks, build_blocks
from dmapdist.operators.coarse import Pilot, solve_pilot
from dmapdist.operators.partitioned import Parts
from dmapdist.operators.shuffle import Layout
from dmapdist.pipeline.costs import Cost
from dmapdist.pipeline.job import Fit, Job
from dmapdist.pipeline.sampled import (
    find_holders,
    finish_fit,
    make_columns,
    operator_weights,
    solve_modes,
    solve_scaling,
    sort_job,
)
from dmapdist.pipeline.strays import Strays, Suspects, gaussian_links
from dmapdist.progress import stage
from dmapdist.solvers.accuracy import allowed_errors, float32_suffices
from dmapdist.solvers.graph_modes import SMALL_GAP
from dmapdist.solvers.lanczos import Modes
from dmapdist.solvers.markov import Markov

_FAR_BATCH = 2**16


@dataclass
class _Solver:
    """The state that survives a restart: after strays are set aside, or the kernel is made more exact."""

    job: Job
    epsilon: float
    cost: Cost
    layout: Layout
    operator: Blocks | None = None
    sinkhorn_residuals: list[float] = field(default_factory=list)
    lanczos_residuals: list[float] = field(default_factory=list)

    def solve(self, strays: Strays) -> tuple[Markov, Modes]:
        job, settings, layout, epsilon = self.job, self.job.settings, self.layout, self.epsilon
        kernel = Gaussian(epsilon, job.period)
        u: Parts | None = None
        vectors = None
        while True:
            weights = operator_weights(job, layout, strays)
            with stage("pilot"):
                pilot = solve_pilot(
                    layout.space, layout.tiles, weights, kernel, settings.alpha, settings.n_modes, job.survey.count
                )
            gaps = pilot.gaps if pilot else np.array([0.01])
            if pilot:
                job.check_eigenvalues(epsilon, gaps, smallest=1e-300 if gaps.min() < 0.999 else 1e-10)
            if self.operator is None:
                # Gaps near zero at this point are more often strays than real, so they wait their turn.
                first_gaps = np.clip(gaps, 1e-3, 0.99)
                self._require(first_gaps, 10 * pilot.amplification if pilot else job.survey.effective_count)
            markov = self._normalise(weights, u or (pilot.u if pilot else None))
            u = markov.scaling.u
            if strays.size > 1 and strays.remove_detached(gaussian_links(kernel), self._suspects(markov, strays)):
                continue
            markov, modes = self._diagonalise(markov, pilot, np.minimum(gaps, 0.99), vectors)
            u, vectors = markov.scaling.u, modes.vectors
            if strays.size == 1 or not strays.remove_holders(
                find_holders(layout, markov, modes, strays.size), modes.gaps
            ):
                return markov, modes
            strays.remove_detached(gaussian_links(kernel), self._suspects(markov, strays))

    def _diagonalise(
        self, markov: Markov, pilot: Pilot | None, gaps: Array, start: Parts | None
    ) -> tuple[Markov, Modes]:
        """Solve for the modes, again with a more exact kernel if the gaps found call for one."""
        modes = None
        while True:
            if self._require(gaps, _amplification(markov)):
                markov = self._normalise(markov.weights, markov.scaling.u)
            elif modes:
                return markov, modes
            assert self.operator
            dtype = self.operator.kernel.dtype
            precondition = None
            if pilot:
                start = start or pilot.coarse.start(markov.stationary, dtype)
                precondition = pilot.coarse.correction(markov.stationary, dtype) if gaps.max() < SMALL_GAP else None
            modes = solve_modes(
                self.job, markov.eigenproblem(dtype, precondition), dtype, start, self.cost.basis_blocks
            )
            self.lanczos_residuals += modes.history
            gaps, start = modes.gaps, modes.vectors

    def _normalise(self, weights: Parts, start: Parts | None) -> Markov:
        assert self.operator
        markov = solve_scaling(self.job, self.layout.space, self.operator, weights, start)
        self.sinkhorn_residuals += markov.scaling.residuals
        return markov

    def _require(self, gaps: Array, amplification: float) -> bool:
        """Rebuild the operator unless it is exact enough for these gaps. Returns whether it did.

        Dropped entries take at most floor × amplification from a row of P, which moves an eigenvalue by
        at most twice that.
        """
        tol = self.job.settings.tol
        floor = max(min(allowed_errors(gaps, tol).min(), tol / 10) / (8 * amplification), 1e-280)
        single = float32_suffices(gaps, tol, *self.job.survey.repetition())
        if self.operator:
            kernel = self.operator.kernel
            if kernel.floor <= floor and (single or kernel.dtype == np.float64):
                return False
        kernel = Gaussian(self.epsilon, self.job.period, floor / 4, tol / 10 if single else min(tol / 10, 1e-9))
        self.operator = None
        with stage("assemble") as progress:
            self.operator = build_blocks(
                self.layout.space, self.layout.tiles, kernel, self.cost.spare_memory(kernel.dtype)
            )
            progress.status = (
                f"{2 * self.operator.entries / self.job.survey.count:,.0f} {kernel.dtype.__name__} entries per sample, "
                f"{self.operator.kept_share:.0%} kept"
            )
        return True

    def _suspects(self, markov: Markov, strays: Strays) -> Suspects:
        layout, scaling = self.layout, markov.scaling
        parts = layout.space.collect(
            _suspects, layout.rows, layout.tiles, markov.weights, scaling.u, scaling.v,
            strays.least_staying, strays.most_suspects,
        )  # fmt: skip
        return Suspects.join(parts)


def fit_blocks(job: Job, epsilon: float, cost: Cost) -> Fit:
    solver = _Solver(job, epsilon, cost, sort_job(job, cost))
    strays = Strays(job, epsilon)
    markov, modes = solver.solve(strays)
    job.check_eigenvalues(epsilon, modes.gaps)
    assert solver.operator
    columns = make_columns(
        job, solver.layout, markov, modes, partial(_far_sums, job, solver.layout, solver.operator.kernel)
    )
    attributes = {"method": "blocks", "bytes_per_product": solver.operator.bytes_moved(1)}
    histories = solver.sinkhorn_residuals, solver.lanczos_residuals
    return finish_fit(
        job,
        epsilon,
        solver.layout,
        markov,
        modes,
        columns,
        strays,
        histories,
        attributes,
        with_error_bars=job.settings.alpha is None,
    )


def _amplification(markov: Markov) -> float:
    parts = np.array(markov.space.collect(_scaling_extremes, markov.weights, markov.scaling.u, markov.scaling.v))
    return float(parts[:, 0].max() * parts[:, 1].sum())


def _far_sums(job: Job, layout: Layout, kernel: Gaussian, mass: Parts, values: Parts, sums: Parts) -> Parts:
    """Redo the sums of samples without weight that the operator's floor has cut off."""
    space, exact = layout.space, kernel._replace(floor=1e-18)
    far = space.map(_far_rows, sums, mass, 100 * kernel.floor * sum(space.collect(np.sum, mass)) / job.settings.tol)
    repairs: list[list[object]] = [[] for _ in range(space.count)]
    for home, count in enumerate(space.collect(len, far)):
        for start in range(0, count, _FAR_BATCH):
            (queries,) = space.runner.map(_far_points, [(layout.tiles.handles[home], far.handles[home], start)], [home])
            parts = space.map(_exact_sums, exact, queries, layout.tiles, mass, values)
            repairs[home] += space.runner.map(merge_scaled_rows, [(parts.handles,)], [home])
    return space.map(_repaired, sums, far, Parts(repairs))


def _scaling_extremes(weights: Array, u: Array, v: Array) -> tuple[float, float]:
    return float(np.max(v, where=weights > 0, initial=0)), float((weights * u).sum())


def _suspects(rows: Array, tiles: Tiles, weights: Array, u: Array, v: Array, least: float, most: int) -> Suspects:
    index = np.flatnonzero(weights * u * v >= least)
    return Suspects(rows[index], tiles.points[index], weights[index, 0], u[index, 0], v[index, 0]).most_suspect(most)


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
