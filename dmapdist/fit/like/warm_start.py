"""Start the solvers from an earlier result whose samples are the first rows of the input."""

from collections.abc import Callable
from functools import partial

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.like.reference import Reference
from dmapdist.inputs.points import Points
from dmapdist.progress import log
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.reordering import load_rows
from dmapdist.runtime.shuffle import Layout
from dmapdist.solvers.lanczos import Eigenproblem, block_width
from dmapdist.solvers.space import Product
from dmapdist.storage.scratch import Scratch

_ROWS_COMPARED = 64


class WarmStart:
    """Serves the first solve of each kind. Later ones go on from their predecessors."""

    def __init__(self, reference: Reference, n_modes: int) -> None:
        self._reference: Reference | None = reference
        self._modes = min(reference.result.sizes["mode"], block_width(n_modes))
        self._columns: Parts | None = None

    def scaling(
        self, layout: Layout, scratch: Scratch, pieces: list[slice], kernel: Product, weights: Parts
    ) -> Parts | None:
        """The earlier u. One product carries it and φ over to the new samples."""
        reference, self._reference, space = self._reference, None, layout.space
        if reference is None:
            return None
        row_type = np.dtype((np.float64, (2 + self._modes,)))
        readers: list[Callable[[], Array]] = []
        for piece in pieces:
            known = slice(min(piece.start, reference.count), min(piece.stop, reference.count))
            name, count = f"earlier-{piece.start}", known.stop - known.start
            scratch.write(name, _earlier_columns(reference, known, self._modes))
            readers.append(partial(_read_padded, scratch, name, row_type, count, piece.stop - piece.start))
        columns = load_rows(layout, scratch, pieces, readers, row_type)
        if reference.count < pieces[-1].stop:
            columns = space.map(_filled, columns, kernel(space.map(np.multiply, columns, weights)))
        self._columns = columns
        return space.map(_scaling, columns)

    def modes(self, problem: Eigenproblem, spare: Parts | None) -> Parts | None:
        """The earlier modes, then the method's own guesses at the next ones."""
        columns, self._columns = self._columns, None
        return columns and problem.space.map(_vectors, columns, problem.null, spare)


def plan_warm_start(points: Points, n_modes: int, reference: Reference | None) -> WarmStart | None:
    if reference is None:
        return None
    shared = min(reference.count, points.count)
    for rows in (slice(0, min(_ROWS_COMPARED, shared)), slice(max(shared - _ROWS_COMPARED, 0), shared)):
        if not np.allclose(points.read(rows)[0], reference.rows("points", rows), rtol=1e-5, atol=0):
            log.info("like: the input does not begin with the earlier samples, so the solvers start afresh")
            return None
    return WarmStart(reference, n_modes)


def _earlier_columns(reference: Reference, rows: slice, modes: int) -> Array:
    """[1, 1/u, φ] where a sample had weight, and zeros elsewhere."""
    scaling, vectors = reference.rows("scaling", rows), reference.rows("eigenvector", rows)[:, :modes]
    columns = np.column_stack([np.ones(len(scaling)), 1 / scaling, vectors])
    return np.where(reference.rows("stationary", rows)[:, None] > 0, columns, 0.0)


def _read_padded(scratch: Scratch, name: str, row_type: np.dtype, count: int, length: int) -> Array:
    return np.pad(scratch.read(name, row_type, 0, count), [(0, length - count), (0, 0)])


def _filled(columns: Array, sums: Array) -> Array:
    averages = np.divide(sums, sums[:, :1], out=np.zeros(sums.shape), where=sums[:, :1] > 0)
    return np.where(columns[:, :1] > 0, columns, averages)


def _scaling(columns: Array) -> Array:
    return 1 / np.where(columns[:, 1:2] > 0, columns[:, 1:2], 1.0)


def _vectors(columns: Array, root_stationary: Array, spare: Array | None) -> Array:
    vectors = (columns[:, 2:] * root_stationary).astype(root_stationary.dtype)
    return vectors if spare is None else np.hstack([vectors, spare[:, vectors.shape[1] :]])
