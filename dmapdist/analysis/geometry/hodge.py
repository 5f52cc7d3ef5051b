"""The Laplacian on 1-forms, by spectral exterior calculus (Berry and Giannakis, 2020).

Forms are spanned by φ_i dφ_j − φ_j dφ_i over the first modes, whose curl is 2 dφ_i ∧ dφ_j and whose divergence is
(λ_i − λ_j) φ_i φ_j. Their norms are summed over a subsample, with gradients in its tangent planes. Expanding the
products in modes instead would allow only a small frame, which misses holes.
"""

from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import xarray as xr

from dmapdist.analysis.geometry.flattening import Flattening
from dmapdist.arrays import Array, Rows
from dmapdist.checks import check_whole
from dmapdist.errors import SettingsError
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.new_points import Interpolation, before_step, open_queries, require_gradients
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.reopened.smoothing import Smoothed
from dmapdist.reopened.subsample import draw_subsample
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Stored

_FRAME_MODES = 40
_MOST_FRAME_MODES = 60
# With fewer modes than this, a surface's frame can lack a hole and show no sign of it.
_FEWEST_FOR_A_SURFACE = 20
# Modes that one step damps further are finer than the kernel, and their rates are biased.
_LEAST_EIGENVALUE = 0.25
# The frame is redundant, and sums that nearly cancel are mostly noise. Each term is taken to be this uncertain.
_TERM_ERROR = 0.12
# An eigenvalue that still falls by this share as the frame grows may be on its way to zero.
_MOST_FALL = 0.25
_NEIGHBOURS, _NODES, _NODES_AT_ONCE, _MOST_AXES = 12_000, 6000, 500, 16
# The variance over which gradients are fitted, in units of 1/λ of the frame's last mode.
_WINDOW = 0.3
# An axis is tangent if neighbours typically spread along it by this share of their largest variance.
_LEAST_SPREAD = 0.2


class _Forms(NamedTuple):
    eigenvalues: Array
    coefficients: Array
    """(form, i, j), antisymmetric: of φ_i dφ_j, with φ_0 = 1."""
    bounds: Array
    """The eigenvalues with the terms' errors added."""


