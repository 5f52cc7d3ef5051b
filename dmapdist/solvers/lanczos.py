"""Thick-restart block Lanczos for the lowest eigenpairs of L = I − S.

It is written in Rayleigh–Ritz form: the basis grows by the block of residuals, which spans the same
Krylov space as the three-term recurrence. Three things follow from that form.

1. Residuals are computed, not inferred, so rounding in the products cannot hide.
2. Converged vectors leave the block, and products get narrower.
3. A preconditioner may be applied to the residuals (block Davidson). Where 1 − μ is tiny it replaces
   hundreds of steps by about ten.

Every block is reorthogonalised against the whole basis. The block is wider than the number of modes
wanted, so it finds every copy of a repeated eigenvalue.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg

from dmapdist.arrays import Array
from dmapdist.errors import ConvergenceError
from dmapdist.native.blockwise import largest_ratios
from dmapdist.solvers.space import Observer, Product, Space, Tall, combine, inner_products, squared_norms

# How far a preconditioner may fall short of L⁻¹ before the error estimate becomes optimistic.
_PRECONDITIONER_SLACK = 16


class Targets(NamedTuple):
    """What is allowed in each wanted mode."""

    error: Array
    residual: Array
    pointwise: float = np.inf
    """The residual at any one sample, relative to the mode's size there or to 1. The norm barely sees light samples."""


@dataclass(frozen=True)
class Eigenproblem:
    """A symmetric positive semi-definite operator with a known unit null vector, which is deflated."""

    space: Space
    apply: Product
    null: Tall
    """One column, of the type in which the basis is to be kept."""
    precondition: Product | None = None
    at_samples: Product | None = None
    """From vectors to their values at the samples, up to a factor for each, unless they are that already."""


@dataclass(frozen=True)
class Modes:
    """Orthonormal Ritz vectors: the wanted ones, then the block's spare ones."""

    gaps: Array
    """Eigenvalues of L, 1 − μ, ascending; the wanted ones only."""
    residuals: Array
    next_gap: float
    """Roughly, the first unwanted eigenvalue."""
    vectors: Tall
    images: Tall
    """L times ``vectors``."""
    history: list[float]
    """The largest wanted residual after each product."""
    settled: bool
    """False if rounding kept some targets out of reach, so that the caller should go on in float64."""


