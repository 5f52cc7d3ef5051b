"""Forecasts of an observable, whose method and spread are chosen by validation on the training period."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.special import ndtr

from dmapdist.analysis.dynamics.forecasts.library import Library, Lookup, Starts, open_library
from dmapdist.analysis.dynamics.forecasts.predictors import Lead, Mixture, project_on_modes
from dmapdist.analysis.dynamics.forecasts.spread import Spread
from dmapdist.analysis.dynamics.series import check_dynamics, clock
from dmapdist.analysis.kinetics.free_energy import bin_edges
from dmapdist.arrays import LARGEST_VALUE, Array, Rows
from dmapdist.checks import check_whole
from dmapdist.errors import InputError, SettingsError
from dmapdist.progress import stage
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.new_points import Interpolation, open_queries
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.reopened.smoothing import Smoothed
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Stored, Table, split_columns
from dmapdist.storage.scratch import Scratch

_OUTCOMES_AT_ONCE = 2**22
_STARTS_AT_ONCE = 4096
_FLOAT = np.dtype(np.float64)


def forecast(
    result: Result,
    observable: Any,
    start: Any,
    steps: int,
    *,
    bins: Any = None,
    dynamics: str | None = None,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """The distribution of an observable 1 to ``steps`` time steps after each of the points ``start``.

    The result's rows must be in time order. At each lead, the shift matrix, ridge regressions on the points and the
    modes, and the nearest analogs are mixed as does best on held-out blocks of those rows. The spread comes from
    the errors there.

    Parameters
    ----------
    observable
        One value or a field per sample, or the name of a feature. Cells that are always missing stay missing.
    start
        Points, as for ``transform``. With delays, each forecast starts from its window's newest row.
    bins
        A number of bins for a single observable, or their edges, to get the forecast's density too.
    dynamics
        ``"recorded"`` accepts a fit with ``kt=``, and forecasts the biased run.

    Returns
    -------
    xarray.Dataset
        ``mean`` and ``std`` by sample, lead and the field's dimensions, ``isolated`` for starts far from the data,
        and with ``bins``, ``density`` by sample, lead and bin.
    """
    fitted, steps = Fitted.of(result, resources), check_whole("steps", steps, 1)
    check_dynamics(fitted, dynamics)
    values = fitted.values(observable, "observable", most_dims=32)
    # A table of one column is a single observable, unless its other dimensions are a field's.
    values = values._replace(array=values.array[:, 0], dims=(), labels={}) if values.array.shape[1:] == (1,) else values
    if bins is not None and values.dims:
        raise SettingsError(f"bins needs one value per sample, and the observable has {values.width:,}.")

    def work(session: Session) -> xr.Dataset:
        queries, table = open_queries(session, start), session.share(values.array)
        if taken := set(values.dims) & {"lead", queries.frame.dim}:
            raise InputError(f"observable has a dimension called {taken.pop()!r}. Rename it.")
        edges = None if bins is None else bin_edges(session, [Stored(table.array, "the observable")], 1, [bins])[0]
        units, sizes = str(values.attrs.get("units", "as in the observable")), {"lead": steps} | values.sizes
        specs = {
            "mean": Spec("forecast mean", sizes, units),
            "std": Spec("forecast standard deviation", sizes, units),
            "isolated": Spec("the start is beyond the kernel's reach of the samples", {}, "1", bool),
        }
        leads, time_step, time_units = np.arange(1, steps + 1), *clock(fitted)
        labels = values.labels | {
            "lead": xr.Variable("lead", leads, {"long_name": "time steps ahead", "units": "1"}),
            "lead_time": xr.Variable("lead", leads * time_step, {"long_name": "time ahead", "units": time_units}),
        }
        if edges is not None:
            specs["density"] = Spec("forecast density", sizes | {"bin": len(edges) - 1}, f"1/({units})")
            labels["bin"] = xr.Variable("bin", (edges[1:] + edges[:-1]) / 2, {"long_name": "centre", "units": units})

        width = steps * (2 * values.width + (0 if edges is None else len(edges) - 1))
        interpolation = Interpolation(session, queries, 1, wide=width)
        answer, scratch = session.answer(queries.frame, interpolation.pieces, specs), session.scratch
        batches = _forecast_batches(session, scratch, table, queries.table, interpolation.pieces, steps, edges)
        answer.put(partial(_rows, scratch, batches, steps, edges), [(piece, piece) for piece in interpolation.pieces])
        interpolation.fill(answer, lambda _: session.table("weight"), _isolated)
        return answer.finish(labels, {})

    return in_session(work, fitted, client, resources, output, overwrite, values.width)


class _Model(NamedTuple):
    """Of one lead and some columns, from which their means were taken."""

    later: Array
    mean: Mixture
    spread: Spread
    density: tuple[Mixture, float] | None
    """With the share of a normal distribution."""


class _Outcomes(NamedTuple):
    values: Array
    """(row, column), less ``centre``."""
    centre: Array
    """NaN for a column that is always missing."""
    paths: Array
    """As the library's, among these rows."""


def _forecast_batches(
    session: Session, scratch: Scratch, table: Stored, starts: Table, pieces: list[slice],
    steps: int, edges: Array | None,
) -> list[slice]:  # fmt: skip
    """Leaves the forecasts in scratch space, by piece of the starts and batch of the observable's columns."""
    runner, width = session.runner, table.shape[1]
    library, sources = open_library(session, steps), session.pieces(width)
    counts = runner.run(_stage_outcomes, [(library, table, piece, scratch) for piece in sources])
    lookup, states = runner.task(_lookup, library), runner.fetch(_count_states, library)
    batches = split_columns(width, _OUTCOMES_AT_ONCE / (states * steps))
    groups = np.array_split(np.arange(1, steps + 1), min(runner.threads, steps))
    with stage("forecast") as progress:
        for columns in batches:
            outcomes = runner.task(_load_outcomes, library, scratch, sources, counts, columns)
            models = runner.map(_train, [(library, outcomes, leads, edges) for leads in groups])
            runner.run(_predict, [(lookup, outcomes, models, edges, starts, p, scratch, columns) for p in pieces])
            progress.advance(columns.stop / width)
    return batches


