"""The shift matrix, which takes a function's coefficients in [1, φ] to those of its expectation a lag later.

It is fitted by least squares, so that it stays unbiased when trajectories are short. Every pair of samples counts
alike: weights describe a density, and the pairs show the dynamics as it was recorded.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg

from dmapdist.analysis.dynamics.series import open_segments
from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.reopened.blocks_of_time import Ahead, BlockSums, block_sums
from dmapdist.reopened.session import Session

# Combinations of modes with less than this share of the largest variance are rounding errors.
_LEAST_VARIANCE = 1e-10
# Runs that start out of equilibrium can enlarge a function for a while, by about this much in one lag.
_MOST_GAIN = 2.0


class Processes(NamedTuple):
    """The shift matrix's eigenvalues, slowest first and without the constant's."""

    roots: Array
    coefficients: Array
    """(1 + mode, process), of functions with mean 0 and mean square 1 over the pairs."""
    duals: Array
    """Likewise, of the left eigenvectors, which have the inner product 1 with their own process."""


def with_constant(vectors: Array) -> Array:
    return np.hstack([np.ones((len(vectors), 1)), vectors])


def pair_sums(session: Session, lag: int) -> BlockSums:
    """Σ b bᵀ and Σ b b′ᵀ over the pairs, with b = [1, φ] now and b′ later, such that no function grows."""
    count, segments, vectors = session.fitted.count, open_segments(session), session.table("eigenvector")
    tables = session.table("weight"), segments, Ahead(segments, lag, count, -1), vectors, Ahead(vectors, lag, count)
    sums = block_sums(session, partial(_pair_terms, False), *tables)
    now, across = sums.whole
    if now[0, 0] < 2:
        raise InputError(f"No two samples of one trajectory are {lag:,} time steps apart.")
    if not (white := whitening(now)).size:
        raise InputError(f"The modes are constant over the samples that have another {lag:,} time steps later.")
    shift = white.T @ across @ white
    # Growth by less than e over the whole record is no evidence of any.
    if np.abs(np.linalg.eigvals(shift)).max() <= 1 + lag / now[0, 0] and np.linalg.norm(shift, 2) < _MOST_GAIN:
        return sums
    # A record that ends in an unusual state makes some function seem to grow. Measure it by its later size.
    later = session.total(partial(_pair_terms, True), *tables)[0]
    growth, directions = np.linalg.eigh(white.T @ later @ white)
    grown = now @ white @ directions
    excess = np.stack([(grown * np.maximum(growth - 1, 0)) @ grown.T, np.zeros_like(now)])
    excess[0, 0] = excess[0, :, 0] = 0
    return BlockSums(sums.whole + excess, sums.without + excess)


def whitening(gram: Array) -> Array:
    """Combinations of the modes that have mean 0 and are orthonormal under Σ b bᵀ."""
    mean = gram[0, 1:] / gram[0, 0]
    scatter = gram[1:, 1:] - np.outer(mean, gram[0, 1:])
    sizes = np.sqrt(np.diag(gram)[1:]) + np.finfo(float).tiny ** 0.25
    variances, directions = np.linalg.eigh(scatter / np.outer(sizes, sizes))
    kept = variances > _LEAST_VARIANCE * max(variances[-1], 1)
    white = directions[:, kept] / np.sqrt(variances[kept]) / sizes[:, None]
    return np.vstack([-mean @ white, white])


def shift_matrix(sums: Array) -> Array:
    now, across = sums
    white = whitening(now)
    shift = white @ (white.T @ across)
    shift[0] += across[0] / now[0, 0]
    return shift


def find_processes(sums: Array) -> Processes:
    now, across = sums
    white = whitening(now)
    roots, vectors = scipy.linalg.eig(white.T @ across @ white)
    order = np.lexsort((-roots.imag, -np.abs(roots)))
    size = np.sqrt(now[0, 0])
    return Processes(roots[order], size * white @ vectors[:, order], white @ np.linalg.pinv(vectors)[order].T / size)


def relaxation_times(roots: Array, span: float) -> Array:
    """Infinite for what the record does not show to decay."""
    with np.errstate(divide="ignore"):
        return np.where(np.abs(roots) < 1, span / np.abs(np.log(np.abs(roots))), np.inf)


def _pair_terms(backward: bool, weights: Array, segments: Array, later_segments: Array, *vectors: Array) -> Array:
    paired = ((weights > 0) & (segments == later_segments))[:, 0]
    first, second = (part if paired.all() else part[paired] for part in (vectors[::-1] if backward else vectors))
    sums, ones = np.empty((2, first.shape[1] + 1, first.shape[1] + 1)), np.ones(len(first))
    sums[:, 0, 0], sums[:, 1:, 0] = len(first), ones @ first
    sums[0, 0, 1:], sums[1, 0, 1:] = sums[0, 1:, 0], ones @ second
    sums[0, 1:, 1:], sums[1, 1:, 1:] = first.T @ first, first.T @ second
    return sums