def block_width(n_modes: int) -> int:
    """Spare vectors separate the wanted modes from the rest; products work in eights."""
    return -(-(n_modes + max(4, n_modes // 5)) // 8) * 8


def lowest_modes(
    problem: Eigenproblem,
    n_modes: int,
    targets: Callable[[Array], Targets],
    *,
    max_products: int,
    seed: int,
    start: Tall | None = None,
    noise: float = 1e-3,
    basis_blocks: int = 4,
    observe: Observer | None = None,
) -> Modes:
    """The ``n_modes`` lowest eigenpairs after the null vector, or fewer if the space has no more.

    ``start`` may have any number of columns. Random vectors of relative size ``noise`` are added to them.
    """
    space, width = problem.space, block_width(n_modes)
    precision = float(space.collect(_precision, problem.null)[0])
    block = space.map(_perturbed_start, start, problem.null, width, noise, seed, space.numbers)
    del start
    basis, residuals, settled = _Basis(problem, width, basis_blocks), np.zeros(0), True
    history: list[float] = []
    while block := _orthonormalise(space, [problem.null, *basis.blocks], block, precision):
        basis.extend(block.pop())
        gaps, block = basis.gaps, basis.residuals(width)
        residuals = np.sqrt(np.sum(space.collect(squared_norms, block), axis=0))
        allowed_error, allowed_residual, allowed_pointwise = targets(gaps[:n_modes])
        wanted = residuals[:n_modes]
        # A preconditioner can drown the residual in magnified rounding; plain steps then get things moving.
        stalled = len(history) > 8 and min(history[-4:]) > 0.7 * min(history[:-4])
        precondition = None if stalled and len(history) % 2 else problem.precondition
        history.append(float(wanted.max()))
        if observe:
            observe(len(history), history[-1], float(allowed_residual[wanted.argmax()]), basis.vectors_later())

        criteria = {
            "error bound": (_error_bounds(gaps, residuals, n_modes), allowed_error),
            "residual": (wanted, allowed_residual),
        }
        if precondition and _failing(criteria).any():
            block, energies = _preconditioned(space, precondition, block)
            # A residual's rough part barely moves an eigenvalue, and rᵀ L⁻¹ r weighs it accordingly.
            effective = np.minimum(residuals, np.sqrt(_PRECONDITIONER_SLACK * max(gaps[-1], 1e-9) * energies))
            criteria["error bound"], precondition = (_error_bounds(gaps, effective, n_modes), allowed_error), None
        unconverged = _failing(criteria)
        if not unconverged.any() and allowed_pointwise < np.inf:
            unsettled = basis.pointwise_residuals(n_modes) > allowed_pointwise
            settled = not unsettled.any()
            unconverged = unsettled & (wanted > max(4 * precision, 1e-13)) & (len(history) < max_products)
        if stalled and precision > 1e-10 and unconverged.any() and wanted[unconverged].max() < 64 * precision:
            unconverged[:] = settled = False
        if not unconverged.any():
            break
        if len(history) >= max_products:
            raise _not_converged(len(history), criteria)
        active = np.append(unconverged, np.ones(len(gaps) - len(wanted), bool))
        basis.previous = basis.ritz[:, active]
        if not active.all():
            block = space.map(np.compress, active, block, 1)
        block = precondition(block) if precondition else block

    del block
    gaps, vectors, images = basis.gaps, *basis.take_ritz_pairs()
    next_gap = float(gaps[n_modes]) if len(gaps) > n_modes else 1.0
    return Modes(gaps[:n_modes], residuals[:n_modes], next_gap, vectors, images, history, settled)


class _Basis:
    """Orthonormal blocks, their images under L, and the lowest Ritz pairs in their span."""

    def __init__(self, problem: Eigenproblem, width: int, most_blocks: int) -> None:
        self.problem, self.space, self.width, self.most_blocks = problem, problem.space, width, most_blocks
        self.blocks: list[Tall] = []
        self.images: list[Tall] = []
        self.projected = self.ritz = self.previous = np.zeros((0, 0))
        """``previous`` is the last step's Ritz coefficients, for the vectors that are still active."""
        self.gaps = np.zeros(0)

    def extend(self, block: Tall) -> None:
        """Add a block, and restart at once if another like it would not fit, so that later steps hold less."""
        self.blocks.append(block)
        self.images.append(self.problem.apply(block))
        columns = inner_products(self.space, self.blocks, self.images[-1])
        del block
        added = columns.shape[1]
        self.projected = np.pad(self.projected, (0, added))
        self.projected[:, -added:], self.projected[-added:] = columns, columns.T
        values, rotation = np.linalg.eigh(self.projected)
        self.gaps, self.ritz = values[: self.width], rotation[:, : self.width]
        if len(values) + added > self.most_blocks * self.width:
            kept = _restart_coefficients(rotation, self.previous, (self.most_blocks - 2) * self.width)
            self.blocks = [self.space.map(combine, self.blocks, kept)]
            self.images = [self.space.map(combine, self.images, kept)]
            self.projected, self.ritz = kept.T @ self.projected @ kept, kept.T @ self.ritz

    def residuals(self, count: int) -> Tall:
        ritz = self.ritz[:, :count]
        return self.space.map(combine, self.blocks + self.images, np.vstack([-ritz * self.gaps[:count], ritz]))

    def vectors_later(self) -> Callable[[], Tall]:
        return partial(self.space.map, combine, list(self.blocks), self.ritz)

    def pointwise_residuals(self, count: int) -> Array:
        blocks = self.residuals(count), self.space.map(combine, self.blocks, self.ritz[:, :count]), self.problem.null
        at_samples = self.problem.at_samples or (lambda block: block)
        return np.max(self.space.collect(largest_ratios, *map(at_samples, blocks)), axis=0)

    def take_ritz_pairs(self) -> tuple[Tall, Tall]:
        """The Ritz vectors and their images; None if the space is empty."""
        if not self.blocks:
            return None, None
        vectors, self.blocks = self.vectors_later()(), []
        return vectors, self.space.map(combine, self.images, self.ritz)


def _failing(criteria: dict[str, tuple[Array, Array]]) -> Array:
    return np.any([found > allowed for found, allowed in criteria.values()], axis=0)


def _not_converged(products: int, criteria: dict[str, tuple[Array, Array]]) -> ConvergenceError:
    name, (found, allowed) = max(criteria.items(), key=lambda item: (item[1][0] / item[1][1]).max())
    mode = int((found / allowed).argmax())
    return ConvergenceError(
        f"Lanczos did not converge: after {products} products, {_failing(criteria).sum()} of {len(found)} modes miss "
        f"their residual or their error bound. Mode {mode + 1} is the worst, with its {name} up to {found[mode]:.2e}, "
        f"against a target of {allowed[mode]:.2e}. The likely cause is closely spaced eigenvalues from a small "
        "epsilon. Raise max_products or epsilon, or loosen tol."
    )


def _preconditioned(space: Space, precondition: Product, residuals: Tall) -> tuple[Tall, Array]:
    block = precondition(residuals)
    return block, np.abs(np.diag(inner_products(space, [residuals], block)))


def _error_bounds(gaps: Array, residuals: Array, n_modes: int) -> Array:
    """The least of three bounds: θ, since L ≥ 0; the residual; and its square over a gap in the block."""
    bounds = np.minimum(np.abs(gaps), residuals)
    for split in range(1, len(gaps)):
        below, distance = bounds[:split], gaps[split] - residuals[split] - gaps[:split]
        worst = np.maximum.accumulate(residuals[:split][::-1])[::-1]
        bounds[:split] = np.minimum(below, np.divide(worst**2, distance, out=below.copy(), where=distance > 0))
    return bounds[:n_modes]


def _restart_coefficients(rotation: Array, previous: Array, keep: int) -> Array:
    """The lowest Ritz vectors plus the previous step's, which preserves the recurrence's momentum."""
    rest = rotation[:, keep:]
    if not rest.size:
        return rotation
    momentum = scipy.linalg.qr(rest[: len(previous)].T @ previous, mode="economic")[0]
    return np.hstack([rotation[:, :keep], rest @ momentum])


def _orthonormalise(space: Space, basis: list[Tall], block: Tall, precision: float) -> list[Tall]:
    """The part of ``block`` outside the basis, as a list of one orthonormal block, or of none."""
    for attempt in range(5):
        products = inner_products(space, [*basis, block], block)
        along, gram = np.split(products, [-products.shape[1]])
        norms = np.sqrt(np.diag(gram))
        scale = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
        values, rotation = np.linalg.eigh((gram - along.T @ along) * np.outer(scale, scale))
        if attempt >= 2:
            # Two passes have magnified any real remainder; what still lies in the basis is rounding.
            values, rotation = values[values > 1e-3], rotation[:, values > 1e-3]
            if not len(values):
                return []
        transform = scale[:, None] * rotation / np.sqrt(np.maximum(values, 10 * precision))
        block = space.map(combine, [*basis, block], np.vstack([-along @ transform, transform]))
        if values[0] > 0.1:
            break
    return [block]


def _precision(null: Array) -> float:
    return float(np.finfo(null.dtype).eps)


def _perturbed_start(start: Array | None, null: Array, width: int, size: float, seed: int, number: int) -> Array:
    """Noise on the null vector's support, so that a mode the start lacks can still appear."""
    noise = np.random.default_rng([seed, number]).random((len(null), width), dtype=np.float32) - 0.5
    block = (noise * (null != 0)).astype(null.dtype, copy=False)
    if start is not None:
        start = start[:, :width]
        columns = start.shape[1]
        block[:, :columns] *= size * np.sqrt(squared_norms(start).max() / len(start))
        block[:, :columns] += start * (null != 0)
    return block
