"""The self-tuning kernel on the graph of nearest neighbours."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from dmapdist.arrays import Array, Rows
from dmapdist.checks import check_whole
from dmapdist.errors import InputError
from dmapdist.kernels.base import Built, Kernel, register
from dmapdist.native.neighbors.cells import Found
from dmapdist.native.neighbors.named import measure_named
from dmapdist.native.sparse import compact
from dmapdist.operators.coarse import spans_of
from dmapdist.operators.neighbor_steps import NeighborSteps
from dmapdist.operators.neighbors import Nodes, entries, neighbour_links, sort_nodes, widths, without_self
from dmapdist.operators.samples import Samples
from dmapdist.operators.search import EXACT, Index, recall
from dmapdist.operators.sparse import build_graph, side_by_side
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout
from dmapdist.runtime.tables import waves

LEAST_RECALL = 0.95
_PROBES = 384


@register
@dataclass(frozen=True)
class AdaptiveKernel(Kernel):
    """exp(−d²/(r_i r_j)) on the symmetrised graph of nearest neighbours, with a unit diagonal.

    r_i is the distance to neighbour number ``neighbors / 3``. Copies of a point count as one neighbour.
    There is no ε, and rates are per step.
    """

    name = "adaptive"
    has_epsilon, searches = False, True
    neighbors: int = 15

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("neighbors", self.neighbors, 2, 1000)

    def entries_per_sample(self, within: Callable[[float], float], tol: float) -> float:
        return self.neighbors

    def build(self, samples: Samples, epsilon: float) -> Built:
        layout, rows, attributes = sort_nodes(samples, searched=not samples.stored), None, {}
        space = layout.space
        spans, copies = (
            spans_of(space.collect(getattr, layout.tiles, "size")),
            space.map(getattr, layout.tiles, "copies"),
        )
        if samples.stored:
            links = _stored_links(samples, layout)
        else:
            with stage("search") as progress:
                found, attributes["neighbor_recall"] = search_neighbours(
                    layout, spans, self.neighbors, samples.points.features
                )
                progress.status = f"recall {attributes['neighbor_recall']:.3f}"
            sizes = space.map(widths, found)
            node_rows = space.map(_node_rows, layout.rows, sizes, samples.points.count)
            all_widths, all_rows = (
                space.runner.task(np.concatenate, parts.handles)
                for parts in (space.map(np.take, sizes, 0, 1), node_rows)
            )
            links = space.map(
                neighbour_links, found, all_widths, spans, np.float32 if samples.tol >= 1e-6 else np.float64
            )
            rows = space.map(_state, found, sizes, all_rows, spans, copies)
        with stage("assemble") as progress:
            graph = build_graph(space, links, spans, copies)
            progress.status = f"{graph.entries / samples.points.count:.0f} entries per sample"
        # Without the points, so that they are freed before the solve starts.
        return Built(Layout(space, Parts([]), layout.rows, layout.weights), graph, rows, attributes=attributes)

    def extension(self, samples: Callable[[], Samples], period: Array) -> NeighborSteps:
        return NeighborSteps(samples(), self.neighbors)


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
        effort = effort._replace(
            thoroughness=min(1.3 * effort.thoroughness, 1.0), cells=min(3 * effort.cells, EXACT.cells)
        )


def _take(points: Array, rows: slice) -> Array:
    return points[rows].copy()


def _squared(searched: tuple[Found, int], rows: slice) -> Array:
    return searched[0].squared[rows]


def _neighbours(searched: tuple[Found, int]) -> Found:
    return without_self(searched[0])


def _node_rows(rows: Array, sizes: Array, count: int) -> Array:
    return rows[: len(sizes)].astype(np.int32 if count < 2**31 else np.int64)


def _state(found: Found, sizes: Array, all_rows: Array, span: slice, copies: Array) -> Rows:
    on_nodes = {
        "width": sizes[:, 0],
        "radius": sizes[:, 1],
        "representative": all_rows[span],
        "neighbor": np.where(found.nodes < 0, -1, all_rows[found.nodes]),
    }
    return {name: np.concatenate([values, values[copies]]) for name, values in on_nodes.items()}


def _stored_links(samples: Samples, layout: Layout) -> Parts:
    """Neighbours are named by ``representative``, which stays with its sample however a result is reordered."""
    assert samples.stored
    space, nodes, table = layout.space, layout.tiles, samples.stored("neighbor")
    own_widths, names = (samples.load(layout, samples.stored(name)) for name in ("width", "representative"))
    neighbours = samples.load(layout, table, table.shape[1])
    sides = list(zip(nodes.handles, own_widths.handles, names.handles, strict=True))
    calls = [
        (wanted, *own[:2], *other) for own, wanted in zip(sides, neighbours.handles, strict=True) for other in sides
    ]
    blocks = waves(space.runner.map(_links, calls, np.arange(space.count).repeat(space.count).tolist()), space.count)
    return space.map(_joined, Parts(blocks), neighbours, space.numbers)


def _links(
    neighbours: Array, nodes: Nodes, own_widths: Array, others: Nodes, other_widths: Array, other_names: Array
) -> csr_array:
    """From one partition's nodes to those of their stored neighbours that lie in another."""
    points, other_points, names = nodes.points, others.points, other_names[: others.size, 0].astype(np.int64)
    row, column, squared = measure_named(points, neighbours[: len(points)], other_points, names)
    values = entries(squared, own_widths[:, 0].take(row), other_widths[:, 0].take(column))
    pointers = np.searchsorted(row, np.arange(len(points) + 1, dtype=row.dtype))
    return compact(csr_array((values, column, pointers), shape=(len(points), len(other_points)))).sorted_indices()


def _joined(blocks: list[csr_array], neighbours: Array, number: int) -> csr_array:
    """With the unit diagonal."""
    count = blocks[0].shape[0]
    if sum(block.nnz for block in blocks) != np.count_nonzero(neighbours[:count] >= 0):
        raise InputError("The result lacks some of its samples' neighbours. Use the whole result.")
    diagonal = blocks[number] + scipy.sparse.eye_array(count, format="csr")
    return side_by_side([*blocks[:number], diagonal, *blocks[number + 1 :]])
