"""Regress data on the modes, at each delay of the fit."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dmapdist.analysis.dynamics.series import require_fitted_rows
from dmapdist.analysis.dynamics.shift import with_constant
from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.prepare.repeating import repeat_recipe
from dmapdist.reopened.fitted import Fitted, Frame, Values
from dmapdist.reopened.session import Session
from dmapdist.runtime.tables import Derived, Stored, Table, runs_of, split_rows

_HARMONICS = 24
_CUTS = 360


class Moments(NamedTuple):
    """Under the stationary law."""

    means: Array
    """Of the modes."""
    gram: Array
    """Their covariances."""
    covariances: Array
    """(lag, mode, column), with the data."""
    variance: float
    """Of the data, summed over its lags and the columns that are not NaN."""

    def explained(self, mix: Array) -> float:
        """The share of the variance that these combinations of the modes explain together."""
        white = self.whitened(mix)
        return float(np.nansum(np.square(white.T @ self.covariances)) / self.variance) if self.variance > 0 else 0.0

    def explained_by_each(self) -> Array:
        return np.nansum(np.square(self.covariances), axis=(0, 2)) / np.diag(self.gram) / (self.variance or 1)

    def whitened(self, mix: Array) -> Array:
        """Orthonormal combinations with the same span."""
        variances, directions = np.linalg.eigh(mix.T @ self.gram @ mix)
        kept = variances > 1e-10 * variances[-1]
        return mix @ directions[:, kept] / np.sqrt(variances[kept])


class Dates(NamedTuple):
    """The input's rows that lie in some sample's window of delays."""

    frame: Frame
    places: Array
    """Of each sample's newest row among them."""
    labelled: bool
    """False for a result of format 1, which kept only the samples' labels."""


def lags_of(fitted: Fitted) -> Array:
    return np.arange(fitted.recipe.delays + 1) * fitted.recipe.lag


def open_dates(session: Session) -> Dates:
    fitted = session.fitted
    samples, span, lead_in = fitted.samples, int(lags_of(fitted)[-1]), fitted.recipe.lead_in
    if not span:
        return Dates(samples, np.arange(fitted.count), True)
    require_fitted_rows(session)
    places = np.arange(fitted.count) + span * (fitted.result["segment"].values + 1)
    size = int(places[-1]) + 1
    # Each row's own sample, or else the first that follows it.
    following = np.searchsorted(places, np.arange(size))
    behind = places[following] - np.arange(size)
    labels = {"segment": samples.labels["segment"][following]}
    labels["input_row"] = samples.labels["input_row"][following] - behind
    for name in lead_in.keys() & samples.labels.keys() - labels.keys():
        values = samples.labels[name].values[following]
        values[behind > 0] = lead_in[name].values
        labels[name] = xr.Variable(samples.dim, values, samples.labels[name].attrs)
    return Dates(Frame(samples.dim, size, labels), places, bool(lead_in))


def points_moments(session: Session) -> Moments:
    """Of the fit's own points. Their variance counts what ``pca`` left out."""
    recipe = session.fitted.recipe
    copies = 1 if recipe.reduced else recipe.delays + 1
    points = _unwrapped(session, session.table("points"), session.fitted.period, copies)
    found = _moments(session, points, session.fitted.features, None, np.zeros(1, int))
    by_lag = found.covariances[0].reshape(session.fitted.n_modes, copies, -1).transpose(1, 0, 2)
    if recipe.total_variance and recipe.variances is not None and recipe.variances.any():
        found = found._replace(variance=found.variance * recipe.total_variance / recipe.variances.sum())
    return found._replace(covariances=by_lag)


