"""The Gaussian kernel through landmarks: the *landmarks* method, for data near a low-dimensional manifold.

Each patch of samples has landmarks of its own, and E interpolates from those to its samples. Then
G ≈ E G_zz Eᵀ, where G_zz is the exact kernel among all landmarks. A sample sees only its patch's
landmarks, and E is never stored: its entries are made again for each product.
"""

import math
from dataclasses import dataclass
from operator import getitem
from typing import NamedTuple

import numpy as np
import scipy.linalg

from dmapdist.arrays import Array
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.pivots import choose_pivots, patch_rows, split_patches
from dmapdist.native.tiles.products import apply_strips, dense_matrix, keep_strips
from dmapdist.native.tiles.strips import Strips
from dmapdist.native.tiles.tiling import TILE, Tiles, sort_into_tiles
from dmapdist.operators.blocks import Blocks, build_blocks
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.solvers.lanczos import Eigenproblem
from dmapdist.solvers.space import Product, inner_products

PATCH_RADIUS = 2.5
"""In units of √ε. Wider patches need fewer landmarks in all, but more for each sample."""
FAR_SHARE = 0.05
"""Landmarks interpolate well where the weight is. A point with less than this share of the usual Ku is far."""
_LEAST_TILES, _MOST_TILES = 4, 64


class Rank(NamedTuple):
    residual: float
    """Each patch takes landmarks until its kernel's diagonal is explained to within this…"""
    most: int
    """…or it has this many."""


class Patches(NamedTuple):
    """Of one partition."""

    landmarks: Array
    tiles: Array
    offsets: Array
    """The first tile and the first landmark of each patch."""
    whiteners: list[Array]
    """Per patch, the inverse Cholesky factor of the kernel among its landmarks."""
    unexplained: float
    """The samples in patches that reached the limit on rank."""

    def strips(self, first: int = 0, last: int | None = None) -> Strips:
        """Each tile of some patches, against its own patch's landmarks."""
        patches = np.arange(len(self.whiteners))[first:last]
        owners = np.repeat(patches, np.diff(self.tiles)[patches])
        runs = np.column_stack([self.offsets[owners], self.offsets[owners + 1]]).astype(np.int32)
        return Strips(
            self.tiles[first] + np.arange(len(owners)), np.arange(len(owners) + 1), runs, False, np.empty((0, TILE))
        )

    def solve(self, values: Array) -> Array:
        """Each patch's kernel, inverted."""
        return _by_patch_transposed(self.whiteners, _by_patch(self.whiteners, values))


@dataclass(frozen=True)
class Landmarks:
    """Applies E G_zz Eᵀ to partitioned blocks of vectors."""

    space: Partitioned
    tiles: Parts
    kernel: Gaussian
    patches: Parts
    core: Blocks
    """G_zz, among each partition's landmarks sorted into tiles."""
    order: Parts
    count: int
    entries: int
    """Of E."""
    unexplained: float

    def __call__(self, block: Parts) -> Parts:
        return self.to_samples(self.potentials(block))

    def charges(self, block: Parts) -> Parts:
        """Eᵀ times a block: what stands in for it on the landmarks."""
        return self.space.map(_to_landmarks, self.kernel, self.tiles, self.patches, block)

    def potentials(self, block: Parts) -> Parts:
        """G times a block, at the landmarks."""
        return self._among(self.charges(block))

    def to_samples(self, values: Parts) -> Parts:
        """E times values at the landmarks."""
        return self.space.map(_to_samples, self.kernel, self.tiles, self.patches, values)

    def small_problem(self, s: Parts, mass: Parts) -> tuple[Eigenproblem, Product]:
        """Zᵀ G_zz Z, where Z Zᵀ = Eᵀ diag(s²) E. It has the symmetric form's non-zero spectrum, if ``mass`` is w u.

        Also returns the map from a potential to its coordinates. ``at_samples`` goes back.
        """
        space = self.space
        factors = space.map(_factors, self.kernel, self.tiles, self.patches, s)

        def inward(potential: Parts) -> Parts:
            return space.map(_by_patch_transposed, factors, potential)

        def outward(vectors: Parts) -> Parts:
            return self._among(space.map(_by_patch, factors, vectors))

        def apply(block: Parts) -> Parts:
            return space.map(np.subtract, block, inward(outward(block)))

        null = inward(self.potentials(mass))
        null = space.map(np.divide, null, math.sqrt(inner_products(space, [null], null).item()))
        return Eigenproblem(space, apply, null, None, outward), inward

    def _among(self, charges: Parts) -> Parts:
        return self.space.map(_unsorted, self.core(self.space.map(np.take, charges, self.order, 0)), self.order)


