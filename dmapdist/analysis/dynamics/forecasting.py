"""The diffusion forecast (Berry, Giannakis and Harlim, 2015): a time series' own dynamics in the basis of the modes."""

from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import xarray as xr

from dmapdist.analysis.kinetics.free_energy import bin_edges
from dmapdist.arrays import Array, Rows
from dmapdist.checks import check_whole
from dmapdist.errors import InputError
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.new_points import Interpolation, open_queries
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.reopened.smoothing import Smoothed
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Derived, Stored, Table, runs_of


def forecast(
    result: Result,
    observable: Any,
    start: Any,
    steps: int,
    *,
    bins: Any = None,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """The distribution of an observable 1 to ``steps`` time steps after each of the points ``start``.

    The result's rows must be in time order, and it usually needs hundreds of modes.

    Parameters
    ----------
    observable
        One value per sample, or the name of a feature.
    start
        Points, as for ``transform``. With delays, each forecast starts from its window's newest row.
    bins
        A number of bins for the observable, or their edges, to get the forecast's density too.

    Returns
    -------
    xarray.Dataset
        ``mean`` and ``std`` by sample and lead, ``isolated`` for starts far from the data, and with ``bins``,
        ``density`` by sample, lead and bin.
    """
    fitted, steps = Fitted.of(result, resources), check_whole("steps", steps, 1)
    values = fitted.values(observable, "observable")
    if values.width > 1:
        raise InputError(f"observable must have one value per sample, not {values.width}. Forecast each in turn.")

    def work(session: Session) -> xr.Dataset:
        queries, table = open_queries(session, start), session.share(values.array, "the observable")
        edges = np.zeros(1) if bins is None else bin_edges(session, [table], 1, [bins])[0]
        # Centred, or the variance would be lost in the square of a large mean.
        centre = float(session.total(np.vdot, session.table("stationary"), table))
        tables = session.table("stationary"), session.table("eigenvector"), table
        moments = session.total(partial(_project, centre, edges), *tables, width=len(edges))
        shift, futures = shift_matrix(session, 1), []
        for _ in range(steps):
            futures.append(moments := shift @ moments)
        coefficients = np.stack(futures, axis=1)

        units, sizes = str(values.attrs.get("units", "as in the observable")), {"lead": steps}
        specs = {
            "mean": Spec("forecast mean", sizes, units),
            "std": Spec("forecast standard deviation", sizes, units),
            "isolated": Spec("the start is beyond the kernel's reach of the samples", {}, "1", bool),
        }
        leads, time_step, time_units = np.arange(1, steps + 1), *_clock(fitted)
        labels = {
            "lead": xr.Variable("lead", leads, {"long_name": "time steps ahead", "units": "1"}),
            "lead_time": xr.Variable("lead", leads * time_step, {"long_name": "time ahead", "units": time_units}),
        }
        if bins is not None:
            specs["density"] = Spec("forecast density", sizes | {"bin": len(edges) - 1}, f"1/({units})")
            labels["bin"] = xr.Variable("bin", (edges[1:] + edges[:-1]) / 2, {"long_name": "centre", "units": units})
        per_lead = coefficients.shape[2]
        interpolation = Interpolation(session, queries, steps, per_column=per_lead)
        answer = interpolation.answer(specs)

        def expectations(factors: Array, leads: slice) -> Table:
            flat = factors[:, None] * coefficients[:, leads].reshape(len(coefficients), -1)
            return Derived(partial(_expand, session.share(flat)), session.table("eigenvector"))

        # One step of P from a point widens it by ε. 2P − P² damps the finest modes as well, and does not.
        eigenvalues = np.append(1, fitted.eigenvalues)
        before, after = (partial(expectations, (2 - eigenvalues) * eigenvalues**power) for power in (0, 1))
        interpolation.fill(answer, before, partial(_rows, centre, edges), at_samples=after)
        return answer.finish(labels, {})

    return in_session(work, fitted, client, resources, output, overwrite)


def shift_matrix(session: Session, lag: int) -> Array:
    """Takes a function's coefficients in [1, φ] to those of its expectation ``lag`` steps later.

    It is fitted by least squares over the pairs, so that it stays unbiased when trajectories are short.
    """
    fitted = session.fitted
    segments = session.table("segment") if "segment" in fitted.result.variables else None
    shared = session.table("eigenvector"), session.table("stationary"), segments, lag
    runs = runs_of(session.pieces(), session.runner.threads)
    now, later = np.sum(session.runner.run(_pair_sums, [(run, *shared) for run in runs]), axis=0)
    if not now[0, 0]:
        raise InputError(f"No two samples of one trajectory are {lag:,} time steps apart.")
    return scipy.linalg.pinvh(now, rtol=1e-6) @ later


def _clock(fitted: Fitted) -> tuple[float, str]:
    return float(fitted.result.attrs.get("time_step", 1)), str(fitted.result.attrs.get("time_units", "steps"))


def _basis(vectors: Array) -> Array:
    return np.hstack([np.ones((len(vectors), 1)), vectors])


def _pair_sums(pieces: list[slice], vectors: Stored, stationary: Table, segments: Table | None, lag: int) -> Array:
    count, n_modes = vectors.shape
    sums = np.zeros((2, n_modes + 1, n_modes + 1))
    for piece in pieces:
        first = slice(piece.start, min(piece.stop, count - lag))
        if (pairs := first.stop - first.start) <= 0:
            break
        second = slice(first.start + lag, first.stop + lag)
        roots = np.sqrt(stationary[first] * (1 if segments is None else segments[first] == segments[second]))
        both = vectors[first.start : second.stop] if lag < pairs else np.vstack([vectors[first], vectors[second]])
        now, later = _basis(both[:pairs]), _basis(both[-pairs:])
        now *= roots
        later *= roots
        sums += [now.T @ now, now.T @ later]
    return sums


def _project(centre: float, edges: Array, stationary: Array, vectors: Array, values: Array) -> Array:
    """The coefficients of the centred observable, of its square, and of each bin's indicator."""
    inside = (values >= edges[:-1]) & (
        values < np.append(edges[1:-1], np.nextafter(edges[-1], np.inf))[: len(edges) - 1]
    )
    columns = stationary * np.hstack([values - centre, (values - centre) ** 2, inside])
    return np.vstack([columns.sum(axis=0), vectors.T @ columns])


def _expand(coefficients: Stored, vectors: Array) -> Array:
    matrix = coefficients[0 : coefficients.shape[0]]
    return matrix[0] + vectors @ matrix[1:]


def _rows(centre: float, edges: Array, _piece: slice, leads: slice, smoothed: Smoothed) -> Rows:
    moments = smoothed.values.reshape(len(smoothed.values), leads.stop - leads.start, -1)
    mean, square, shares = moments[..., 0], moments[..., 1], moments[..., 2:]
    rows = {"mean": centre + mean, "std": np.sqrt(np.maximum(square - mean**2, 0)), "isolated": smoothed.isolated}
    if len(edges) > 1:
        # A finite basis rings below zero. Clipping that keeps the total, which is below 1 if the bins miss some.
        clipped, total = np.maximum(shares, 0), np.clip(shares.sum(axis=2, keepdims=True), 0, 1)
        rows["density"] = clipped * total / clipped.sum(axis=2, keepdims=True).clip(1e-300) / np.diff(edges)
    return rows