def hodge_spectrum(
    result: Result,
    n: int = 6,
    *,
    frame_modes: int | None = None,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """The ``n`` lowest eigenvalues of the Laplacian on 1-forms. The number near zero is the number of holes.

    They are in the convention of Δ, whose eigenvalues on functions are twice the rates. Fit with
    ``target="uniform"`` unless the samples are uniform; otherwise this is the Laplacian weighted by their density.

    Forms are built from the first ``frame_modes`` modes, by default up to 40. A curve needs about 10, and a surface
    40. A frame whose lowest eigenvalues have not settled is refused. Holes finer than its last mode are not seen.
    """
    fitted = Fitted.of(result, resources)
    eigenvalues = in_session(partial(_solve, n=n, frame_modes=frame_modes), fitted, client, resources).eigenvalues
    attributes = {"long_name": "eigenvalue of the Laplacian on 1-forms", "units": "1/(units of epsilon)"}
    return xr.DataArray(eigenvalues, {"form": _numbers(n)}, "form", "hodge_eigenvalue", attributes)


def hodge_fields(
    result: Result,
    n: int,
    points: Any,
    *,
    frame_modes: int | None = None,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """The eigenforms of ``hodge_spectrum`` as vector fields at points: (sample, form, feature), of mean square 1."""
    fitted = Fitted.of(result, resources)
    require_gradients(fitted)

    def work(session: Session) -> xr.DataArray:
        queries, forms = open_queries(session, points), _solve(session, n, frame_modes)
        size = forms.coefficients.shape[1] - 1
        modes = before_step(session)(slice(0, size))
        interpolation = Interpolation(session, queries, 1, slopes=True, per_column=size, wide=n * fitted.features)
        spec = Spec("eigenform of the Laplacian on 1-forms, as a vector field", {"form": n, "feature": fitted.features})
        answer = session.answer(queries.frame, interpolation.pieces, {"eigenform": spec})
        make = partial(_fields, forms.coefficients)
        interpolation.fill(answer, lambda _: modes, make, whole_rows=True)
        labels = {"form": _numbers(n), "hodge_eigenvalue": xr.Variable("form", forms.eigenvalues)}
        return answer.finish(labels | fitted.labels("feature"), {})["eigenform"]

    return in_session(work, fitted, client, resources, output, overwrite)


def _numbers(n: int) -> xr.Variable:
    return xr.Variable("form", np.arange(1, n + 1), {"long_name": "eigenform number", "units": "1"})


def _solve(session: Session, n: int, frame_modes: int | None) -> _Forms:
    fitted, n = session.fitted, check_whole("n", n, 1)
    if not fitted.kernel.has_epsilon:
        raise SettingsError(
            f"Exterior calculus needs the rates of a diffusion, and those of the {fitted.kernel.name} "
            "kernel are per step. Fit with kernel='gaussian'."
        )
    most, sharp = min(fitted.n_modes, _MOST_FRAME_MODES), np.count_nonzero(fitted.eigenvalues > _LEAST_EIGENVALUE)
    usual = min(most, int(np.clip(sharp, _FEWEST_FOR_A_SURFACE, _FRAME_MODES)))
    size = usual if frame_modes is None else check_whole("frame_modes", frame_modes, 1, most)
    eigenvalues = 2 * fitted.rates[: max(size, usual)]
    too_few = f"{len(eigenvalues)} modes are too few for 1-forms"
    if len(eigenvalues) < 4 or fitted.unresolved[len(eigenvalues) - 1]:
        raise SettingsError(f"{too_few}. Fit {_FRAME_MODES} or more.")
    modes = Stored(session.table("eigenvector").array, None, slice(0, len(eigenvalues)))
    weights, vectors, points = draw_subsample(session, modes, len(eigenvalues), _NEIGHBOURS, session.table("points"))
    points = Flattening.of(points, fitted.period, _MOST_AXES)(points)
    nodes = np.arange(0, len(points), -(-len(points) // _NODES))
    gradients = _gradients(points, weights, vectors, nodes, _WINDOW / eigenvalues[-1])
    if gradients.shape[1] > 1 and len(eigenvalues) < _FEWEST_FOR_A_SURFACE:
        raise SettingsError(f"{too_few} in {gradients.shape[1]} dimensions. Fit {_FRAME_MODES} or more.")
    first = eigenvalues[~fitted.unresolved[: len(eigenvalues)]][0]
    matrices = _galerkin(weights[nodes] / weights[nodes].sum(), vectors[nodes], gradients, eigenvalues, first)

    # A smaller frame is judged by the usual one, and that by two thirds of itself.
    found = _eigenforms(matrices, size, first)
    other = _eigenforms(matrices, len(eigenvalues) if size < len(eigenvalues) else 2 * size // 3, first)
    if len(found.eigenvalues) < n:
        raise SettingsError(f"These modes resolve only {len(found.eigenvalues)} forms. Fit more, or ask for fewer.")
    coarse, fine = (found, other) if size < len(eigenvalues) else (other, found)
    for before, after in zip(coarse.bounds[:n], fine.eigenvalues, strict=False):
        if before > first / 2 and after < 2 * first and before - after > _MOST_FALL * max(after, first):
            raise SettingsError(
                f"A frame of {size} modes cannot count the holes: an eigenvalue falls from {before:.3g} to "
                f"{after:.3g} as the frame grows. Fit more modes, and use up to frame_modes={_MOST_FRAME_MODES}."
            )
    lowest = np.argsort(found.eigenvalues[:n])
    return _Forms(*(part[lowest] for part in found))


def _gradients(points: Array, weights: Array, vectors: Array, nodes: Array, window: float) -> Array:
    """(node, tangent axis, mode), by local regression. Each node has its own orthonormal axes."""
    axes, both = points.shape[1], np.hstack([points, vectors])
    terms = np.hstack([both, (points[:, :, None] * both[:, None]).reshape(len(both), -1)])
    heights = np.log(weights) - np.square(points).sum(axis=1) / (2 * window)
    means = []
    for some in np.array_split(nodes, -(-len(nodes) // _NODES_AT_ONCE)):
        exponents = points[some] / window @ points.T + heights
        shares = np.exp(np.maximum(exponents - exponents.max(axis=1, keepdims=True), -50), dtype=np.float32)
        means.append(shares @ terms / shares.sum(axis=1, keepdims=True, dtype=np.float64))
    mean, products = np.split(np.vstack(means), [both.shape[1]], axis=1)
    covariance = products.reshape(len(nodes), axes, -1) - mean[:, :axes, None] * mean[:, None]
    spreads, directions = np.linalg.eigh(covariance[:, :, :axes])
    tangent = max(int((np.median(spreads - _LEAST_SPREAD * spreads[:, -1:], axis=0) > 0).sum()), 1)
    along = directions[:, :, -tangent:].transpose(0, 2, 1) @ covariance[:, :, axes:]
    return along / (spreads[:, -tangent:, None] + window / 100)


def _galerkin(weights: Array, vectors: Array, gradients: Array, eigenvalues: Array, first: float) -> list[Array]:
    """The Gram and energy matrices of the forms with i < j, and their errors. A smaller frame's come first."""
    # The window flattens a mode, whose gradient is known to have the mean square λ.
    gradients = gradients * np.sqrt(eigenvalues / (weights @ np.square(gradients).sum(axis=1) + 1e-300))
    values = np.hstack([np.ones((len(vectors), 1)), vectors])
    slopes, eigenvalues = np.pad(gradients, ((0, 0), (0, 0), (1, 0))).transpose(1, 0, 2), np.append(0, eigenvalues)
    j, i = np.tril_indices(len(eigenvalues), -1)

    def squares(forms: Array) -> Array:
        forms *= np.sqrt(weights)[:, None]
        return forms.T @ forms

    def wedge(first: Array, second: Array) -> Array:
        return squares(first[:, i] * second[:, j] - first[:, j] * second[:, i])

    divergence = squares((eigenvalues[j] - eigenvalues[i]) * values[:, i] * values[:, j])
    curl = sum(4 * wedge(*pair) for pair in combinations(slopes, 2))
    sizes = np.maximum((weights * values.T**2 @ values**2)[i, j], 1)
    errors = sizes * (_TERM_ERROR * (eigenvalues[i] + eigenvalues[j] + first)) ** 2
    return [np.asarray(sum(wedge(values, slope) for slope in slopes)), divergence + curl, errors]


def _eigenforms(matrices: list[Array], size: int, first: float) -> _Forms:
    """Of the first ``size`` modes. The Gram matrix is singular, so it goes on the side of the pencil that may be."""
    j, i = np.tril_indices(size + 1, -1)
    gram, energy, errors = matrices
    gram, energy = gram[: len(i), : len(i)], energy[: len(i), : len(i)]
    shares, vectors = scipy.linalg.eigh(first * gram, first * gram + energy + np.diag(errors[: len(i)]))
    kept = np.flatnonzero(shares > 1e-6)[::-1]
    shares, vectors = shares[kept], vectors[:, kept] * np.sqrt(first / shares[kept])
    vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), range(len(shares))])
    coefficients = np.zeros((len(shares), size + 1, size + 1))
    coefficients[:, i, j] = vectors.T
    energies = np.einsum("ak,ak->k", vectors, energy @ vectors)
    return _Forms(energies, coefficients - coefficients.transpose(0, 2, 1), first * (1 / shares - 1))


def _fields(coefficients: Array, _piece: slice, _columns: slice, smoothed: Smoothed) -> Rows:
    jets = smoothed.values
    basis = np.hstack([np.ones((len(jets), 1)), jets[:, :, 0]])
    return {"eigenform": np.tensordot(basis, coefficients[:, :, 1:], (1, 1)) @ jets[:, :, 1:]}
