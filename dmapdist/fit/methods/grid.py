"""Fit by the grid method: one pass to spread the samples, small solves, and one pass to interpolate."""

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.choice.costs import Cost, grid_memory
from dmapdist.fit.error_bars import ErrorBars, block_starts
from dmapdist.fit.fitting import Fit, Fitting, signs_from_probes
from dmapdist.fit.methods import grid_passes as passes
from dmapdist.fit.methods.audit import Audit, check_agreement, choose_rows
from dmapdist.fit.methods.grid_passes import FarRows, Reading, Sampling, Spreader
from dmapdist.fit.methods.grid_solve import (
    K1,
    KU,
    Normalised,
    diagonalise_grid,
    influence_field,
    make_fields,
    normalise_grid,
    second_opinion,
    slimmed,
)
from dmapdist.fit.strays import Holders, Strays, Suspects, gaussian_links
from dmapdist.native.lattice.bricks import Bricks, Field, touched_nodes
from dmapdist.native.tiles.exact_rows import merge_scaled_rows
from dmapdist.operators.grid import Grid, Resolution, build_grid
from dmapdist.progress import stage
from dmapdist.runtime.runner import Handle
from dmapdist.runtime.tables import runs_of
from dmapdist.solvers.lanczos import Modes

# Suspects are collected down to this fraction of the threshold, so that most restarts need no new pass.
_SUSPECT_MARGIN = 0.25


def fit_grid(fitting: Fitting, resolution: Resolution, cost: Cost) -> Fit:
    """Raises ``AuditMiss`` if this resolution is too coarse, and ``ResourceError`` if it is too large."""
    solver = _Solver(fitting, resolution, cost)
    solver.solve()
    return solver.finish()


def spread_input(fitting: Fitting, resolution: Resolution) -> Handle:
    """The job's samples on the lattice, which takes a pass unless the survey has done it."""
    spreader = Spreader(resolution.lattice, fitting.runner.memory)
    parts = fitting.survey.take_totals(spreader)
    with stage("spread"):
        if parts is None:
            calls = [(fitting.points, run) for run in runs_of(fitting.pieces, fitting.runner.threads)]
            parts = fitting.runner.map(spreader.add_pieces, calls)
        return spreader.reduce(fitting.runner, parts)


