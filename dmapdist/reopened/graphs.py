"""Rebuild a sparse kernel from what its result stores."""

import math
from functools import partial

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.fit.methods.formula_fit import gaussian_cutoff, gaussian_profile
from dmapdist.native.sparse import compact
from dmapdist.operators.adaptive import Nodes, arrange_nodes, entries
from dmapdist.operators.coarse import spans_of
from dmapdist.operators.formula import Formula, build_formula_graph
from dmapdist.operators.sparse import Graph, build_graph, side_by_side, stored_graph
from dmapdist.reopened.fitted import Fitted
from dmapdist.reopened.layouts import count_partitions, load_table, sort_result, spread_of
from dmapdist.reopened.session import Session
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout
from dmapdist.runtime.tables import runs_of

_VALUES_AT_ONCE = 2**20


def rebuild_graph(session: Session) -> tuple[Layout, Graph]:
    fitted = session.fitted
    if fitted.kernel == "precomputed":
        return _precomputed(session)
    if fitted.kernel == "adaptive":
        return _adaptive(session)
    layout = sort_result(session)
    if fitted.kernel == "radial":
        formula, widths = (
            radial_formula(fitted),
            layout.space.map(np.full_like, layout.weights, math.sqrt(fitted.epsilon)),
        )
    else:
        formula = Formula(gaussian_profile, gaussian_cutoff(fitted.tol), fitted.period)
        widths = load_table(session, layout, session.table("width"), 1)
    return layout, build_formula_graph(layout.space, layout.tiles, widths, formula)


def radial_formula(fitted: Fitted) -> Formula:
    """From the stored table of the profile, scaled to 1 at distance 0."""
    table, cutoff = fitted.result["profile"].values, fitted.result.attrs["cutoff"]
    distances, table = np.linspace(0, cutoff, len(table)), table / table[0]
    return Formula(lambda distance: np.interp(distance, distances, table), cutoff, fitted.period)


def sort_nodes(session: Session) -> Layout:
    """Each partition is arranged in ``Nodes``, to be searched for neighbours."""
    if "radius" in session.fitted.result:
        scale = 1 / float(np.median(spread_of(session, "radius")))
    else:
        scale = 1 / (float(np.linalg.norm(spread_of(session, "points").std(axis=0))) or 1.0)
    return sort_result(session, partial(arrange_nodes, session.fitted.period, scale))


def node_of_each_row(nodes: Nodes) -> Array:
    return np.append(np.arange(nodes.size), nodes.copies)


def _adaptive(session: Session) -> tuple[Layout, Graph]:
    layout, stored = sort_nodes(session), session.table("neighbor")
    space, nodes = layout.space, layout.tiles
    widths, neighbours = (
        load_table(session, layout, session.table("width"), 1),
        load_table(session, layout, stored, stored.shape[1]),
    )
    sides = list(zip(nodes.handles, widths.handles, layout.rows.handles, strict=True))
    blocks = [
        space.runner.map(
            _links, [(wanted, *own[:2], *other, p == q) for q, other in enumerate(sides)], [p] * space.count
        )
        for p, (own, wanted) in enumerate(zip(sides, neighbours.handles, strict=True))
    ]
    spans = spans_of(space.collect(getattr, nodes, "size"))
    graph = build_graph(space, space.map(side_by_side, Parts(blocks)), spans, space.map(getattr, nodes, "copies"))
    return Layout(space, Parts([]), layout.rows, layout.weights), graph


def _links(
    neighbours: Array, nodes: Nodes, widths: Array, others: Nodes, other_widths: Array, other_rows: Array, own: bool
) -> csr_array:
    """From one partition's nodes to those of their stored neighbours that lie in another."""
    points, other_points = nodes.points, others.points
    order, wanted = np.argsort(other_rows), neighbours[: len(points)].astype(np.int64)
    places = order[np.minimum(np.searchsorted(other_rows[order], wanted), len(order) - 1)]
    row, rank = np.nonzero(other_rows[places] == wanted)
    column, squared = node_of_each_row(others)[places[row, rank]], np.empty(len(row))
    step = max(_VALUES_AT_ONCE // points.shape[1], 1)
    for start in range(0, len(row), step):
        apart = points[row[start : start + step]] - other_points[column[start : start + step]]
        squared[start : start + step] = np.einsum("ij,ij->i", apart, apart)
    shape = len(points), len(other_points)
    links = csr_array((entries(squared, widths[row, 0], other_widths[column, 0]), (row, column)), shape=shape)
    return compact(links + scipy.sparse.eye_array(len(points), format="csr") if own else links)


def _precomputed(session: Session) -> tuple[Layout, Graph]:
    runs = runs_of(session.pieces(), count_partitions(session))
    stored = [session.table(f"affinity_{name}") for name in ("data", "indices", "indptr")]
    return stored_graph(session.runner, [slice(run[0].start, run[-1].stop) for run in runs], stored)
