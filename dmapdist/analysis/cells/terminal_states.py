"""Terminal states: the ends of the branches that grow from a root.

In the coordinates φ/√(1 − μ), squared distances are the graph's resistances. On a tree these add up along paths, so
with the root at the origin, an inner product is the length that two cells' paths share. Unlike the peaks of
pseudotime, this is not misled by a few doublets that join two ends.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.analysis.cells.categories import Categories
from dmapdist.analysis.cells.neighbours import neighbour_modes
from dmapdist.analysis.cells.pseudotime import pseudotime
from dmapdist.arrays import Array, Rows
from dmapdist.checks import check_whole
from dmapdist.errors import InputError
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.resources import Resources
from dmapdist.results.schema import storable_name
from dmapdist.runtime.tables import Derived, Table

# The shape of the branches is a coarse feature, which this many cells show.
_SUBSAMPLE = 20_000
_MODES, _FEWEST_CELLS = 20, 50
_TIP_CELLS, _TIP_SHARE = 10, 0.002
# A branch's evidence is halved once the paths that it shares with other ends spread over this much of its length.
_LEAK = 0.05
# On generated trees, true branches mostly score over 0.6, and noise under 0.2.
_LEAST_EVIDENCE = 0.4
# A branch lies behind the root if it shares less of its path than this, and ends before this share of the latest time.
_BEHIND_SHARED, _BEHIND_TIME = 1 / 3, 0.4
_GOLDEN = (5**0.5 - 1) / 2


class _Branch(NamedTuple):
    evidence: float
    cells: Array
    """Its own, from the end backwards."""
    shared: float
    """The share of its path from the root that leads to another end too."""


def terminal_states(
    result: Result,
    root: Any,
    *,
    n_states: int | None = None,
    n_cells: int = 30,
    labels: Any = None,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """The ends of the branches that the chain reaches from ``root``, for ``fates``.

    Parameters
    ----------
    result, root
        As for ``pseudotime``.
    n_states
        How many ends to give. By default, all whose branch stands out from the noise.
    n_cells
        The most samples that stand for each end.
    labels
        A label per sample, or the name of one that the result keeps. Each end is then named after its commonest.
    output, overwrite, client, resources
        As for ``diffusion_map``.

    Returns
    -------
    xarray.Dataset
        A boolean mask for each end, latest first, by default called ``end_1``, ``end_2`` and so on. The coordinate
        ``pseudotime`` gives ``fates`` its direction.
    """
    fitted = Fitted.of(result, resources)
    check_whole("n_cells", n_cells, 1)
    if n_states is not None:
        check_whole("n_states", n_states, 1, _MODES)
    categories = None if labels is None else Categories.of(fitted, labels)
    times = pseudotime(fitted.result, root, client=client, resources=resources)
    rows, places = in_session(partial(_subsample, times.data), fitted, client, resources)
    ends = [rows[cells[:n_cells]] for cells in _find_ends(fitted, places, times.values[rows], n_states)]
    names = _names(fitted, ends, categories)

    def work(session: Session) -> xr.Dataset:
        specs = {name: Spec("belongs to this terminal state", {}, "1", bool) for name in names}
        specs["pseudotime"] = Spec(times.attrs["long_name"], {}, times.attrs["units"])
        pieces = session.pieces()
        answer = session.answer(fitted.samples, pieces, specs)
        make = partial(_rows, dict(zip(names, ends, strict=True)), session.share(times.data))
        answer.put(make, [(piece, piece) for piece in pieces])
        return answer.finish({}, {}).set_coords("pseudotime")[names]

    return in_session(work, fitted, client, resources, output, overwrite)


def _subsample(times: Array, session: Session) -> tuple[Array, Array]:
    """Rows that the root reaches, favouring rare states that carry a mode, and their points or else their modes."""
    vectors = session.table("eigenvector")
    claims = Derived(_claims, session.share(times), session.table("weight"), vectors)
    count = int(session.total(np.count_nonzero, claims))
    if count < _FEWEST_CELLS:
        raise InputError(f"The root reaches only {count} samples, and finding ends takes {_FEWEST_CELLS}.")
    factor = 1e100 if count <= _SUBSAMPLE else _SUBSAMPLE / session.total(np.sum, claims)
    places = session.table("points") if session.fitted.kernel.has_points else vectors
    parts = session.runner.run(_draw, [(claims, places, factor, piece) for piece in session.pieces()])
    rows, found = map(np.concatenate, zip(*parts, strict=True))
    return rows, found


def _claims(times: Array, weights: Array, modes: Array) -> Array:
    return (np.isfinite(times) & (weights > 0)) * (1 + np.square(modes).mean(axis=1, keepdims=True))


def _draw(claims: Table, places: Table, factor: float, piece: slice) -> tuple[Array, Array]:
    rows = np.arange(piece.start, piece.stop)
    chosen = rows * _GOLDEN % 1 < factor * claims[piece][:, 0]
    return rows[chosen], places[piece][chosen]


def _find_ends(fitted: Fitted, places: Array, times: Array, wanted: int | None) -> list[Array]:
    """Each end's cells, outermost first."""
    if fitted.kernel.has_points:
        fit = neighbour_modes(fitted, places, min(_MODES, len(places) // 5))
        modes, eigenvalues = fit["eigenvector"].values, fit["eigenvalue"].values
    else:
        modes, eigenvalues = places[:, ~fitted.unresolved], fitted.eigenvalues[~fitted.unresolved]
    if len(eigenvalues) < 3:
        raise InputError("Finding ends takes at least three modes whose rates are not zero. Fit more modes.")
    # In units of the quickest mode's time, and less that time: modes of noise are all about as quick as that one.
    relaxation = (1 - eigenvalues.min()) / np.maximum(1 - eigenvalues, 1e-9)
    size = max(_TIP_CELLS, round(_TIP_SHARE * len(places)))
    points = modes * np.sqrt(relaxation - 1)
    points -= points[np.argsort(times)[:size]].mean(axis=0)

    tips, is_behind = _farthest_tips(points, size), partial(_is_behind, times)
    while True:
        branches = _branches(points, tips)
        weakest = min(branches, key=lambda tip: branches[tip].evidence)
        if len(branches) > 1 and branches[weakest].evidence < (_LEAST_EVIDENCE if wanted is None else 1e-12):
            del tips[weakest]
        elif len(branches) > 1 and (behind := [tip for tip in branches if is_behind(branches[tip], size)]):
            del tips[behind[0]]
        elif wanted is not None and len(branches) > wanted:
            del tips[weakest]
        else:
            break
    if wanted is not None and len(branches) < wanted:
        raise InputError(f"n_states is {wanted}, but only {len(branches)} branches can be told apart.")
    return sorted((branch.cells for branch in branches.values()), key=lambda cells: -times[cells[:size]].mean())


def _farthest_tips(points: Array, size: int) -> dict[int, Array]:
    """Each is the mean of the cells that lie farthest off the paths to the earlier ones."""
    lengths, shared, tips = np.square(points).sum(axis=1), np.zeros(len(points)), {}
    for number in range(_MODES):
        along = points @ points[np.argmax(lengths - shared)]
        tips[number] = points[np.argsort(shared - along)[:size]].mean(axis=0)
        shared = np.maximum.reduce([shared, along, points @ tips[number]])
    return tips


def _branches(points: Array, tips: dict[int, Array]) -> dict[int, _Branch]:
    """The evidence is the time that a branch takes to empty: its length times the share of cells that it holds.

    Along a dead end, the path shared with other ends stays the same. Where it grows, cells only pass through.
    """
    along = np.column_stack([points @ np.array(list(tips.values())).T, np.zeros(len(points))])
    nearest, (shared, farthest) = along.argmax(axis=1), np.sort(along, axis=1)[:, -2:].T
    branches = {}
    for column, tip in enumerate(tips):
        cells = np.flatnonzero((nearest == column) & (farthest > shared))
        if not len(cells):
            branches[tip] = _Branch(0.0, cells, 1.0)
            continue
        own = farthest[cells] - shared[cells]
        fork = np.average(shared[cells], weights=own**2)
        spread = np.sqrt(np.average((shared[cells] - fork) ** 2, weights=own**2)) / own.max()
        evidence = own @ own / (own.max() * len(points)) / (1 + (spread / _LEAK) ** 2)
        outer = np.argsort(-own)[: np.count_nonzero(own > own.max() / 2)]
        branches[tip] = _Branch(evidence, cells[outer], fork / farthest[cells].max())
    return branches


def _is_behind(times: Array, branch: _Branch, size: int) -> bool:
    """A root is seldom the very first cell, and the short stub of progenitors behind it is no fate."""
    return branch.shared < _BEHIND_SHARED and times[branch.cells[:size]].mean() < _BEHIND_TIME * np.sort(times)[-size]


def _names(fitted: Fitted, ends: list[Array], categories: Categories | None) -> list[str]:
    stems = ["end"] * len(ends)
    if categories is not None:
        votes = [np.asarray(categories.codes[rows]) for rows in ends]
        stems = [str(categories.names[np.bincount(v[v >= 0]).argmax()]) if (v >= 0).any() else "end" for v in votes]
    series = pd.Series(stems)
    numbered = series + "_" + (series.groupby(series).cumcount() + 1).astype(str)
    taken = {"pseudotime", fitted.samples.dim, *fitted.samples.labels}
    names: list[str] = []
    for name in numbered.where(series.duplicated(keep=False) | (series == "end"), series):
        names.append(storable_name(name, {*taken, *names}))
    return names


def _rows(ends: dict[str, Array], times: Table, piece: slice) -> Rows:
    rows = np.arange(piece.start, piece.stop)
    return {name: np.isin(rows, cells) for name, cells in ends.items()} | {"pseudotime": times[piece]}
