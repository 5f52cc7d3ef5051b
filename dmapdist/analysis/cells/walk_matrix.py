"""The walk between neighbours as one sparse matrix, for other tools."""

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from dmapdist.analysis.cells.neighbours import neighbour_graph, node_of_each_row
from dmapdist.arrays import Array
from dmapdist.operators.coarse import spans_of
from dmapdist.operators.directed import all_links, with_halo
from dmapdist.operators.sparse import GraphRows
from dmapdist.reopened.session import Session


def walk_matrix(session: Session) -> csr_array:
    """Samples by samples, in the caller's memory. Rows sum to 1."""
    layout, graph, mass = neighbour_graph(session)
    space, count = layout.space, session.fitted.count
    spans = spans_of(space.collect(_count, graph.rows))
    numbers, total = with_halo(graph, space.map(_numbers, spans)), spans.handles[-1].stop
    links = scipy.sparse.vstack(space.collect(_numbered_links, graph.rows, numbers, total), "csr")
    parts = space.collect(_samples, graph.rows, spans, layout.rows, mass)
    rows, nodes, masses = map(np.concatenate, zip(*parts, strict=True))
    starts = csr_array((np.ones(count), (rows, nodes)), (count, total))
    matrix = starts @ links @ csr_array((masses, (nodes, rows)), (total, count))
    matrix.data /= np.repeat(matrix.sum(axis=1), np.diff(matrix.indptr))
    matrix.sort_indices()
    return matrix


def _count(rows: GraphRows) -> int:
    return rows.inner.shape[0]


def _numbers(span: slice) -> Array:
    return np.arange(span.start, span.stop)


def _numbered_links(rows: GraphRows, numbers: Array, total: int) -> csr_array:
    links = all_links(rows)
    return csr_array((links.data, numbers[links.indices], links.indptr), (links.shape[0], total))


def _samples(rows: GraphRows, span: slice, input_rows: Array, mass: Array) -> tuple[Array, Array, Array]:
    return input_rows, span.start + node_of_each_row(rows), mass[:, 0]