def _lookup(library: Library) -> Lookup:
    return library.lookup


def _count_states(library: Library) -> int:
    return len(library.paths)


def _stage_outcomes(library: Library, table: Table, piece: slice, scratch: Scratch) -> int:
    """By column, so that a wide field is read once."""
    rows = np.unique(library.paths[(library.paths >= piece.start) & (library.paths < piece.stop)])
    scratch.write(f"outcomes-{piece.start}", table[piece][rows - piece.start].T)
    return len(rows)


def _load_outcomes(
    library: Library, scratch: Scratch, pieces: list[slice], counts: list[int], columns: slice
) -> _Outcomes:
    parts = [
        scratch.read(f"outcomes-{piece.start}", _FLOAT, columns.start * count, columns.stop * count)
        for piece, count in zip(pieces, counts, strict=True)
    ]
    values = np.vstack([part.reshape(columns.stop - columns.start, -1).T for part in parts])
    rows, paths = np.unique(library.paths, return_inverse=True)
    absent = np.isnan(values).all(axis=0)
    if len(wrong := np.argwhere(~(np.abs(values) <= LARGEST_VALUE) & ~absent)):
        row, column = wrong[0]
        raise InputError(
            f"Row {rows[row]} of the observable has the value {values[row, column]} in column "
            f"{columns.start + column}. Values must be finite, unless their column is always missing."
        )
    centre = values.mean(axis=0)
    return _Outcomes(np.where(absent, 0, values - centre), centre, paths.reshape(library.paths.shape))


def _train(library: Library, outcomes: _Outcomes, leads: Array, edges: Array | None) -> list[_Model]:
    now, starts, models = outcomes.values[outcomes.paths[:, 0]], library.held_out, []
    edges, width = None if edges is None else edges - outcomes.centre, now.shape[1]
    shifted = project_on_modes(library, now if edges is None else np.hstack([now, _inside(now, edges)]))
    for number in range(1, leads[-1] + 1):
        shifted = library.shifts @ shifted
        if number < leads[0]:
            continue
        lead, later = Lead(library, number), outcomes.values[outcomes.paths[:, number]]
        mixture, mean = lead.mix(later, shifted[:, :, :width])
        spread, density = Spread.fit(library, lead, later, mean), None
        if edges is not None:
            normal = _normal_shares(mean, spread(starts, later, mean), edges)
            density = lead.mix_together(_inside(later, edges), shifted[:, :, width:], normal)
        models.append(_Model(later, mixture, spread, density))
    return models


def _predict(
    lookup: Lookup, outcomes: _Outcomes, models: list[list[_Model]], edges: Array | None,
    table: Table, piece: slice, scratch: Scratch, columns: slice,
) -> None:  # fmt: skip
    points, found = table[piece], []
    for first in range(0, len(points), _STARTS_AT_ONCE):
        starts = lookup(points[first : first + _STARTS_AT_ONCE])
        found.append(np.stack([_evaluate(one, starts, outcomes.centre, edges) for some in models for one in some], 1))
    scratch.write(f"forecasts-{piece.start}-{columns.start}", np.concatenate(found))


def _evaluate(model: _Model, starts: Starts, centre: Array, edges: Array | None) -> Array:
    """Means, standard deviations and any densities, side by side."""
    mean = model.mean(starts, model.later)
    std = model.spread(starts, model.later, mean)
    found = [centre + mean, std + 0 * centre]
    if edges is not None and model.density is not None:
        mixture, normal = model.density
        shares = mixture(starts, _inside(model.later, edges - centre))
        shares += normal * _normal_shares(mean, std, edges - centre)
        # A finite basis rings below zero. Clipping that keeps the total, which is below 1 if the bins miss some.
        clipped, total = np.maximum(shares, 0), np.clip(shares.sum(axis=1, keepdims=True), 0, 1)
        found.append(clipped * total / clipped.sum(axis=1, keepdims=True).clip(1e-300) / np.diff(edges))
    return np.hstack(found)


def _inside(values: Array, edges: Array) -> Array:
    return np.diff(np.hstack([values < edges[:-1], values <= edges[-1]]).astype(np.float64), axis=1)


def _normal_shares(mean: Array, std: Array, edges: Array) -> Array:
    return np.diff(ndtr((edges - mean) / std), axis=1)


def _rows(scratch: Scratch, batches: list[slice], steps: int, edges: Array | None, piece: slice) -> Rows:
    count, bins, parts = piece.stop - piece.start, 0 if edges is None else len(edges) - 1, []
    for columns in batches:
        width = columns.stop - columns.start
        flat = scratch.read(f"forecasts-{piece.start}-{columns.start}", _FLOAT, 0, count * steps * (2 * width + bins))
        parts.append(np.split(flat.reshape(count, steps, -1), [width, 2 * width], axis=2))
    rows = dict(zip(("mean", "std", "density"), map(np.dstack, zip(*parts, strict=True)), strict=True))
    return {name: values for name, values in rows.items() if values.size}


def _isolated(_piece: slice, _columns: slice, smoothed: Smoothed) -> Rows:
    return {"isolated": smoothed.isolated}
