"""Fit by the landmarks method: raise the rank until two ranks agree, or else finish with exact products."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import BandwidthError, ConvergenceError
from dmapdist.fit.choice.costs import Cost, blocks_work, first_residual, landmark_work
from dmapdist.fit.fitting import Fit, Fitting, Unaffordable
from dmapdist.fit.methods.audit import Audit, AuditMiss, check_agreement, choose_rows
from dmapdist.fit.methods.blocks import BlockRounds, GaussianRounds, far_sums
from dmapdist.fit.methods.columns import Columns, make_columns
from dmapdist.fit.methods.sampled import solve_scaling, sort_input
from dmapdist.fit.settings import Settings
from dmapdist.fit.strays import Strays
from dmapdist.native.tiles.exact_rows import scaled_rows
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.tiling import Tiles
from dmapdist.operators.landmarks import FAR_SHARE, Core, Landmarks, Rank, build_landmarks, small_problem
from dmapdist.progress import log, stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.solvers.accuracy import allowed_errors, lanczos_targets
from dmapdist.solvers.lanczos import Modes, lowest_modes
from dmapdist.solvers.markov import Markov
from dmapdist.solvers.sinkhorn import NotPositiveError

_FIRST_MOST, _RANK_GROWTH, _RESIDUAL_STEP, _LEAST_RESIDUAL = 96, 3, 40, 1e-12
# Below this, tol asks for more than the seams between patches allow.
_LEAST_GAP = 1e-5
_MOST_SMALL_PRODUCTS = 300
# A higher rank is tried while it costs less than this share of the exact solve.
_SHARE_OF_EXACT = 0.3


@dataclass
class _LandmarkRounds(GaussianRounds):
    operator: Landmarks = field(init=False)

    def raise_rank(self, rank: Rank) -> Landmarks:
        vars(self).pop("operator", None)
        memory = min(self.cost.spare_memory(np.float64), self.fitting.runner.memory / 8)
        with stage("landmarks") as progress:
            self.operator = build_landmarks(self.layout.space, self.layout.tiles, self.kernel, rank, max(memory, 0))
            progress.status = (
                f"{self.operator.count:,} in all, {self.operator.entries / self.fitting.survey.count:.0f} per sample"
            )
        return self.operator

    def normalise(self, weights: Parts) -> Markov:
        if self.u is None:
            self.pilot = self.solve_pilot(weights)
            self.u = self.pilot.u if self.pilot else None
        return solve_scaling(self.fitting, self.layout.space, self.operator, weights, self.u)

    def diagonalise(self, markov: Markov) -> tuple[Markov, Modes]:
        fitting, space, operator = self.fitting, self.layout.space, self.operator
        dtype = np.float32 if fitting.settings.tol >= 3e-5 else np.float64
        with stage("lanczos") as progress:
            vectors = self.vectors or (self.pilot.coarse.start(markov.stationary, dtype) if self.pilot else None)
            self.vectors = self.pilot = None
            null = operator.potentials(space.map(np.multiply, markov.weights, markov.scaling.u))
            # Unlike scale_rows, this gives the float64 that the product needs without a second copy.
            start = vectors and operator.potentials(space.map(np.multiply, vectors, markov.s))
            del vectors
            call = (operator.core, operator.factors(markov.s), null, start, fitting.settings)
            solved = fitting.runner.task(_solve_small, *call)
            modes = fitting.runner.fetch(_without_vectors, solved)
            progress.status = f"product {len(modes.history)}, residual {modes.history[-1]:.1e}"
            values = operator.to_samples(fitting.runner.task(getattr, solved, "vectors"))
        self.lanczos_residuals += modes.history
        return markov, replace(modes, vectors=space.map(_symmetric, values, markov.s, dtype))


def fit_landmarks(fitting: Fitting, epsilon: float, cost: Cost, affordable: float) -> Fit:
    """``affordable`` is the most work, in seconds on one core, to spend on exact products."""
    rounds = _LandmarkRounds(fitting, sort_input(fitting, cost), cost, Strays(fitting, epsilon), epsilon)
    tol, exact_work = fitting.settings.tol, blocks_work(fitting, epsilon)[1]
    rank, earlier = Rank(first_residual(tol), _FIRST_MOST), None
    # Asked for by name, the method always tries the second rank that an audit needs.
    patience = 4.0 if fitting.settings.method == "landmarks" else _SHARE_OF_EXACT
    while rank.residual >= _LEAST_RESIDUAL:
        operator = rounds.raise_rank(rank)
        try:
            markov, modes = rounds.solve()
            if modes.gaps.max() < _LEAST_GAP:
                break
            if earlier is not None:
                return _publishable(rounds, markov, modes, earlier)
            earlier = modes.gaps
        except BandwidthError:
            if not operator.unexplained:
                raise
            earlier = None
        except NotPositiveError:
            earlier = None
        except AuditMiss as miss:
            log.info("audit: missed, as %s", miss)
            earlier = modes.gaps
        except ConvergenceError:  # the exact solver has a preconditioner, and reports its own failure
            break
        if operator.unexplained:  # samples that the landmarks fail to explain look like strays
            rounds.strays = Strays(fitting, epsilon)
        # Where the limit binds, the data is noisy and the next level will use all that it is allowed.
        growth = 1.5 + (_RANK_GROWTH - 1.5) * operator.unexplained / fitting.survey.count
        work = landmark_work(fitting, growth * operator.entries, growth**2 * operator.core_entries)
        # Each patch keeps two square matrices of its rank.
        memory = 16 * growth**2 * operator.entries * operator.count / fitting.survey.count
        if work > patience * exact_work + 1 or memory > fitting.runner.memory / 2:
            break
        patience = _SHARE_OF_EXACT
        operator = markov = modes = None  # type: ignore[assignment]  # or two ranks would be in memory at once
        rank = Rank(rank.residual / _RESIDUAL_STEP, rank.most * _RANK_GROWTH)

    if exact_work > affordable:
        raise Unaffordable("landmarks do not capture the data, and exact products would take too long")
    log.info("landmarks: not within tol, so they become the start for exact products")
    exact = BlockRounds(
        fitting, rounds.layout, cost, Strays(fitting, epsilon), epsilon, u=rounds.u, vectors=rounds.vectors
    )
    fit = exact.fit()
    # The exact finish is part of the named method. Left to itself, the plan has simply ended on blocks.
    return replace(
        fit, attributes=fit.attributes | {"method": "landmarks" if fitting.settings.method == "landmarks" else "blocks"}
    )


def _publishable(rounds: _LandmarkRounds, markov: Markov, modes: Modes, earlier: Array) -> Fit:
    """The fit, if it passes the audit."""
    fitting, layout, operator, tol = rounds.fitting, rounds.layout, rounds.operator, rounds.fitting.settings.tol
    space, runner = layout.space, fitting.runner
    # Where noise limits it, the error falls only as a low power of the rank, and a difference understates it.
    caution = 1 + operator.unexplained / fitting.survey.count
    disagreement = caution * float((np.abs(modes.gaps - earlier) / allowed_errors(modes.gaps, tol)).max())
    check_agreement(disagreement, tol)
    fitting.check_eigenvalues(rounds.epsilon, modes.gaps)

    least = FAR_SHARE * sum(space.collect(_mean_degree, markov.weights, markov.scaling.v))
    columns = make_columns(fitting, layout, markov, modes, partial(far_sums, layout, rounds.kernel, least))
    with stage("cross-check"):
        candidates = space.collect(_candidates, layout.tiles, markov.weights, markov.scaling.v, columns)
        points, degrees, vectors = map(np.concatenate, zip(*candidates, strict=True))
        order = np.random.default_rng(0).permutation(len(points))
        chosen = order[choose_rows(degrees[order], fitting.survey.count / 16)]
        parts = space.collect(_exact_rows, rounds.kernel, points[chosen], layout.tiles, markov.weights, columns)
        audit = Audit(degrees[chosen], vectors[chosen], modes.gaps, tol, disagreement)(parts)

    attributes = {"method": "landmarks", "landmark_count": operator.count, **audit}
    (charges,) = runner.gather([operator.charges(space.map(_sources, markov.weights, columns))])
    landmarks = np.concatenate(space.collect(getattr, operator.patches, "landmarks"))
    fit = rounds.finish(markov, modes, columns, attributes)
    return replace(fit, variables={"landmark_points": landmarks, "landmark_charges": charges})


def _solve_small(core: Core, factors: list[list[Array]], null: Array, start: Array | None, settings: Settings) -> Modes:
    """Its ``vectors`` are the modes' potentials, scaled so that s E times them is a unit vector."""
    problem, inward = small_problem(core, factors, null)
    start = None if start is None else inward(start)
    modes = lowest_modes(
        problem, settings.n_modes, lambda gaps: lanczos_targets(np.maximum(gaps, _LEAST_GAP), settings.tol, np.float64),
        max_products=min(settings.max_products, _MOST_SMALL_PRODUCTS), seed=settings.seed, start=start, basis_blocks=6,
    )  # fmt: skip
    if len(modes.gaps) < settings.n_modes:
        raise NotPositiveError("There are fewer landmarks than modes.")
    eigenvalues = np.pad(1 - modes.gaps, (0, modes.vectors.shape[1] - settings.n_modes), mode="edge")
    assert problem.at_samples
    vectors = problem.at_samples(modes.vectors) / np.sqrt(eigenvalues.clip(1e-10))
    return replace(modes, vectors=vectors, images=None)


