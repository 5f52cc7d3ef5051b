"""Fit with the adaptive kernel: search for neighbours, link them, and solve on the graph."""

from functools import partial

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.fit.choice.costs import Cost
from dmapdist.fit.fitting import Fit, Fitting
from dmapdist.fit.methods.sampled import sort_input
from dmapdist.fit.methods.sparse import GraphRounds
from dmapdist.fit.strays import Strays
from dmapdist.kernels.catalogue import AdaptiveKernel
from dmapdist.native.neighbors.cells import Found
from dmapdist.operators.adaptive import arrange_nodes, neighbour_links, widths, without_self
from dmapdist.operators.coarse import spans_of
from dmapdist.operators.search import EXACT, Index, recall
from dmapdist.operators.sparse import Graph, build_graph
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout

LEAST_RECALL = 0.95
_PROBES = 384


def fit_adaptive(fitting: Fitting, kernel: AdaptiveKernel, cost: Cost) -> Fit:
    layout, graph, extras, found_share = _build(fitting, kernel, cost)
    attributes = {"kernel": kernel.name, "neighbors": int(kernel.neighbors), "neighbor_recall": found_share}
    return GraphRounds(fitting, layout, cost, Strays(fitting, None), None, graph).fit(attributes, extras)


def _build(fitting: Fitting, kernel: AdaptiveKernel, cost: Cost) -> tuple[Layout, Graph, Parts, float]:
    """Apart from the solve, so that the points are freed before it starts."""
    scale = 1 / fitting.profile.distance_holding(0.01)
    layout = sort_input(fitting, cost, partial(arrange_nodes, fitting.period, scale))
    space, nodes = layout.space, layout.tiles
    spans = spans_of(space.collect(getattr, nodes, "size"))
    with stage("search") as progress:
        found, found_share = search_neighbours(layout, spans, kernel.neighbors, fitting.points.features)
        progress.status = f"recall {found_share:.3f}"
    with stage("assemble") as progress:
        sizes = space.map(widths, found)
        all_widths, all_rows = (
            space.runner.task(np.concatenate, parts.handles)
            for parts in (
                space.map(np.take, sizes, 0, 1),
                space.map(_node_rows, layout.rows, sizes, fitting.survey.count),
            )
        )
        links = space.map(
            neighbour_links, found, all_widths, spans, np.float32 if fitting.settings.tol >= 1e-6 else np.float64
        )
        copies = space.map(getattr, nodes, "copies")
        graph = build_graph(space, links, spans, copies)
        extras = space.map(_extras, found, sizes, all_rows, spans, copies)
        progress.status = f"{graph.entries / fitting.survey.count:.0f} entries per sample"
    return Layout(space, Parts([]), layout.rows, layout.weights), graph, extras, found_share


def search_neighbours(layout: Layout, spans: Parts, neighbors: int, features: int) -> tuple[Parts, float]:
    """Calibrate on one set of probes, and measure the recall on another."""
    space, nodes, total = layout.space, layout.tiles, spans.handles[-1].stop
    index = Index.of(space, space.map(getattr, nodes, "cells"), [span.start for span in spans.handles])
    queries, step = space.map(getattr, nodes, "points"), max(total // _PROBES, 1)
    tuning, testing = slice(0, None, step), slice(step // 2, None, step)
    effort = index.calibrate(space.map(_take, queries, tuning), neighbors + 1, total, features)
    while True:
        searched = index.search(queries, neighbors + 1, effort)
        found_share = 1.0
        if effort != EXACT:
            exact = index.exact_distances(space.map(_take, queries, testing), neighbors + 1)
            found_share = recall(np.concatenate(space.collect(_squared, searched, testing)), exact)
        if found_share >= LEAST_RECALL:
            return space.map(_neighbours, searched), found_share
        effort = effort._replace(reach=min(1.3 * effort.reach, 1.0), cells=min(3 * effort.cells, EXACT.cells))


def _take(points: Array, rows: slice) -> Array:
    return points[rows].copy()


def _squared(searched: tuple[Found, int], rows: slice) -> Array:
    return searched[0].squared[rows]


def _neighbours(searched: tuple[Found, int]) -> Found:
    return without_self(searched[0])


def _node_rows(rows: Array, sizes: Array, count: int) -> Array:
    return rows[: len(sizes)].astype(np.int32 if count < 2**31 else np.int64)


def _extras(found: Found, sizes: Array, all_rows: Array, span: slice, copies: Array) -> Rows:
    on_nodes = {
        "width": sizes[:, 0],
        "radius": sizes[:, 1],
        "representative": all_rows[span],
        "neighbor": np.where(found.nodes < 0, -1, all_rows[found.nodes]),
    }
    return {name: np.concatenate([values, values[copies]]) for name, values in on_nodes.items()}
