"""From the solvers' vectors to u and φ at every sample of a partition."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.fitting import Fitting, signs_from_probes
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout
from dmapdist.solvers.lanczos import Modes
from dmapdist.solvers.markov import Markov, interpolate
from dmapdist.solvers.space import combine


class Columns(NamedTuple):
    """A partition's u and φ, defined at samples without weight too."""

    scaling: Array
    eigenvector: Array


def make_columns(
    fitting: Fitting,
    layout: Layout,
    literal: Markov,
    markov: Markov,
    modes: Modes,
    repair: Callable[..., Parts] | None = None,
) -> Parts:
    """u and φ = Pφ/μ at every sample, for the modes of ``markov``. That last step smooths away most of the residual.

    ``repair`` takes a product's mass, values and sums, and gives shifts and sums that hold at far samples too.
    """
    space, eigenvalues, weights, u = layout.space, 1 - modes.gaps, markov.weights, literal.scaling.u
    columns = space.map(_smoothed, u, modes.vectors, modes.images, markov.stationary, eigenvalues)
    light = 1e-6 / fitting.survey.count
    if min(space.collect(np.min, weights)) <= light:
        # Strays and samples of little or no weight are all but absent from the symmetric form, so interpolate them.
        mass = space.map(np.multiply, weights, u)
        values = space.map(_interpolands, u, modes.vectors, markov.stationary, len(eigenvalues))
        sums = markov.kernel(space.map(_with_mass, mass, values))
        sums = repair(mass, values, sums) if repair else space.map(_unshifted, sums)
        shared = light, eigenvalues, fitting.settings.alpha
        columns = space.map(_interpolated, columns, sums, literal.weights, weights, *shared)
    parts = space.collect(
        _norms_and_probes, columns, literal.stationary, weights, layout.rows, fitting.survey.probes().rows
    )
    squared_norms, at_probes = (np.sum(part, axis=0) for part in zip(*parts, strict=True))
    return space.map(_rescaled, columns, signs_from_probes(at_probes) / np.sqrt(squared_norms))


def _rescaled(columns: Columns, factors: Array) -> Columns:
    return columns._replace(eigenvector=columns.eigenvector * factors)


def _norms_and_probes(
    columns: Columns, stationary: Array, kept: Array, rows: Array, probes: Array
) -> tuple[Array, Array]:
    vectors = columns.eigenvector
    at_probes = np.zeros((len(probes), vectors.shape[1]))
    here = np.flatnonzero(np.isin(rows, probes) & (kept[:, 0] > 0))
    order = np.argsort(probes)
    at_probes[order[np.searchsorted(probes, rows[here], sorter=order)]] = vectors[here]
    return np.einsum("i,ij,ij->j", stationary[:, 0], vectors, vectors), at_probes


def _smoothed(u: Array, vectors: Array, images: Array | None, stationary: Array, eigenvalues: Array) -> Columns:
    if images is None:  # the vectors are the kernel's own output
        return Columns(u[:, 0], vectors[:, : len(eigenvalues)] / _root_or_one(stationary))
    pick = np.eye(vectors.shape[1], len(eigenvalues)) / eigenvalues
    return Columns(u[:, 0], combine([vectors, images], np.vstack([pick, -pick])) / _root_or_one(stationary))


def _root_or_one(stationary: Array) -> Array:
    return np.sqrt(np.where(stationary > 0, stationary, 1))


def _interpolands(u: Array, vectors: Array, stationary: Array, n_modes: int) -> Array:
    """[1/u, φ]: with the mass w u these give K1 and K[uφ]."""
    return np.hstack([1 / u, vectors[:, :n_modes] / _root_or_one(stationary)])


def _with_mass(mass: Array, values: Array) -> Array:
    return np.hstack([mass, mass * values])


def _unshifted(sums: Array) -> tuple[Array, Array]:
    """A sample that a sparse kernel links to no weight gets φ = 0, the mean."""
    return np.zeros(len(sums)), np.hstack([np.where(sums[:, :1] > 0, sums[:, :2], 1), sums[:, 2:]])


def _interpolated(
    columns: Columns,
    sums: tuple[Array, Array],
    weights: Array,
    kept: Array,
    light: float,
    eigenvalues: Array,
    alpha: float | None,
) -> Columns:
    u, vectors = interpolate(*sums, eigenvalues, alpha)
    vectors[(weights > kept)[:, 0]] *= eigenvalues  # on the strays φ = Pφ
    return Columns(
        np.where(weights[:, 0] > 0, columns.scaling, u), np.where(kept > light, columns.eigenvector, vectors)
    )
