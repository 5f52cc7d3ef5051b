"""The graph of nearest neighbours, on which this package works whatever a result's kernel.

A Gaussian that is wide enough for noisy cells links each to most others, so one step would leave a branch.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.fit.diffusion_map import diffusion_map
from dmapdist.kernels import AdaptiveKernel
from dmapdist.kernels.adaptive import search_neighbours
from dmapdist.operators.coarse import spans_of
from dmapdist.operators.neighbors import widths
from dmapdist.operators.sparse import Graph, GraphRows
from dmapdist.progress import stage
from dmapdist.reopened.fitted import Fitted
from dmapdist.reopened.session import Session
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout
from dmapdist.solvers.sinkhorn import normalise

_KERNEL = AdaptiveKernel()


def neighbour_graph(session: Session) -> tuple[Layout, Graph, Parts]:
    """The result's own graph, or else the adaptive kernel's; and the mass by which a step weighs each sample."""
    samples, kernel = session.samples, session.fitted.kernel
    if kernel.searches or not kernel.has_points:
        built = kernel.build(samples, session.fitted.epsilon)
        return built.layout, built.graph, samples.load(built.layout, session.mass)
    built = _KERNEL.build(replace(samples, stored=None), 1.0)
    space, weights = built.layout.space, built.layout.weights
    scaling = normalise(space, built.graph, weights, None, target=session.fitted.tol / 10, max_products=1000)
    return built.layout, built.graph, space.map(np.multiply, weights, scaling.u)


def node_of_each_row(rows: GraphRows) -> Array:
    return np.append(np.arange(rows.inner.shape[0]), rows.copies)


def node_widths(session: Session, layout: Layout) -> Parts:
    """The adaptive kernel's width, for a layout of nodes."""
    if session.fitted.kernel.searches:
        return layout.space.map(np.ravel, session.samples.load(layout, session.table("width"), 1))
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
