"""Fit by the landmarks method: raise the rank until two ranks agree, or else finish with exact products."""

from dataclasses import dataclass, field, replace

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import BandwidthError, ConvergenceError, DmapError, ResourceError
from dmapdist.fit.choice.automatic import fair_work, may_change_kernel
from dmapdist.fit.choice.costs import blocks_work, first_residual, rank_work
from dmapdist.fit.fitting import Fit, Unaffordable
from dmapdist.fit.methods.audit import Audit, AuditMiss, check_agreement, choose_rows
from dmapdist.fit.methods.blocks import BlockSolver, TileSolver
from dmapdist.fit.methods.columns import Columns
from dmapdist.fit.methods.solver import Solver
from dmapdist.fit.settings import Settings
from dmapdist.fit.strays import Strays
from dmapdist.native.tiles.exact_rows import scaled_rows
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.tiling import Tiles
from dmapdist.operators.landmarks import FAR_SHARE, Landmarks, Rank, build_landmarks, core_floor
from dmapdist.progress import Stage, log, stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.solvers.accuracy import allowed_errors, lanczos_targets
from dmapdist.solvers.lanczos import Eigenproblem, Modes, lowest_modes
from dmapdist.solvers.sinkhorn import NotPositiveError

_FIRST_MOST, _RANK_GROWTH, _RESIDUAL_STEP, _LEAST_RESIDUAL = 96, 3, 40, 1e-12
# Below this, tol asks for more than the seams between patches allow.
_LEAST_GAP = 1e-5
_MOST_SMALL_PRODUCTS = 300
# A higher rank is tried while it costs less than this share of the exact solve.
_SHARE_OF_EXACT = 0.3
_MOST_FAIR_WORKS = 3
# Two ranks closer than this have nearly the same landmarks, and so the same error.
_LEAST_GROWTH = 1.05


class _NeedsExactProducts(ConvergenceError):
    """No rank would do."""


