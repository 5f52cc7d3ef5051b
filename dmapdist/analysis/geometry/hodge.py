"""The Laplacian on 1-forms, by spectral exterior calculus (Berry and Giannakis, 2020).

Forms are spanned by φ_i dφ_j − φ_j dφ_i over the first few modes. Their inner products and energies need only
the eigenvalues and the triple products c_ijs = Σ π φ_i φ_j φ_s.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import xarray as xr

from dmapdist.arrays import Array, Rows
from dmapdist.checks import check_whole
from dmapdist.errors import SettingsError
from dmapdist.kernels.catalogue import WITHOUT_EPSILON
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.new_points import Interpolation, before_step, open_queries, require_gradients
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.reopened.smoothing import Smoothed
from dmapdist.resources import Resources

_MOST_FRAME_MODES = 24
# The frame is redundant. Directions with less than this share of the largest norm are noise.
_LEAST_NORM = 1e-3
_ROWS_AT_ONCE = 4096


class _Forms(NamedTuple):
    eigenvalues: Array
    coefficients: Array
    """(form, i, j), antisymmetric: of φ_i dφ_j, with φ_0 = 1."""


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

    Forms are built from the first ``frame_modes`` modes, whose products the others must span. By default those
    are the modes with under a ninth of the largest rate, or a quarter where that leaves few. A curve needs about
    20 modes in all, and a surface 60.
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
    if fitted.kernel in WITHOUT_EPSILON:
        raise SettingsError(
            f"Exterior calculus needs the rates of a diffusion, and those of the {fitted.kernel} "
            "kernel are per step. Fit with kernel='gaussian'."
        )
    size = 1 + check_whole("frame_modes", frame_modes or _frame_size(fitted.rates), 1, min(fitted.n_modes, 60))
    tables = session.table("stationary"), session.table("eigenvector")
    triples = session.total(partial(_triple_products, size), *tables)
    gram, energy = _galerkin(triples, np.append(0, 2 * fitted.rates))
    # In units of the frame's own scale, so that which directions are kept does not depend on the data's units.
    norms, directions = np.linalg.eigh(
        gram + energy / (2 * fitted.rates[~fitted.unresolved | fitted.unresolved.all()][0])
    )
    kept = directions[:, norms > _LEAST_NORM * norms[-1]] / np.sqrt(norms[norms > _LEAST_NORM * norms[-1]])
    # Noise can make the Gram matrix indefinite, so it goes on the side of the pencil that may be.
    shares, vectors = scipy.linalg.eigh(kept.T @ gram @ kept)
    if np.count_nonzero(shares > 0) < n:
        raise SettingsError(
            f"These modes resolve only {np.count_nonzero(shares > 0)} forms. Fit more, or ask for fewer."
        )
    vectors = (kept @ vectors)[:, : -n - 1 : -1] / np.sqrt(shares[: -n - 1 : -1])
    vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), range(n)])
    coefficients, upper = np.zeros((n, size, size)), np.triu_indices(size, 1)
    coefficients[:, *upper] = vectors.T
    return _Forms(np.einsum("ak,ak->k", vectors, energy @ vectors), coefficients - coefficients.transpose(0, 2, 1))


def _frame_size(rates: Array) -> int:
    """A product of two modes holds rates up to four times theirs. The frame ends at a gap, not within a cluster."""
    # Noise spreads a product further, and energies magnify what is cut off, so only a small frame goes to that limit.
    safe, possible = np.searchsorted(rates, rates[-1] / np.array([9, 3.8]), "right").tolist()
    most = min(max(safe, min(possible, 8)), _MOST_FRAME_MODES)
    if most < 2:
        raise SettingsError(
            f"{len(rates)} modes are too few for 1-forms: the largest rate must be four times the second. Fit more."
        )
    sizes = np.arange(max(most // 2, 2), most + 1)
    jumps = rates[sizes] / np.maximum(rates[sizes - 1], 1e-300)
    return int(sizes[jumps >= min(jumps.max(), 1.15)][-1])


def _triple_products(size: int, stationary: Array, vectors: Array) -> Array:
    first, second = np.triu_indices(size)
    triples = np.zeros((size, size, vectors.shape[1] + 1))
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        basis = np.hstack([np.ones_like(stationary[rows]), vectors[rows]])
        triples[first, second] += (stationary[rows] * basis[:, first] * basis[:, second]).T @ basis
    triples[second, first] = triples[first, second]
    return triples


def _galerkin(triples: Array, eigenvalues: Array) -> tuple[Array, Array]:
    """The Gram and energy matrices of the forms with i < j."""
    size = len(triples)
    flat = triples.reshape(size**2, -1)
    c0, c1, c2 = ((flat * eigenvalues**power @ flat.T).reshape((size,) * 4) for power in range(3))
    first, second = np.triu_indices(size, 1)
    i, j, k, m = first[:, None], second[:, None], first, second

    def plain(i: Array, j: Array, k: Array, m: Array) -> Array:
        return ((eigenvalues[j] + eigenvalues[m]) * c0[i, k, j, m] - c1[i, k, j, m]) / 2

    gram = plain(i, j, k, m) + plain(j, i, m, k) - plain(j, i, k, m) - plain(i, j, m, k)
    total = eigenvalues[i] + eigenvalues[j] + eigenvalues[k] + eigenvalues[m]
    return gram, total * (c1[i, m, j, k] - c1[i, k, j, m]) + c2[i, k, j, m] - c2[i, m, j, k]


def _fields(coefficients: Array, _piece: slice, _columns: slice, smoothed: Smoothed) -> Rows:
    jets = smoothed.values
    basis = np.hstack([np.ones((len(jets), 1)), jets[:, :, 0]])
    return {"eigenform": np.tensordot(basis, coefficients[:, :, 1:], (1, 1)) @ jets[:, :, 1:]}
