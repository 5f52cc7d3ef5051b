"""The samples to look at for each state: those nearest its densest place."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.checks import check_whole
from dmapdist.errors import InputError
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.session import Client, Session, in_session
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Stored, Table

_SAMPLED = 1024
_TRIED = 128
_CORE = 0.2
"""A state's densest place is the centre of the smallest ball with this share of its weight."""
_SHIFTS = 20
_MOST_STATES = 1000


def representatives(
    result: Result, states: Any, n: int = 1, *, client: Client = None, resources: Resources | None = None
) -> xr.Dataset:
    """Where to find the ``n`` most typical samples of each state: those nearest its minimum of free energy.

    ``states`` is what ``cluster`` gave, a whole number per sample (negative for none), or a mask for one state.

    Returns
    -------
    xarray.Dataset
        By ``state`` and ``rank``: ``file``, the input's number, and ``frame``, the row in it, both from 0; ``path``,
        where it is known; and ``row``, the place in the result. They are −1 where a state has too few samples.
    """
    fitted, n = Fitted.of(result, resources), check_whole("n", n, 1)
    given = fitted.values(states["label"] if isinstance(states, xr.Dataset) else states, "states", most_dims=1).array

    def work(session: Session) -> tuple[list[int], Array]:
        if "frame" not in fitted.result.coords:  # it then follows from the row
            session.require_whole(in_order=True)
        places = session.table("points" if fitted.features else "eigenvector")
        period = fitted.period if fitted.features else np.zeros(0)
        tables = session.share(given), session.table("stationary"), places, given.dtype == bool

        def least(key: Any, count: int) -> dict[int, Array]:
            calls = [(key, count, piece, *tables) for piece in session.pieces()]
            return _least_by_state(np.vstack(session.runner.run(_candidates, calls)), count)

        centres = {state: _densest(period, found) for state, found in least(_priorities, _SAMPLED + 1).items()}
        rows = np.full((len(centres), n), -1)
        for number, found in enumerate(least(partial(_distances, period, centres), n).values()):
            rows[number, : len(found)] = found[:, 2]
        return list(centres), rows

    numbers, rows = in_session(work, fitted, client, resources)
    if not numbers:
        raise InputError("No sample with weight is in any state.")
    variables = {name: (("state", "rank"), values) for name, values in _whereabouts(fitted, rows).items()}
    return xr.Dataset(variables, {"state": numbers, "rank": np.arange(1, n + 1)})


def _candidates(key: Any, count: int, piece: slice, states: Table, weights: Table, places: Stored, mask: bool) -> Array:
    """Records of state, key, row, weight and place, for the least keys of each state."""
    labels, masses = states[piece][:, 0], weights[piece][:, 0]
    kept = np.flatnonzero((labels >= mask) & (masses > 0))
    labels, points, found = labels[kept], places[piece], [np.empty((0, 4 + places.shape[1]))]
    present = np.unique(labels)
    if len(present) > _MOST_STATES or (present % 1).any():
        raise InputError(f"states must be whole numbers, and at most {_MOST_STATES:,} different ones.")
    for state in present:
        own = kept[labels == state]
        keys = key(int(state), piece.start + own, masses[own], points[own])
        best = np.flatnonzero(keys <= np.partition(keys, min(count, len(keys)) - 1)[:count].max())
        best = best[np.argsort(keys[best], kind="stable")[:count]]
        own = own[best]
        found.append(
            np.column_stack([np.full(len(own), state), keys[best], piece.start + own, masses[own], points[own]])
        )
    return np.vstack(found)


def _least_by_state(records: Array, count: int) -> dict[int, Array]:
    records = records[np.lexsort((records[:, 1], records[:, 0]))]
    return {int(state): records[records[:, 0] == state][:count] for state in np.unique(records[:, 0])}


def _priorities(_state: int, rows: Array, weights: Array, _points: Array) -> Array:
    """The least are a sample by weight. The golden ratio spreads it evenly, however the rows are split."""
    return np.modf((rows + 1) * ((5**0.5 - 1) / 2))[0] / weights


def _distances(period: Array, centres: dict[int, Array], state: int, _rows: Array, _weights: Array, x: Array) -> Array:
    return np.square(_apart(period, x, centres[state])).sum(axis=1)


def _apart(period: Array, points: Array, centre: Array) -> Array:
    apart = points - centre
    for axis in np.flatnonzero(period):
        apart[:, axis] -= period[axis] * np.rint(apart[:, axis] / period[axis])
    return apart


def _densest(period: Array, records: Array) -> Array:
    """By mean shift, from the best of some samples. A state's mean may lie where it has no samples at all."""
    # A sample that was drawn with a chance below 1 stands for the others too.
    least = 1 / records[_SAMPLED, 1] if len(records) > _SAMPLED else 0
    weights, points = np.maximum(records[:_SAMPLED, 3], least), records[:_SAMPLED, 4:]

    def core(centre: Array) -> float:
        squares = np.square(_apart(period, points, centre)).sum(axis=1)
        return float(np.quantile(squares, _CORE, weights=weights, method="inverted_cdf"))

    centre = min(points[:_TRIED], key=core)
    width = core(centre)
    for _ in range(_SHIFTS if width else 0):
        apart = _apart(period, points, centre)
        centre = centre + np.average(apart, 0, weights * np.exp(-np.square(apart).sum(axis=1) / (4 * width)))
    return centre


def _whereabouts(fitted: Fitted, rows: Array) -> dict[str, Array]:
    labels, found = fitted.labels(fitted.samples.dim), np.maximum(rows, 0).ravel()
    files = labels.get("file")
    files = files if files is not None and files.dtype.kind == "i" else None
    numbers = np.zeros_like(found) if files is None else files[found].values
    if "frame" in labels:
        frames = labels["frame"][found].values
    else:
        inputs = labels.get("input_row")
        firsts = 0 if files is None else np.searchsorted(files.values, numbers)
        # With delays, a file's first sample comes after that many of its rows.
        skipped = fitted.recipe.delays * fitted.recipe.lag
        starts = firsts if inputs is None or files is None else inputs[firsts].values - skipped
        frames = (found if inputs is None else inputs[found].values) - starts
    places = {"file": numbers, "frame": frames, "row": found}
    places = {name: np.where(rows < 0, -1, values.reshape(rows.shape)) for name, values in places.items()}
    if files is not None and "names" in files.attrs:
        places["path"] = np.array([*files.attrs["names"], ""], object)[places["file"]]
    return places