class _Solver:
    """Drives the tasks. The grid and everything on it stay on one worker."""

    def __init__(self, fitting: Fitting, resolution: Resolution, cost: Cost) -> None:
        self.fitting, self.resolution, self.kernel = fitting, resolution, resolution.kernel
        self.runner, self.strays = fitting.runner, Strays(fitting, self.kernel.epsilon)
        bricks = spread_input(fitting, resolution)
        with stage("assemble") as progress:

            def require_memory(nodes: float, sites: float) -> None:
                cost._replace(memory=max(cost.memory, grid_memory(nodes, sites, fitting.settings.n_modes))).require(
                    fitting.runner
                )

            require_memory(self.runner.fetch(_count_nodes, resolution, bricks), 0)
            self.grid = self.runner.task(build_grid, resolution, bricks)
            require_memory(*(sizes := self.runner.fetch(_sizes, self.grid)))
            progress.status = "{:,} nodes, {:,} sites".format(*sizes)
        nothing = np.zeros(0)
        self.suspects = Suspects(
            np.zeros(0, np.int64), np.zeros((0, fitting.points.features)), nothing, nothing, nothing
        )
        """All found so far, with their weights as given."""
        self.searched: Handle = None
        """The normalisation under which they were last sought."""
        self.normalised: Handle = None
        self.modes: Handle = None
        self.field: Handle = None
        self.sinkhorn_residuals: list[float] = []
        self.lanczos_residuals: list[float] = []

    def solve(self) -> None:
        fitting, settings, strays = self.fitting, self.fitting.settings, self.strays
        # Once strays have taken a mode, more usually follow, and finding them needs less accuracy.
        peeling = False
        while True:
            with stage("sinkhorn" if settings.alpha is None else "normalise") as progress:
                gone = np.isin(self.suspects.rows, strays.rows)
                removed = self.suspects.points[gone], self.suspects.weights[gone]
                self.normalised = self.runner.task(normalise_grid, self.grid, settings, *removed, self.normalised)
                residuals, total, partition_function, self.total_mass = self.runner.fetch(
                    _describe_scaling, self.normalised
                )
                self.reading = Reading(settings.alpha, total, partition_function, strays.rows, np.zeros(0))
                self.sinkhorn_residuals += residuals
                progress.status = f"product {len(residuals)}, residual {residuals[-1]:.1e}"
            if strays.size > 1 and strays.remove_detached(
                gaussian_links(self.kernel), self._current_suspects(1.0, None)[0]
            ):
                continue
            with stage("lanczos") as progress:
                self.modes = self.runner.task(
                    diagonalise_grid,
                    self.grid,
                    self.normalised,
                    settings,
                    self.modes,
                    fitting.runner.memory,
                    not peeling,
                )
                self.gaps, self.residuals, self.next_gap, history = self.runner.fetch(_describe_modes, self.modes)
                self.lanczos_residuals += history
                progress.status = f"product {len(history)}, residual {history[-1]:.1e}"
            fitting.check_eigenvalues(self.kernel.epsilon, self.gaps)
            self.field = self.runner.task(make_fields, self.grid, self.normalised, self.modes)
            self.reading = self.reading._replace(factors=np.ones(len(self.gaps)))
            if strays.size == 1:
                return
            suspects, vectors = self._current_suspects(max(1 - self.gaps.max(), 0.1), self.field)
            shares = (
                (suspects.weights * suspects.u / suspects.v / self.reading.partition_function)[:, None]
                * vectors
                * np.abs(vectors)
            )
            columns = (np.broadcast_to(field[:, None], shares.shape) for field in (suspects.rows, suspects.weights))
            found = strays.remove_holders(Holders(shares, *columns), self.gaps)
            if found:
                strays.remove_detached(gaussian_links(self.kernel), suspects)
            elif not peeling:
                return
            peeling = found

    def finish(self) -> Fit:
        fitting, survey, tol = self.fitting, self.fitting.survey, self.fitting.settings.tol
        with stage("cross-check"):
            disagreement = self.runner.fetch(second_opinion, self.grid, self.normalised, self.modes, fitting.settings)
        check_agreement(disagreement, tol)
        self.strays.report()
        probes = survey.probes()
        at_probes = self._values(self.field, probes.points)[2] * ~np.isin(probes.rows, self.strays.rows)[:, None]
        self.reading = self.reading._replace(factors=signs_from_probes(at_probes))

        sample = survey.sample.take(slice(4096))
        audited = sample.points[self.reading.weights(sample.rows, sample.weights * survey.total_weight) > 0]
        _, v, vectors = self._values(self.field, audited)
        chosen = choose_rows(1 / v, survey.count)
        audit = Audit(1 / v[chosen], vectors[chosen], self.gaps, tol, disagreement)
        far = self._far_rows()
        influence = error_bars = given = None
        if fitting.settings.alpha is None:
            earlier = fitting.untargeted
            given = (earlier.points, earlier.survey.total_weight) if earlier else None
            bricks = spread_input(earlier, self.resolution) if earlier else None
            influence = self.runner.task(
                influence_field, self.grid, self.normalised, self.field, len(self.gaps), bricks
            )
            error_bars = ErrorBars(fitting.labelled, self.kernel.epsilon, self.gaps, self.next_gap)
        # Whatever lies beyond a row's reach adds less than a tenth of tol to its Ku.
        images = np.log1p(self.kernel.images).sum()
        reaches = np.sqrt(
            2 * self.kernel.epsilon * (images + np.log(np.maximum(10 * self.total_mass * v[chosen] / tol, 2)))
        )
        first_mode = 1 + (KU if fitting.settings.alpha is None else K1)
        field = self.runner.task(slimmed, self.field, first_mode, len(self.gaps))
        reading, rows = self.reading._replace(first_mode=first_mode), (audited[chosen], reaches)
        arguments = [
            (
                field,
                reading,
                far.within(piece),
                self.kernel,
                rows,
                influence,
                Sampling(block_starts(fitting.labelled, piece), given),
            )
            for piece in fitting.pieces
        ]
        attributes = {"method": "grid", "grid_spacing": self.resolution.lattice.spacing, **self.strays.attributes()}
        histories = self.sinkhorn_residuals, self.lanczos_residuals
        empty_rows = passes.empty_rows(len(self.gaps))
        return Fit(
            self.kernel.epsilon,
            self.gaps,
            self.residuals,
            *histories,
            passes.make_rows,
            arguments,
            empty_rows,
            attributes,
            audit,
            error_bars,
        )

    def _current_suspects(self, least_eigenvalue: float, field: Handle) -> tuple[Suspects, Array]:
        """Samples that might hold a stray mode, and φ there. No sample's share of a mode exceeds P_ii / μ."""
        fitting, least = self.fitting, self.strays.least_staying * least_eigenvalue
        bricks = self.runner.fetch(_suspect_bricks, self.grid, self.normalised, self.searched, least)
        if field is None and (bricks.any() or len(self.suspects.rows)):
            field = self.runner.task(make_fields, self.grid, self.normalised, None)
        if bricks.any():
            least *= _SUSPECT_MARGIN
            bricks = self.runner.fetch(_suspect_bricks, self.grid, self.normalised, None, least)
            with stage("strays") as progress:
                shared = field, bricks, self.reading, least, self.strays.most_suspects
                found = fitting.runner.run(
                    passes.find_suspects, [(fitting.points, piece, *shared) for piece in fitting.pieces], progress
                )
            fresh = Suspects.join(found).most_suspect(self.strays.most_suspects)
            self.suspects = Suspects.join([self.suspects, fresh.take(~np.isin(fresh.rows, self.suspects.rows))])
            self.searched = self.runner.task(_searched, self.normalised, least)
        suspects = self.suspects.take(~np.isin(self.suspects.rows, self.strays.rows))
        if not len(suspects.rows):
            return suspects, np.zeros((0, len(self.reading.factors)))
        u, v, vectors = self._values(field, suspects.points)
        return suspects._replace(weights=self.reading.weights(suspects.rows, suspects.weights), u=u, v=v), vectors

    def _far_rows(self) -> FarRows:
        """Samples without weight may lie beyond the grid's reach. Exact sums for them take another pass."""
        fitting, eigenvalues = self.fitting, 1 - self.gaps
        gone = self.suspects.take(np.isin(self.suspects.rows, self.strays.rows))
        rows, points = gone.rows, gone.points
        if fitting.survey.has_weightless_rows:
            found = fitting.runner.run(
                passes.find_far, [(fitting.points, piece, self.field, self.reading) for piece in fitting.pieces]
            )
            rows, points = map(np.concatenate, zip(*found, strict=True))
        elif len(rows):
            far = passes.is_far(self.runner.fetch(Field.at, self.field, points)[1])
            rows, points = rows[far], points[far]
        if not len(rows):
            return FarRows(rows, np.zeros(0), np.zeros((0, len(eigenvalues))))
        with stage("far samples") as progress:
            shared = self.field, self.reading, self.kernel, self.runner.task(np.asarray, points)
            parts = fitting.runner.run(
                passes.sum_far, [(fitting.points, piece, *shared) for piece in fitting.pieces], progress
            )
        return FarRows.from_sums(rows, *merge_scaled_rows(parts), eigenvalues, fitting.settings.alpha)

    def _values(self, field: Handle, points: Array) -> tuple[Array, Array, Array]:
        """u, v and φ at some of the samples."""
        sums = self.runner.fetch(Field.at, field, points)[1]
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


def _describe_scaling(normalised: Normalised) -> tuple[list[float], float, float, float]:
    return normalised.scaling.residuals, normalised.total, normalised.partition_function, normalised.mass.sum()


def _describe_modes(modes: Modes) -> tuple[Array, Array, float, list[float]]:
    return modes.gaps, modes.residuals, modes.next_gap, modes.history


def _staying_per_weight(normalised: Normalised) -> Array:
    scaling = normalised.scaling
    return np.where(normalised.weights != 0, scaling.u * scaling.v / normalised.total, 0)[:, 0]


def _searched(normalised: Normalised, least: float) -> Array:
    """Per node, the reciprocal of the weight below which a search for suspects left samples out."""
    return _staying_per_weight(normalised) / least


def _suspect_bricks(grid: Grid, normalised: Normalised, searched: Array | None, least: float) -> Array:
    """The bricks where a sample not yet collected could have P_ii ≥ least."""
    staying = _staying_per_weight(normalised)
    if searched is not None:
        staying[staying < least * searched] = 0
    staying[0] = 0  # slot 0 also stands for nodes that do not exist
    return grid.heaviest * staying[grid.slots].max(axis=1) >= least
