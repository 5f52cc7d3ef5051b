"""Fit by the grid method: one pass to spread the samples, small solves, and one pass to interpolate."""

from dataclasses import dataclass, field, replace

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import ConvergenceError, DmapError, ResourceError
from dmapdist.fit.choice.costs import grid_memory
from dmapdist.fit.choice.plan import Plan, make_plan
from dmapdist.fit.error_bars import ErrorBars, block_starts
from dmapdist.fit.fitting import Fit, signs_from_probes
from dmapdist.fit.methods import grid_passes as passes
from dmapdist.fit.methods import grid_solve as solves
from dmapdist.fit.methods.audit import Audit, AuditMiss, check_agreement, choose_rows
from dmapdist.fit.methods.grid_passes import Exceptions, Reading, Sampling, spread_input
from dmapdist.fit.methods.grid_solve import K1, KU, Normalised
from dmapdist.fit.methods.solver import Solver
from dmapdist.fit.strays import Holders, Links, Suspects, gaussian_links
from dmapdist.fit.survey import normalised
from dmapdist.native.lattice.bricks import Bricks, Field, touched_nodes
from dmapdist.native.tiles.exact_rows import merge_scaled_rows
from dmapdist.operators.coarse import Pilot
from dmapdist.operators.grid import FAINT_GAP, Grid, Resolution, build_grid
from dmapdist.progress import stage
from dmapdist.runtime.runner import Handle
from dmapdist.solvers.accuracy import float32_suffices
from dmapdist.solvers.lanczos import Modes
from dmapdist.solvers.markov import interpolate
from dmapdist.solvers.sinkhorn import NotPositiveError

# No sample's share of a mode exceeds P_ii / μ, so suspects are collected for modes down to this μ.
_LEAST_STRAY_EIGENVALUE = 0.25
_FINEST_ACCURACY, _FINEST_SHARE_OF_TOL = 1e-17, 1e-7
_AUDIT_CANDIDATES = 4096
# The groups of sites are stiffer than the sites, and their gaps too large by up to this factor.
_GROUP_STIFFNESS = 2
# Nodes share their rounded taps, so only about this many of their errors are independent.
_INDEPENDENT_ERRORS = 10