def data_moments(session: Session, lags: Array, storage_options: Any) -> tuple[Moments, Moments]:
    """Of the fit's points, and of its prepared input at these lags. They differ only for a wide field."""
    fitted, own = session.fitted, points_moments(session)
    if not (reduced := fitted.recipe.reduced):
        return own, own._replace(covariances=own.covariances[: len(lags)])
    if reduced["address"] is None:
        raise SettingsError(
            "This result holds only the distances of its wide input. Give that input again as field=, "
            "or fit from a path or URL, which the result can refer to."
        )
    require_fitted_rows(session)
    field = repeat_recipe(fitted.result, fitted.recipe, reduced["address"], storage_options, again=True)
    rows = [0, fitted.count // 2, fitted.count - 1]
    if field.count < fitted.count or not np.allclose(
        _steps(np.vstack([field.read(slice(row, row + 1))[0] for row in rows])),
        _steps(fitted.result["points"][rows].values),
        rtol=1e-3,
    ):
        raise InputError(f"The field at {reduced['address']} has changed since the fit.")
    values = field.delayed.source if field.delayed else field.values
    places = field.delayed.source_rows(slice(0, fitted.count)) if field.delayed else None
    return own, _moments(session, session.share(values), values.shape[1], places, lags)


def field_moments(session: Session, field: Any, lags: Array) -> tuple[Moments, Values]:
    """With lags, ``field`` needs the rows before each segment's first sample too."""
    fitted, places = session.fitted, None
    if len(lags) > 1:
        if isinstance(field, str):
            raise SettingsError(f"{field!r} is known only at the samples. For every lag, give the field or none.")
        frame, places, _ = open_dates(session)
        rows = xr.Dataset({"weight": (frame.dim, np.broadcast_to(1, frame.size))}, frame.labels)
        fitted = replace(fitted, result=rows)
    values = fitted.values(field, "field", most_dims=32)
    table: Table = session.share(values.array)
    if isinstance(field, str) and field == "points":
        table = _unwrapped(session, table, fitted.period, 1)
    elif isinstance(field, str) and field not in fitted.result.variables:
        table = _unwrapped(session, table, fitted.period[fitted.result["feature"].values == field], 1)
    return _moments(session, table, values.width, places, lags), values


def spread_over_lags(values: Array, places: Array, lags: Array, rows: slice) -> Array:
    """(row, lag, column): the values of the sample that has this row at this lag, or 0."""
    spread = np.zeros((rows.stop - rows.start, len(lags), values.shape[1]))
    for number, lag in enumerate(lags):
        inside = (places - lag >= rows.start) & (places - lag < rows.stop)
        spread[places[inside] - lag - rows.start, number] = values[inside]
    return spread


def _steps(points: Array) -> Array:
    return np.linalg.norm(np.diff(points.astype(np.float64), axis=0), axis=1)


def _moments(session: Session, table: Table, width: int, places: Array | None, lags: Array) -> Moments:
    fitted = session.fitted
    pieces = split_rows(fitted.count, width, session.runner.threads) if places is not None else session.pieces(width)
    shared = session.table("stationary"), session.table("eigenvector"), table
    where = None if places is None else session.share(places)
    parts = session.runner.run(
        _sum_up, [(run, *shared, where, lags) for run in runs_of(pieces, session.runner.threads)]
    )
    # Each run's sums are about a row of its own, so that a large mean costs no digits.
    gram, origin = np.sum([part[0] for part in parts], axis=0), parts[0][1]
    products, squares = 0.0, 0.0
    for own_gram, own_origin, own_products, own_squares in parts:
        moved = own_origin - origin
        squares += own_squares + moved * (2 * own_products[:, 0] + own_gram[0, 0] * moved).sum(axis=0)
        products = products + own_products + own_gram[0][:, None] * moved
    mass = gram[0, 0]
    means, centres = gram[0, 1:] / mass, np.asarray(products)[:, :1] / mass
    return Moments(
        means,
        gram[1:, 1:] / mass - np.outer(means, means),
        np.asarray(products)[:, 1:] / mass - means[:, None] * centres,
        float(np.nansum(squares / mass - np.square(centres).sum(axis=(0, 1)))),
    )


def _sum_up(
    pieces: list[slice], stationary: Table, vectors: Table, table: Table, where: Stored | None, lags: Array
) -> list[Any]:
    """Σ π b bᵀ with b = [1, φ], an origin, and about that Σ π b × data by lag and Σ π data²."""
    sums: list[Any] = [0.0, None, 0.0, 0.0]
    for piece in pieces:
        basis = with_constant(vectors[piece])
        weighted, rows = stationary[piece] * basis, piece
        sums[0] += weighted.T @ basis
        if where is None:
            spread = weighted[:, None]
        else:
            places = where[piece][:, 0].astype(int)
            rows = slice(int(places[0] - lags[-1]), int(places[-1]) + 1)
            spread = spread_over_lags(weighted, places, lags, rows)
        data, mass = table[rows], spread[:, :, 0].sum(axis=1)
        if sums[1] is None:
            sums[1] = np.nan_to_num(data[mass.argmax()])
        data = data - sums[1]
        data[mass == 0] = 0
        sums[2] += np.tensordot(spread, data, (0, 0))
        sums[3] += mass @ np.square(data, out=data)
    return sums


def _unwrapped(session: Session, table: Table, period: Array, copies: int) -> Table:
    """Each angle is cut where it is least likely, wherever the input wrapped it. Delayed copies share the cut."""
    columns = np.flatnonzero(period[: len(period) // copies] > 0)
    if not len(columns):
        return table
    waves = session.total(partial(_harmonics, columns, period[columns]), session.table("stationary"), table)
    orders = np.arange(1, _HARMONICS + 1)
    # The candidates turn with the data, and Fejér's weights keep the density from ringing.
    angles = np.angle(waves[0]) + np.linspace(0, 2 * np.pi, _CUTS, endpoint=False)[:, None]
    terms = (1 - orders / (_HARMONICS + 1))[:, None] * waves * np.exp(-1j * orders[:, None] * angles[:, None])
    cuts = np.zeros(len(period) // copies)
    cuts[columns] = np.take_along_axis(angles, terms.real.sum(axis=1).argmin(axis=0)[None], axis=0)[0] / (2 * np.pi)
    return Derived(partial(_cut, np.tile(cuts, copies) * period, period), table)


def _harmonics(columns: Array, period: Array, stationary: Array, points: Array) -> Array:
    first = np.exp(2j * np.pi * points[:, columns] / period)
    wave, sums = stationary * first, []
    for _ in range(_HARMONICS):
        sums.append(wave.sum(axis=0))
        wave *= first
    return np.array(sums)


def _cut(cuts: Array, period: Array, points: Array) -> Array:
    return np.where(period > 0, (points - cuts) % np.where(period > 0, period, 1), points)
