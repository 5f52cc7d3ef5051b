"""Local linear regression on the modes: which of them are new directions, and the way back to the data."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from scipy.spatial import KDTree

from dmapdist.analysis.geometry.maps import Maps
from dmapdist.arrays import Array, Rows
from dmapdist.checks import check_whole
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Frame, Result
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.reopened.subsample import draw_subsample
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Derived, Table, split_rows

_JUDGED_SAMPLES = 3000
# Of a mode's norm. A harmonic with an equal rate mixes into a new direction, and leaves at least 0.71 to one of them.
_LEAST_NOVELTY = (0.65, 0.3)
_MOST_ANCHORS = 20_000
_MOST_ANCHOR_VALUES = 2**23
_VALUES_AT_ONCE = 2**20


def independent_modes(
    result: Result, n: int, *, client: Client = None, resources: Resources | None = None
) -> xr.DataArray:
    """The numbers of the first ``n`` modes that are not functions of the ones chosen before them.

    On a long strip the first few modes are all harmonics along it, and the direction across comes late.
    The coordinate ``novelty`` is the share of a mode's norm that the earlier choices fail to predict.
    """
    fitted = Fitted.of(result, resources)
    n = check_whole("n", n, 1, fitted.n_modes)

    def work(session: Session) -> list[Array]:
        return draw_subsample(session, session.table("eigenvector"), fitted.n_modes, _JUDGED_SAMPLES)

    weights, modes = in_session(work, fitted, client, resources)
    chosen, novelties = [0], [1.0]
    while len(chosen) < n:
        known = modes[:, chosen]
        neighbours = KDTree(known).query(known, min(_neighbour_count(len(chosen)), len(known) // 2) + 2)[1][:, 1:]
        shares = _local_linear(known[neighbours] - known[:, None])
        predicted = sum(share[:, None] * modes[rows] for share, rows in zip(shares.T, neighbours.T, strict=True))
        novelty = np.sqrt(weights @ (modes - predicted) ** 2 / (weights @ modes**2))
        novelty[chosen] = 0
        new = np.concatenate([np.flatnonzero(novelty > least) for least in _LEAST_NOVELTY])
        if not len(new):
            raise InputError(
                f"Only {len(chosen)} of these {fitted.n_modes} modes are independent: the others are functions of "
                f"modes {fitted.result['mode'].values[chosen].tolist()}. Fit more modes, or ask for fewer."
            )
        chosen.append(int(new[0]))
        novelties.append(min(float(novelty[new[0]]), 1.0))
    numbers, attributes = fitted.result["mode"].values[chosen], {"long_name": "mode number", "units": "1"}
    coords = {"mode": numbers, "novelty": ("mode", novelties, {"long_name": "unpredicted share", "units": "1"})}
    return xr.DataArray(numbers, coords, "mode", "independent_mode", attributes)


def inverse_transform(
    result: Result,
    coordinates: Any,
    *,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> Any:
    """The data that has the given values of φ, on the input's grid, with the fit's scaling and projection undone.

    ``coordinates`` is (point, mode): the first modes or, with a ``mode`` coordinate, those it names. Each point
    is a local linear fit to the samples nearest in those modes, so what they do not resolve is averaged out.
    Several variables give a Dataset. Anomalies stay anomalies, since the points have no date.
    """
    fitted = Fitted.of(result, resources)
    frame, array, columns = _coordinates(fitted, coordinates)
    if not fitted.kernel.has_points:
        raise SettingsError("A fit with a precomputed kernel has no points to map back to.")
    recipe, long_name = fitted.recipe, "point with the given coordinates"
    if recipe.reduced:  # a wide field's result has only the kept coordinates
        recipe, maps = (
            Recipe(),
            Maps({"points": Spec(long_name, {"feature": fitted.features}, "as in the input")}, {}, {}),
        )
    else:
        maps = Maps.of_input(fitted, "points", long_name)

    def work(session: Session) -> Any:
        modes = Derived(partial(np.take, indices=columns, axis=1), session.table("eigenvector"))
        points = session.table("points")
        size = max(min(_MOST_ANCHORS, _MOST_ANCHOR_VALUES // fitted.features), 100)
        _, anchors, places = draw_subsample(session, modes, len(columns), size, points)
        shared = session.share(array, "the coordinates"), session.share(anchors), session.share(places), len(anchors)
        pieces = split_rows(frame.size, max(fitted.features, len(columns), maps.width), session.runner.threads)
        answer = session.answer(frame, pieces, maps.specs)
        answer.put(partial(_points, recipe, maps, fitted.period, *shared), [(piece, piece) for piece in pieces])
        return maps.select(answer.finish(maps.labels, {}))

    return in_session(work, fitted, client, resources, output, overwrite)


def _coordinates(fitted: Fitted, given: Any) -> tuple[Frame, Any, Array]:
    if isinstance(given, xr.Dataset) and "eigenvector" in given:
        given = given["eigenvector"]
    if np.ndim(given) != 2 or not np.size(given):
        raise InputError(f"coordinates must be an array of (point, mode), not of the shape {np.shape(given)}.")
    given = given if isinstance(given, xr.DataArray) else xr.DataArray(given, dims=("sample", "mode"))
    given = given.transpose(..., "mode") if "mode" in given.dims else given
    known, dim = fitted.result.indexes["mode"], str(given.dims[0])
    columns = known.get_indexer(given.indexes["mode"]) if "mode" in given.indexes else np.arange(given.shape[1])
    if columns.min() < 0 or columns.max() >= len(known):
        raise InputError(f"coordinates has modes that the result, with {len(known)}, does not.")
    labels = {str(name): label for name, label in given.coords.variables.items() if label.dims == (dim,)}
    return Frame(dim, given.shape[0], labels), given.data, columns


def _neighbour_count(dimensions: int) -> int:
    return 16 + 2 * dimensions


def _local_linear(offsets: Array) -> Array:
    """From (point, neighbour, axis) offsets, each neighbour's share in a linear fit's value at offset 0."""
    mean = offsets.mean(axis=1, keepdims=True)
    centred = offsets - mean
    scatter = centred.transpose(0, 2, 1) @ centred
    # The ridge drops the directions in which neighbours hardly spread, and fades the slope far from them.
    ridge = 1e-5 * np.trace(scatter, axis1=1, axis2=2) + 1e-3 * np.square(mean).sum(axis=(1, 2)) + 1e-30
    slopes = np.linalg.solve(scatter + ridge[:, None, None] * np.eye(offsets.shape[2]), mean.transpose(0, 2, 1))
    return 1 / offsets.shape[1] - (centred @ slopes)[:, :, 0]


def _points(
    recipe: Recipe, maps: Maps, period: Array, queries: Table, anchors: Table, places: Table, count: int, piece: slice
) -> Rows:
    wanted, known, data = queries[piece], anchors[0:count], places[0:count]
    tree, nearest = KDTree(known), max(min(_neighbour_count(known.shape[1]) // 2, count), 2)
    step = max(_VALUES_AT_ONCE // (nearest * max(data.shape[1], known.shape[1])), 1)
    points, periodic = np.empty((len(wanted), data.shape[1])), period > 0
    for start in range(0, len(wanted), step):
        some = wanted[start : start + step]
        neighbours = tree.query(some, nearest)[1]
        first = data[neighbours[:, 0]]
        apart = data[neighbours] - first[:, None]
        apart[..., periodic] -= period[periodic] * np.round(apart[..., periodic] / period[periodic])
        points[start : start + step] = first + (_local_linear(known[neighbours] - some[:, None])[:, None] @ apart)[:, 0]
    return maps.split(recipe.undo(points))