def core_floor(rank: Rank) -> float:
    """Among the landmarks, the cut only has to lie far below what they leave unexplained."""
    return max(1e-4 * rank.residual, 1e-16)


def build_landmarks(space: Partitioned, tiles: Parts, kernel: Gaussian, rank: Rank, memory: float) -> Landmarks:
    """``memory`` is, on each worker, for keeping entries of the kernel among the landmarks."""
    # Interpolation magnifies errors in the entries, so they are as exact as float64 allows.
    exact = kernel._replace(floor=1e-20, precision=1e-13)
    patches = space.map(_make_patches, exact, tiles, rank)
    counts, entries, unexplained = zip(*space.collect(_measure, patches), strict=True)
    in_tiles = space.map(sort_into_tiles, space.map(getattr, patches, "landmarks"))
    order, landmarks = (space.map(getitem, in_tiles, index) for index in range(2))
    core = build_blocks(space, landmarks, kernel._replace(floor=core_floor(rank), precision=1e-12), memory)
    return Landmarks(space, tiles, exact, patches, core, order, sum(counts), sum(entries), sum(unexplained))


def _unsorted(values: Array, order: Array) -> Array:
    result = np.empty_like(values)
    result[order] = values
    return result


def _by_patch_transposed(blocks: list[Array], values: Array) -> Array:
    return _by_patch([block.T for block in blocks], values)


def _by_patch(blocks: list[Array], values: Array) -> Array:
    result, start = np.empty(values.shape), 0
    for block in blocks:
        rows = slice(start, start := start + len(block))
        np.matmul(block, values[rows], out=result[rows])
    return result


def _make_patches(kernel: Gaussian, tiles: Tiles, rank: Rank) -> Patches:
    bounds = split_patches(
        tiles.centres, tiles.radii, PATCH_RADIUS * math.sqrt(kernel.epsilon), _MOST_TILES, _LEAST_TILES
    )
    landmarks, whiteners, unexplained = [], [], 0
    for rows in patch_rows(bounds, len(tiles.points)):
        pivots, left = choose_pivots(kernel, tiles.points[rows], *rank)
        points = tiles.points[rows][pivots]
        gram = dense_matrix(kernel, points)
        gram[np.diag_indices_from(gram)] *= 1 + 1e-14 * len(gram)
        whiteners.append(
            scipy.linalg.solve_triangular(np.linalg.cholesky(gram), np.eye(len(gram)), lower=True, check_finite=False)
        )
        landmarks.append(points)
        unexplained += (rows.stop - rows.start) * (left > rank.residual)
    return Patches(np.concatenate(landmarks), bounds, np.cumsum([0, *map(len, landmarks)]), whiteners, unexplained)


def _measure(patches: Patches) -> tuple[int, int, float]:
    return len(patches.landmarks), int(np.diff(patches.tiles) @ np.diff(patches.offsets)) * TILE, patches.unexplained


def _to_landmarks(kernel: Gaussian, tiles: Tiles, patches: Patches, block: Array) -> Array:
    return patches.solve(apply_strips(kernel, tiles, patches.landmarks, patches.strips(), block, None)[1])


def _to_samples(kernel: Gaussian, tiles: Tiles, patches: Patches, values: Array) -> Array:
    return apply_strips(kernel, tiles, patches.landmarks, patches.strips(), None, patches.solve(values))[0]


def _factors(kernel: Gaussian, tiles: Tiles, patches: Patches, s: Array) -> list[Array]:
    """The blocks of Z."""
    factors = []
    for patch, (rows, whitener) in enumerate(zip(patch_rows(patches.tiles, len(s)), patches.whiteners, strict=True)):
        strips, rank = patches.strips(patch, patch + 1), len(whitener)
        entries = (
            keep_strips(kernel, tiles, patches.landmarks, strips, 1.0).kept[: strips.lines].reshape(-1, rank, TILE)
        )
        # Whitening first: squaring the raw entries would lose the small directions.
        columns = (
            np.matmul(whitener, entries).transpose(1, 0, 2).reshape(rank, -1)[:, : rows.stop - rows.start] * s[rows].T
        )
        gram = columns @ columns.T
        gram[np.diag_indices(rank)] += 1e-14 * rank * np.diag(gram) + 1e-200
        factors.append(whitener.T @ np.linalg.cholesky(gram))
    return factors