@dataclass
class GridSolver(Solver):
    """Drives the tasks. The grid and everything on it stay on one worker."""

    resolution: Resolution = field(init=False)
    found: Suspects = field(init=False)
    """The strays are among them."""
    reading: Reading = field(init=False)
    degrees: Handle = field(init=False)
    modes: Handle = field(init=False)

    def normalise(self) -> None:
        assert self.plan.resolution
        self.resolution, self.runner, nothing = self.plan.resolution, self.fitting.runner, np.zeros(0)
        self.found = Suspects(np.zeros(0, np.int64), np.zeros((0, self.fitting.points.features)), *[nothing] * 3)
        self.bricks = spread_input(self.fitting, self.resolution)
        self._assemble()

    def suspects(self) -> tuple[Links, Suspects]:
        """They take a pass, unless no brick can hold one that matters."""
        fitting, strays = self.fitting, self.strays
        thinness = _LEAST_STRAY_EIGENVALUE * strays.thinness
        last_gap = 2 * fitting.profile.last_gap(self.epsilon, fitting.settings.n_modes)
        least = max(1 - last_gap, _LEAST_STRAY_EIGENVALUE) * strays.least_staying
        bricks = self.runner.fetch(_thin_bricks, self.grid, self.normalised, thinness, least)
        if bricks.any():
            with stage("strays") as progress:
                shared = self.degrees, bricks, self.reading, thinness, strays.most_suspects
                calls = [(fitting.points, piece, *shared) for piece in fitting.pieces]
                self.found = Suspects.join(self.runner.run(passes.find_suspects, calls, progress))
            self.found = self.found.most_suspect(strays.most_suspects)
        return gaussian_links(self.resolution.kernel), self.found.take(self.found.u * self.found.v >= strays.thinness)

    def reduce(self) -> Array | None:
        self.reduced = self.runner.task(solves.reduce_grid, self.grid, self.normalised, self._set_aside())
        shared = self.fitting.settings.n_modes, self.runner.memory
        self.pilot = self.runner.task(solves.grid_pilot, self.grid, self.reduced, *shared)
        return self.runner.fetch(_expected_gaps, self.pilot)

    def float32_suffices(self, gaps: Array | None) -> bool:
        return gaps is not None and float32_suffices(gaps, self.fitting.settings.tol, _INDEPENDENT_ERRORS, copies=1)

    def sharpen(self, gaps: Array | None, single: bool) -> bool:
        if gaps is None or gaps.min() >= FAINT_GAP or self.resolution.keeps_faint:
            return False
        self.resolution = replace(self.resolution, keeps_faint=True)
        self._assemble()
        return True

    def diagonalise(self, dtype: type[np.floating]) -> Modes:
        with stage("lanczos") as progress:
            shared = self.grid, self.reduced, self.pilot, self.fitting.settings, dtype
            self.modes = self.runner.task(solves.diagonalise_grid, *shared, self.modes)
            modes = self.runner.fetch(_without_vectors, self.modes)
            progress.status = f"product {len(modes.history)}, residual {modes.history[-1]:.1e}"
        self.fitting.check_eigenvalues(self.epsilon, modes.gaps)
        self.field = self.runner.task(
            solves.mode_field, self.grid, self.normalised, self.degrees, self.reduced, self.modes
        )
        self.reading = self.reading._replace(factors=np.ones(len(modes.gaps)))
        return modes

    def holders(self, modes: Modes) -> Holders:
        suspects = self.found.take(~np.isin(self.found.rows, self.strays.rows))
        vectors = self._values(suspects.points)[2]
        shares = self._stationary(suspects)[:, None] * vectors * np.abs(vectors)
        return Holders(
            shares, *(np.broadcast_to(of[:, None], shares.shape) for of in (suspects.rows, suspects.weights))
        )

    def finish(self, modes: Modes) -> Fit:
        fitting, survey, settings, runner = self.fitting, self.fitting.survey, self.fitting.settings, self.runner
        kernel, strays, n_modes = self.resolution.kernel, self._set_aside(), len(modes.gaps)
        with stage("cross-check"):
            shared = self.grid, self.normalised, self.reduced, strays, self.modes
            disagreement = runner.fetch(solves.second_opinion, *shared, settings)
        check_agreement(disagreement, settings.tol)

        islands, probes = runner.fetch(getattr, self.reduced, "islands"), survey.probes()
        exceptions = self._exceptions(strays, islands, 1 - modes.gaps)
        at_probes = self._values(probes.points)[2] * ~np.isin(probes.rows, strays.rows)[:, None]
        norms = np.sqrt(1 + self._stationary(strays) @ exceptions.eigenvector[: len(strays.rows)] ** 2)
        self.reading = self.reading._replace(factors=signs_from_probes(at_probes) / norms)
        exceptions = exceptions._replace(eigenvector=exceptions.eigenvector * self.reading.factors)

        sample = survey.sample.take(slice(_AUDIT_CANDIDATES))
        audited = sample.points[~np.isin(sample.rows, strays.rows) & (normalised(sample.weights, 1) > 0)]
        _, v, vectors = self._values(audited)
        chosen = choose_rows(1 / v, survey.count)
        audit = Audit(1 / v[chosen], vectors[chosen], modes.gaps, settings.tol, disagreement)
        # Whatever lies beyond a row's reach adds less than a tenth of tol to its Ku.
        ratios = np.maximum(10 * self.total_mass * v[chosen] / settings.tol, 2)
        rows = audited[chosen], np.sqrt(2 * self.epsilon * (np.log1p(kernel.images).sum() + np.log(ratios)))

        influence = error_bars = given = None
        if settings.alpha is None:
            earlier = fitting.untargeted
            given = (earlier.points, earlier.survey.total_weight) if earlier else None
            bricks = spread_input(earlier, self.resolution) if earlier else None
            shared = self.grid, self.normalised, self.field, 1 / norms, bricks
            influence = runner.task(solves.influence_field, *shared)
            error_bars = ErrorBars(fitting.labelled, self.epsilon, modes.gaps, modes.next_gap, bool(fitting.target))
        reading = self.reading._replace(first_mode=1 + (KU if settings.alpha is None else K1))
        slim = runner.task(solves.slimmed, self.field, reading.first_mode, n_modes)
        arguments = [
            (
                slim,
                reading,
                exceptions.within(piece),
                kernel,
                rows,
                influence,
                Sampling(block_starts(fitting.labelled, piece), given),
            )
            for piece in fitting.pieces
        ]
        attributes = {"method": "grid", "grid_spacing": self.resolution.lattice.spacing}
        return self.answer(
            modes, islands, passes.make_rows, arguments, passes.empty_rows(n_modes), attributes, audit, error_bars
        )

    def refined(self, miss: DmapError) -> Plan:
        fitting, settings = self.fitting.untargeted or self.fitting, self.fitting.settings
        assert self.plan.resolution
        if isinstance(miss, AuditMiss | NotPositiveError):
            accuracy = self.plan.resolution.accuracy / min(max(2 * getattr(miss, "excess", 100), 4), 1e3)
            if accuracy >= max(_FINEST_ACCURACY, _FINEST_SHARE_OF_TOL * settings.tol):
                return make_plan(fitting, self.plan.choice, accuracy)
            if settings.method != "auto":
                raise ConvergenceError(f"The finest grid missed its audit: {miss}. Use method='blocks'.") from miss
        # The grid's true size is known only once the samples are spread.
        elif not isinstance(miss, ResourceError) or settings.method != "auto":
            raise miss
        return make_plan(fitting, self.plan.choice, None)

    def _assemble(self) -> None:
        cost, settings, runner = self.plan.chosen, self.fitting.settings, self.runner

        def require_memory(nodes: float, sites: float) -> None:
            cost._replace(memory=max(cost.memory, grid_memory(nodes, sites, settings.n_modes))).require(runner)

        with stage("assemble") as progress:
            require_memory(runner.fetch(_count_nodes, self.resolution, self.bricks), 0)
            self.grid = runner.task(build_grid, self.resolution, self.bricks)
            require_memory(*(sizes := runner.fetch(_sizes, self.grid)))
            progress.status = "{:,} nodes, {:,} sites".format(*sizes)
        with stage("sinkhorn" if settings.alpha is None else "normalise") as progress:
            self.normalised = runner.task(solves.normalise_grid, self.grid, settings)
            residuals, total, partition_function, self.total_mass = runner.fetch(_describe_scaling, self.normalised)
            self.sinkhorn_residuals += residuals
            progress.status = f"product {len(residuals)}, residual {residuals[-1]:.1e}"
        self.reading = Reading(settings.alpha, total, partition_function, np.zeros(0))
        self.degrees = runner.task(solves.degree_field, self.grid, self.normalised)
        self.modes = None

    def _set_aside(self) -> Suspects:
        """The strays, by row."""
        strays = self.found.take(np.isin(self.found.rows, self.strays.rows))
        return strays.take(np.argsort(strays.rows))

    def _stationary(self, suspects: Suspects) -> Array:
        return suspects.weights * suspects.u / suspects.v / self.reading.partition_function

    def _exceptions(self, strays: Suspects, islands: Array, eigenvalues: Array) -> Exceptions:
        """The strays first. Islands, and samples without weight beyond the grid's reach, take a pass of exact sums."""
        fitting, apart = self.fitting, islands > 0
        # On the strays φ = Pφ.
        known = Exceptions(strays.rows, strays.u, self._values(strays.points)[2] * eigenvalues)
        rows, points = strays.rows[apart], strays.points[apart]
        if fitting.survey.has_weightless_rows:
            calls = [(fitting.points, piece, self.field, self.reading) for piece in fitting.pieces]
            rows, points = map(
                np.concatenate, zip((rows, points), *self.runner.run(passes.find_far, calls), strict=True)
            )
        if not len(rows):
            return known
        with stage("far samples") as progress:
            sources = known._replace(scaling=np.where(apart, np.inf, known.scaling))
            shared = self.field, self.reading, self.resolution.kernel, self.runner.task(np.asarray, points)
            sums = [(fitting.points, piece, sources.within(piece), *shared) for piece in fitting.pieces]
            parts = self.runner.run(passes.sum_far, sums, progress)
        far, count = (
            Exceptions(rows, *interpolate(*merge_scaled_rows(parts), eigenvalues, self.reading.alpha)),
            apart.sum(),
        )
        known.eigenvector[apart] = far.eigenvector[:count] * eigenvalues
        return Exceptions(*(np.concatenate([own, more[count:]]) for own, more in zip(known, far, strict=True)))

    def _values(self, points: Array) -> tuple[Array, Array, Array]:
        """u, v and φ at some of the samples."""
        sums = self.runner.fetch(Field.at, self.field, points)[1]
        u, v = self.reading.scalings(sums)
        return u, v, self.reading.vectors(sums, v)


