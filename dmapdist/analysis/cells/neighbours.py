"""The graph of nearest neighbours, on which this package works whatever a result's kernel.

A Gaussian that is wide enough for noisy cells links each to most others, so one step would leave a branch.
"""

from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.fit.diffusion_map import diffusion_map
from dmapdist.fit.methods.adaptive_fit import search_neighbours
from dmapdist.kernels.catalogue import AdaptiveKernel
from dmapdist.operators.adaptive import neighbour_links, widths
from dmapdist.operators.coarse import spans_of
from dmapdist.operators.sparse import Graph, build_graph
from dmapdist.progress import stage
from dmapdist.reopened.fitted import Fitted
from dmapdist.reopened.graphs import rebuild_graph, sort_nodes
from dmapdist.reopened.layouts import load_table
from dmapdist.reopened.session import Session
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout
from dmapdist.solvers.sinkhorn import normalise

_KERNEL = AdaptiveKernel()


def has_points(fitted: Fitted) -> bool:
    """A result of given affinities has only row numbers in their place."""
    return "affinity_data" not in fitted.result


def neighbour_graph(session: Session) -> tuple[Layout, Graph, Parts]:
    """The result's own graph, or else the adaptive kernel's; and the mass by which a step weighs each sample."""
    if "neighbor" in session.fitted.result or not has_points(session.fitted):
        layout, graph = rebuild_graph(session)
        return layout, graph, load_table(session, layout, session.mass, 1)
    layout = sort_nodes(session)
    space, (found, spans) = layout.space, _search(session, layout)
    all_widths = space.runner.task(np.concatenate, space.map(_widths, found).handles)
    links = space.map(neighbour_links, found, all_widths, spans, np.float64)
    graph = build_graph(space, links, spans, space.map(getattr, layout.tiles, "copies"))
    scaling = normalise(space, graph, layout.weights, None, target=session.fitted.tol / 10, max_products=1000)
    mass = space.map(np.multiply, layout.weights, scaling.u)
    return Layout(space, Parts([]), layout.rows, layout.weights), graph, mass


def node_widths(session: Session, layout: Layout) -> Parts:
    """The adaptive kernel's width, for a layout of nodes."""
    if "neighbor" in session.fitted.result:
        return layout.space.map(np.ravel, load_table(session, layout, session.table("width"), 1))
    return layout.space.map(_widths, _search(session, layout)[0])


def neighbour_modes(fitted: Fitted, points: Array, n_modes: int) -> xr.Dataset:
    """Of a few of the result's points."""
    period = [length or None for length in fitted.period]
    return diffusion_map(points, kernel=_KERNEL, n_modes=n_modes, period=period)


def _search(session: Session, layout: Layout) -> tuple[Parts, Parts]:
    spans = spans_of(layout.space.collect(getattr, layout.tiles, "size"))
    with stage("search"):
        return search_neighbours(layout, spans, _KERNEL.neighbors, session.fitted.features)[0], spans


def _widths(found: Any) -> Array:
    return widths(found)[:, 0]
