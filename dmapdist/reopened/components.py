"""The groups of samples between which the chain never moves."""

from functools import partial

import numpy as np
import scipy.linalg
from scipy.spatial import KDTree

from dmapdist.arrays import Array
from dmapdist.reopened.session import Session
from dmapdist.runtime.tables import Derived, Table
from dmapdist.solvers.pieces import distinct_values, label_pieces


def find_components(session: Session) -> tuple[Table, int] | None:
    """Each sample's component and their number, or None if there is one. The pieces come first, then the islands.

    The result's unresolved rates must be 0 to rounding: see ``with_resolved_rates``.
    """
    fitted, count, labels = session.fitted, 1, None
    if fitted.unresolved.any():
        modes = Derived(partial(np.compress, fitted.unresolved, axis=1), session.table("eigenvector"))
        values = distinct_values(
            np.vstack(session.each(_kept_values, modes, *map(session.table, ("weight", "isolated"))))
        )
        if fitted.unresolved.all():
            pieces = label_pieces(values)
        else:
            # With every mode of rate 0, the pieces are the corners of a simplex. What lies between is a barrier.
            lifted = np.column_stack([np.ones(len(values)), values])
            values = values[scipy.linalg.qr(lifted.T, mode="r", pivoting=True)[1][: lifted.shape[1]]]
            pieces = np.arange(len(values))
        count, labels = int(pieces.max()) + 1, Derived(partial(_nearest, values, pieces), modes)
    if "island" in fitted.result:
        islands = session.table("island")
        labels = Derived(partial(_with_islands, count), islands, *([labels] if labels else []))
        count += int(max(session.each(np.max, islands)))
    return (labels, count) if labels and count > 1 else None


def _kept_values(modes: Array, weights: Array, isolated: Array) -> Array:
    return distinct_values(modes[((weights > 0) & (isolated == 0))[:, 0]])


def _nearest(values: Array, pieces: Array, modes: Array) -> Array:
    return pieces[KDTree(values).query(modes)[1], None]


def _with_islands(count: int, islands: Array, pieces: Array | int = 0) -> Array:
    return np.where(islands > 0, count - 1 + islands.astype(np.int64), pieces)
