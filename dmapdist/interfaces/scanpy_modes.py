"""The columns and weights in which scanpy's pseudotime, which sees only the first few, measures what ours does."""

import math
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.reopened.components import find_components
from dmapdist.reopened.fitted import Fitted
from dmapdist.reopened.refitting import refit, with_resolved_rates, with_smooth_modes
from dmapdist.reopened.session import Client, Session, in_session
from dmapdist.resources import Resources

_SEEN_BY_SCANPY = 9
_SEPARATING_COLUMNS = 4
# In standard deviations: a mode that reaches this far is that of a few cells, and counts as if it reached the second.
_NARROW, _USUAL = 5.0, 3.0


class Columns(NamedTuple):
    modes: Array
    weights: Array
    """Of each column's differences in the pseudotime."""
    pieces: Array
    """Each sample's connected component."""


def scanpy_columns(fitted: Fitted, client: Client, resources: Resources | None) -> Columns:
    """The result's own modes, unless those only tell pieces apart. Then all pieces' own modes share the columns."""
    width, pieces = fitted.n_modes, np.zeros(fitted.count, int)
    if fitted.unresolved.any() or "island" in fitted.result:
        fitted = with_resolved_rates(fitted, client, resources)
        pieces = in_session(_pieces, fitted, client, resources)
    if not (fitted.unresolved.any() and pieces.any()):
        return Columns(*_connected(fitted, width, client, resources), pieces)
    scaled, weights = np.zeros((fitted.count, width)), np.full(width, 1e-12)
    for number in np.unique(pieces):
        rows = np.flatnonzero(pieces == number)
        if piece := refit(fitted, width, client, resources, rows):
            modes, own = _connected(piece, width, client, resources)
            scaled[rows, : len(own)] = modes * own
            weights[: len(own)] = np.maximum(weights[: len(own)], own)
    # Farther apart than any two cells of one piece, in case the AnnData's own graph joins them.
    spacing = 2 * np.linalg.norm(np.ptp(scaled, axis=0)) / weights[0]
    modes, places = scaled / weights, np.column_stack([pieces, pieces % math.isqrt(pieces.max() + 3)])
    modes[:, :2] += spacing * places[:, :width]
    return Columns(modes, weights, pieces)


def _pieces(session: Session) -> Array:
    found = find_components(session)
    return np.concatenate(session.each(np.ravel, found[0])) if found else np.zeros(session.fitted.count, int)


def _connected(fitted: Fitted, width: int, client: Client, resources: Resources | None) -> tuple[Array, Array]:
    crowded = fitted.separating > _SEPARATING_COLUMNS and width > _SEPARATING_COLUMNS
    if crowded:
        fitted = with_smooth_modes(fitted, width - _SEPARATING_COLUMNS, client, resources)
    modes, first = fitted.result["eigenvector"].values, fitted.separating
    weights = fitted.eigenvalues / np.maximum(1 - fitted.eigenvalues, 1e-12)
    weights[first:] *= _damping(modes, weights)[first:]
    if not crowded:
        return modes, weights
    # Sums of the modes that tell groups apart still do so, and leave room for those that order the cells.
    adding = np.eye(_SEPARATING_COLUMNS)[np.arange(first) % _SEPARATING_COLUMNS] * weights[:first, None]
    sizes = np.linalg.norm(adding, axis=0)
    modes = np.hstack([modes[:, :first] @ (adding / sizes), modes[:, first:]])
    return modes[:, :width], np.append(sizes, weights[first:])[:width]


def _damping(modes: Array, weights: Array) -> Array:
    """Factors for the weights, which are 1 unless a few cells would take the place of a branch.

    scanpy splits the cells between the two that are farthest apart and the one farthest from both. If that is the tip
    of a small lobe, its group comes out empty, and scanpy fails.
    """
    places = (modes * weights)[:, :_SEEN_BY_SCANPY]

    def distances(cell: np.intp) -> Array:
        return np.linalg.norm(places - places[cell], axis=1)

    from_first = distances(np.linalg.norm(places, axis=1).argmax())
    third = (from_first + distances(from_first.argmax())).argmax()
    largest = np.abs(modes).max(axis=0)
    on_lobe = np.abs(modes[third, :_SEEN_BY_SCANPY]).max() > _NARROW
    return np.minimum(_USUAL / largest, 1) if on_lobe else np.ones(len(largest))