@dataclass
class LandmarkSolver(TileSolver):
    operator: Landmarks = field(init=False)
    rank: Rank | None = field(default=None, init=False)
    _unexplained: float = field(default=0.0, init=False)
    """The share of samples in patches that reached the limit on rank."""
    earlier: tuple[Array, int] | None = field(default=None, init=False)
    """The gaps and the number of landmarks at the last rank that gave any."""

    def first_strays(self) -> Strays:
        # Samples that the last rank failed to explain looked like strays.
        return self.strays if self.earlier and not self._unexplained else super().first_strays()

    def normalise(self) -> None:
        fitting, weights = self.fitting, self.sort()
        self.rank = self.rank or Rank(first_residual(fitting.settings.tol), _FIRST_MOST)
        memory = max(min(self.plan.chosen.spare_memory(np.float64), fitting.runner.memory / 8), 0)
        with stage("landmarks") as progress:
            operator = self.operator = build_landmarks(
                self.layout.space, self.layout.tiles, self.kernel, self.rank, memory
            )
            progress.status = f"{operator.count:,} in all, {operator.entries / fitting.survey.count:.0f} per sample"
        self._unexplained = operator.unexplained / fitting.survey.count
        self.solve_scaling(operator, weights)

    def reduce(self) -> Array | None:
        if self.vectors is None:
            return super().reduce()
        self.bypass_strays()
        return None

    def float32_suffices(self, gaps: Array | None) -> bool:
        """The products are in float64 whatever the vectors are."""
        return self.fitting.settings.tol >= 3e-5 and not (self.islands() == 0).any()

    def diagonalise(self, dtype: type[np.floating]) -> Modes:
        """Among the landmarks, unless the chain passes through strays, which only the samples' rows can show."""
        if not self.islands().all():
            return super().diagonalise(dtype)
        fitting, space, operator, markov = self.fitting, self.layout.space, self.operator, self.markov
        with stage("lanczos") as progress:
            vectors = self.vectors or (self.pilot.coarse.start(markov.stationary, dtype) if self.pilot else None)
            self.vectors = None
            problem, inward = operator.small_problem(markov.s, space.map(np.multiply, markov.weights, markov.scaling.u))
            # Unlike scale_rows, this gives the float64 that the product needs without a second copy.
            start = vectors and inward(operator.potentials(space.map(np.multiply, vectors, markov.s)))
            del vectors
            modes = _solve_small(problem, start, fitting.settings, progress)
            values = operator.to_samples(modes.vectors)
        self.vectors = space.map(_symmetric, values, markov.s, dtype)
        return replace(modes, vectors=self.vectors, settled=True)

    def finish(self, modes: Modes) -> Fit:
        """The fit, if it passes the audit."""
        fitting, layout, operator, literal = self.fitting, self.layout, self.operator, self.literal
        space, tol, disagreement = layout.space, fitting.settings.tol, self._disagreement(modes.gaps)
        columns = self.columns(modes, FAR_SHARE * sum(space.collect(_mean_degree, literal.weights, literal.scaling.v)))
        with stage("cross-check"):
            candidates = space.collect(_candidates, layout.tiles, self.markov.weights, literal.scaling.v, columns)
            points, degrees, vectors = map(np.concatenate, zip(*candidates, strict=True))
            order = np.random.default_rng(0).permutation(len(points))
            chosen = order[choose_rows(degrees[order], fitting.survey.count / 16)]
            parts = space.collect(_exact_rows, self.kernel, points[chosen], layout.tiles, literal.weights, columns)
            audit = Audit(degrees[chosen], vectors[chosen], modes.gaps, tol, disagreement)(parts)
        charges = operator.charges(space.map(_sources, literal.weights, columns))
        landmarks = np.concatenate(space.collect(getattr, operator.patches, "landmarks"))
        return self.with_error_bars(
            modes,
            columns,
            attributes={"method": "landmarks", "landmark_count": operator.count, **audit},
            variables={
                "landmark_points": landmarks,
                "landmark_charges": np.concatenate(fitting.runner.gather(charges.handles)),
            },
        )

    def refined(self, miss: DmapError) -> Solver:
        if isinstance(miss, ResourceError) or "operator" not in vars(self):
            raise miss
        if isinstance(miss, BandwidthError) and not self._unexplained:
            raise miss
        if not isinstance(miss, AuditMiss):
            self.earlier = None
        assert self.rank
        fitting, operator = self.fitting, self.operator
        # Where the limit binds, the data is noisy and the next rank will use all that it is allowed.
        growth = 1.5 + (_RANK_GROWTH - 1.5) * self._unexplained
        work = rank_work(fitting, growth * operator.entries, growth**2 * operator.core.entries)
        # Each patch keeps two square matrices of its rank.
        memory = 16 * growth**2 * operator.entries * operator.count / fitting.survey.count
        # Asked for by name, the method always tries the second rank that an audit needs.
        asked = fitting.settings.method == "landmarks" and self.rank.most == _FIRST_MOST
        exact_work = blocks_work(fitting, self.epsilon)[1]
        self.rank = Rank(self.rank.residual / _RESIDUAL_STEP, self.rank.most * _RANK_GROWTH)
        for name in ("operator", "literal", "markov"):  # or two ranks would be in memory at once
            vars(self).pop(name, None)
        # After any other failure, the exact solver has a preconditioner, and reports its own.
        curable = isinstance(miss, AuditMiss | BandwidthError | NotPositiveError)
        if (
            curable
            and self.rank.residual >= _LEAST_RESIDUAL
            and work <= (4 if asked else _SHARE_OF_EXACT) * exact_work + 1
        ):
            if memory <= fitting.runner.memory / 2:
                return self
        elif may_change_kernel(fitting) and exact_work > _MOST_FAIR_WORKS * fair_work(fitting):
            raise Unaffordable("landmarks do not capture the data, and exact products would take too long")
        log.info("landmarks: not within tol, so they become the start for exact products")
        plan = replace(self.plan, method_reason=f"{self.plan.method_reason}; landmarks did not reach tol")
        return BlockSolver(fitting, plan, sorted=self.layout, u=self.u, vectors=self.vectors)

    def _disagreement(self, gaps: Array) -> float:
        """With the last rank, as a multiple of what ``tol`` allows. Raises ``AuditMiss`` unless it shows enough."""
        assert self.rank
        tol, earlier, self.earlier = self.fitting.settings.tol, self.earlier, (gaps, self.operator.count)
        if gaps.max() < _LEAST_GAP:
            raise _NeedsExactProducts
        if earlier is None or self.operator.count < _LEAST_GROWTH * earlier[1]:
            raise AuditMiss("there is no clearly lower rank to compare with")
        allowed = allowed_errors(gaps, tol)
        if core_floor(self.rank) > allowed.min():
            raise AuditMiss("a slow rate may rest on entries that both ranks leave out")
        # Where noise limits it, the error falls only as a low power of the rank, and a difference understates it.
        disagreement = (1 + self._unexplained) * float((np.abs(gaps - earlier[0]) / allowed).max())
        check_agreement(disagreement, tol)
        return disagreement


def _solve_small(problem: Eigenproblem, start: Parts | None, settings: Settings, progress: Stage) -> Modes:
    """Its ``vectors`` are the modes' potentials, scaled so that s E times them is a unit vector."""
    modes = lowest_modes(
        problem, settings.n_modes, lambda gaps: lanczos_targets(gaps, settings.tol, np.float64),
        max_products=min(settings.max_products, _MOST_SMALL_PRODUCTS), seed=settings.seed, start=start, basis_blocks=6,
        observe=lambda products, residual, target, _: progress.converge(products, residual, target),
    )  # fmt: skip
    if len(modes.gaps) < settings.n_modes:
        raise NotPositiveError("There are fewer landmarks than modes.")
    assert problem.at_samples
    vectors = problem.space.map(_over_root, problem.at_samples(modes.vectors), 1 - modes.gaps)
    return replace(modes, vectors=vectors, images=None)


def _over_root(vectors: Array, eigenvalues: Array) -> Array:
    """The spare vectors take the last eigenvalue."""
    return vectors / np.sqrt(np.pad(eigenvalues, (0, vectors.shape[1] - len(eigenvalues)), mode="edge").clip(1e-10))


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