def _without_vectors(modes: Modes) -> Modes:
    return replace(modes, vectors=None)


def _symmetric(values: Array, s: Array, dtype: type[np.floating]) -> Array:
    return np.multiply(values, s, out=np.empty(values.shape, dtype))


def _mean_degree(weights: Array, v: Array) -> float:
    return float((weights / v).sum())


def _candidates(tiles: Tiles, weights: Array, v: Array, columns: Columns) -> tuple[Array, Array, Array]:
    """Samples to audit: a spread of those with weight, and the sparsest."""
    rows = np.flatnonzero(weights)
    sparsest = rows[np.argsort(-v[rows[:: max(len(rows) // 4096, 1)], 0])[:8] * max(len(rows) // 4096, 1)]
    rows = np.union1d(rows[:: max(len(rows) // 64, 1)], sparsest)
    return tiles.points[rows], 1 / v[rows, 0], columns.eigenvector[rows]


def _exact_rows(
    kernel: Gaussian, queries: Array, tiles: Tiles, weights: Array, columns: Columns
) -> tuple[Array, Array]:
    return scaled_rows(kernel, queries, tiles, weights[:, 0] * columns.scaling, columns.eigenvector)


def _sources(weights: Array, columns: Columns) -> Array:
    """Those of Ku, K1 and K(uφ)."""
    mass = weights * columns.scaling[:, None]
    return np.hstack([mass, weights, mass * columns.eigenvector])
