"""Koopman eigenfunctions in the basis of the modes: the coordinates in which the dynamics only turns and decays."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.analysis.dynamics.series import check_dynamics, clock
from dmapdist.analysis.dynamics.shift import find_processes, pair_sums, relaxation_times
from dmapdist.arrays import Array, Rows
from dmapdist.checks import check_whole
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.new_points import Interpolation, open_queries
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.reopened.smoothing import Smoothed
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Derived, Stored, Table


def koopman(
    result: Result,
    lag: int = 1,
    points: Any = None,
    *,
    dynamics: str | None = None,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """The processes of a time series, slowest to decay first, from its shift matrix at ``lag`` time steps.

    A process's eigenfunction g is expected to be g exp(2πi × frequency × t − t / timescale) a time t later.
    An oscillation is a pair of conjugate processes, with the positive frequency first. Frequencies are told apart
    only below half a cycle per lag.

    Parameters
    ----------
    points
        As for ``transform``, to get the eigenfunctions there instead of at the samples.
    dynamics
        ``"recorded"`` accepts a fit with ``kt=``, and describes the biased run.

    Returns
    -------
    xarray.Dataset
        By ``process``: ``frequency`` in cycles per unit of time (a day, for dates), ``timescale``, ``eigenvalue``,
        each mode's ``coefficient``, and by sample the ``eigenfunction``, of mean 0 and mean square 1.
    """
    fitted, lag = Fitted.of(result, resources), check_whole("lag", lag, 1)
    check_dynamics(fitted, dynamics)

    def work(session: Session) -> xr.Dataset:
        queries = None if points is None else open_queries(session, points)
        roots, coefficients, _ = find_processes(pair_sums(session, lag).whole)
        largest = coefficients[1 + np.abs(coefficients[1:]).argmax(axis=0), range(len(roots))]
        coefficients = (coefficients * np.abs(largest) / largest).astype(np.complex128)
        specs = {"eigenfunction": Spec("Koopman eigenfunction", {"process": len(roots)}, "1", np.complex128)}

        def combined(matrix: Array, processes: slice) -> Table:
            parts = np.ascontiguousarray(matrix[:, processes]).view(np.float64)
            return Derived(partial(_combine, session.share(parts)), session.table("eigenvector"))

        if queries is None:
            pieces = session.pieces(2 * len(roots))
            answer = session.answer(fitted.samples, pieces, specs)
            answer.put(partial(_at_samples, combined(coefficients, slice(None))), [(piece, piece) for piece in pieces])
        else:
            interpolation = Interpolation(session, queries, len(roots), per_column=2)
            answer = interpolation.answer(specs)
            before = np.vstack([coefficients[0], fitted.inverse_step @ coefficients[1:]])
            interpolation.fill(
                answer, partial(combined, before), _at_points,
                at_samples=partial(combined, coefficients), magnified=1 / np.abs(fitted.eigenvalues).min(),
            )  # fmt: skip

        step, units = clock(fitted)
        frequencies, per = np.angle(roots) / (2 * np.pi * lag * step), f"1/{units}" if units else ""
        described = {
            "frequency": _by_process(frequencies, "cycles per unit of time", per),
            "timescale": _by_process(relaxation_times(roots, lag * step), "time to decay by the factor e", units),
            "eigenvalue": _by_process(roots, "eigenvalue of the shift matrix"),
            "coefficient": xr.Variable(("mode", "process"), coefficients[1:], {"long_name": "share of the mode"}),
        }
        labels = fitted.labels("mode") | {"process": _by_process(np.arange(1, len(roots) + 1), "process number")}
        found = answer.finish(labels | described, {"lag": lag}).reset_coords(list(described))
        return found.assign({name: found[name].load() for name in described})

    return in_session(work, fitted, client, resources, output, overwrite)


def _by_process(values: Array, long_name: str, units: str = "1") -> xr.Variable:
    return xr.Variable("process", values, {"long_name": long_name, "units": units})


def _combine(coefficients: Stored, vectors: Array) -> Array:
    matrix = coefficients[0 : coefficients.shape[0]]
    return matrix[0] + vectors @ matrix[1:]


def _at_samples(table: Table, piece: slice) -> Rows:
    return {"eigenfunction": table[piece].view(np.complex128)}


def _at_points(_piece: slice, _columns: slice, smoothed: Smoothed) -> Rows:
    return {"eigenfunction": np.ascontiguousarray(smoothed.values).view(np.complex128)}