def _count_nodes(resolution: Resolution, bricks: Bricks | None) -> float:
    """A lower bound: bricks share the nodes on their faces."""
    if bricks is None:
        return np.inf
    inner = (slice(None), *(slice(2**bits) for bits in resolution.lattice.bits))
    return int(np.count_nonzero(touched_nodes(resolution.lattice, bricks.occupied)[inner]))


def _sizes(grid: Grid) -> tuple[int, int]:
    return len(grid.weights), len(grid.factor.transfer.coordinates)


def _describe_scaling(scaled: Normalised) -> tuple[list[float], float, float, float]:
    return scaled.scaling.residuals, scaled.total, scaled.partition_function, scaled.mass.sum()


def _expected_gaps(pilot: Pilot | None) -> Array | None:
    return None if pilot is None else pilot.gaps / _GROUP_STIFFNESS


def _without_vectors(modes: Modes) -> Modes:
    return replace(modes, vectors=None, images=None)


def _thin_bricks(grid: Grid, scaled: Normalised, thinness: float, least_staying: float) -> Array:
    """Those where u v reaches ``thinness``, provided that some sample could have P_ii ≥ ``least_staying``."""
    products = np.where(scaled.weights != 0, scaled.scaling.u * scaled.scaling.v, 0)[:, 0]
    products[0] = 0  # slot 0 also stands for nodes that do not exist
    largest = products[grid.slots].max(axis=1)
    return (largest >= thinness) & (grid.heaviest / scaled.total * largest >= least_staying).any()
