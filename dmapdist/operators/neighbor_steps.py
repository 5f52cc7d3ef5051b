"""One step of the adaptive kernel's chain from any point.

A point takes its width from its neighbours as a sample would. It links to them, and to those of the next
nearest samples whose own radius contains it. A point that is a sample gets that sample's row.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.native.neighbors.cells import Cells, Effort, Found, search_home
from dmapdist.native.tiles.tiling import compact_order
from dmapdist.operators.coarse import spans_of
from dmapdist.operators.neighbors import Nodes, entries, sort_nodes, unrolled, widths
from dmapdist.operators.samples import Samples, Smoothed
from dmapdist.operators.search import Index
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.runner import Handle
from dmapdist.runtime.tables import Derived, Table, side_by_side, waves

_CANDIDATES_PER_NEIGHBOUR = 3
_PROBES = 384
# In a sample's widths. It allows for a copy that has been rounded to float32.
_SAME_POINT = 1e-4
_FAR_RADII = 3.0


class NearestSamples:
    """The distinct samples with weight, ready to be searched for about this many neighbours."""

    def __init__(self, samples: Samples, neighbors: int) -> None:
        self._samples, self.layout = samples, sort_nodes(samples)
        space, nodes = self.layout.space, self.layout.tiles
        self.cells = space.map(getattr, nodes, "cells")
        self.spans = spans_of(space.collect(_count, self.cells))
        total = self.spans.handles[-1].stop
        index = Index.of(space, self.cells, [span.start for span in self.spans.handles])
        self.probes = space.map(_probes, nodes, max(total // _PROBES, 1))
        self._effort = index.calibrate(self.probes, neighbors + 1, total, samples.points.features)

    def read(self, queries: Table, pieces: list[slice]) -> list[Handle]:
        """For each piece, a compact order of its points, and those."""
        return self._samples.runner.map(_read, [(queries, piece, self._samples.period) for piece in pieces])

    def search(self, points: list[Handle], count: int) -> list[Handle]:
        """A ``Found`` for each piece that was ``read``. Nodes are numbered as in ``spans``."""
        found = self.across(_search, points, self.cells, self.spans, count, self._effort)
        return self._samples.runner.map(_merged, [(parts,) for parts in found])

    def across(self, function: Callable[..., Any], pieces: list[Handle], *arguments: Any) -> list[list[Handle]]:
        """For each piece, a result from every partition. They start together, so that threads share them."""
        numbers = range(self.layout.space.count)
        own = [[one.handles[p] if isinstance(one, Parts) else one for one in arguments] for p in numbers]
        calls = [(piece, *own[p]) for piece in pieces for p in numbers]
        return waves(self._samples.runner.map(function, calls, list(numbers) * len(pieces)), len(numbers))


class NeighborSteps(NearestSamples):
    def __init__(self, samples: Samples, neighbors: int) -> None:
        super().__init__(samples, neighbors)
        assert samples.stored
        self._neighbors, self.candidates = neighbors, _CANDIDATES_PER_NEIGHBOUR * neighbors
        space, stored = self.layout.space, samples.stored
        sizes = samples.load(self.layout, Derived(side_by_side, stored("width"), stored("radius")), 2)
        self._sizes = space.runner.task(np.concatenate, space.map(_first_rows, sizes, self.cells).handles)
        self._mass = space.map(np.multiply, self.layout.weights, samples.load(self.layout, stored("scaling")))

    def smooth(
        self, values: Table, at_samples: Table, width: int, queries: Table, pieces: list[slice]
    ) -> Iterator[list[tuple[slice, Handle]]]:
        """As ``Smoother.at``. ``at_samples`` is the answer for a point that is a sample."""
        samples, space = self._samples, self.layout.space
        loaded = samples.load(self.layout, Derived(side_by_side, values, at_samples), 2 * width)
        on_nodes = space.map(_on_nodes, self.layout.tiles, self._mass, loaded)
        for wave in waves(pieces, space.runner.threads):
            points = self.read(queries, wave)
            searched = self.search(points, self.candidates)
            links = space.runner.map(_link, [(found, self._sizes, self._neighbors) for found in searched])
            sums = self.across(_sums, links, on_nodes, self.spans)
            states = space.runner.map(_finish, list(zip(points, links, sums, strict=True)))
            yield list(zip(wave, states, strict=True))


def _count(cells: Cells | None) -> int:
    return len(cells.points) if cells else 0


def _first_rows(block: Array, cells: Cells | None) -> Array:
    return block[: _count(cells)]


def _probes(nodes: Nodes, step: int) -> Array:
    return nodes.points[::step].copy()


def _on_nodes(nodes: Nodes, mass: Array, columns: Array) -> tuple[Array, Array]:
    """Each node's mass × [1, values], and the mean of its copies' own answers."""
    labels = nodes.of_rows
    adding = csr_array((mass[:, 0], (labels, np.arange(len(labels)))))[: _count(nodes.cells)]
    total = adding @ np.ones_like(mass)
    values, own = np.hsplit(adding @ np.where(mass > 0, columns, 0), 2)
    return np.hstack([total, values]), own / total


def _read(queries: Table, piece: slice, period: Array) -> tuple[Array, Array]:
    points = np.require(unrolled(queries[piece], period), requirements=["C", "W"])
    order = compact_order(points)
    return order, points[order]


def _search(queries: tuple[Array, Array], cells: Cells | None, span: slice, count: int, effort: Effort) -> Found | None:
    if cells is None:
        return None
    found = search_home(cells, queries[1], count, effort)[0]
    return Found(np.where(found.nodes < 0, -1, found.nodes.astype(np.int64) + span.start), found.squared)


def _merged(parts: list[Found | None]) -> Found:
    return reduce(Found.merged, [part for part in parts if part is not None])


def _link(found: Found, sizes: Array, neighbors: int) -> tuple[csr_array, Array, Array]:
    """The kernel's rows; the node that each point is, or −1; and whether it is far from all."""
    nodes, squared = found
    width = widths(Found(nodes[:, :neighbors], squared[:, :neighbors]))[:, :1]
    linked = (nodes >= 0) & ((np.arange(nodes.shape[1]) < neighbors) | (squared <= sizes[nodes, 1] ** 2))
    values = entries(squared, width, sizes[nodes, 0])[linked]
    rows = csr_array(
        (values, nodes[linked], np.append(0, np.cumsum(linked.sum(axis=1)))), shape=(len(nodes), len(sizes))
    )
    distance, (nearest_width, nearest_radius) = np.sqrt(squared[:, 0]), sizes[nodes[:, 0]].T
    return (
        rows,
        np.where(distance <= _SAME_POINT * nearest_width, nodes[:, 0], -1),
        distance > _FAR_RADII * nearest_radius,
    )


def _sums(links: tuple[csr_array, Array, Array], on_nodes: tuple[Array, Array], span: slice) -> Array:
    (rows, same, _), (weighted, own) = links, on_nodes
    sums, here = rows[:, span] @ weighted, (same >= span.start) & (same < span.stop)
    sums[same >= 0] = 0
    sums[here, 0], sums[here, 1:] = 1, own[same[here] - span.start]
    return sums


def _finish(queries: tuple[Array, Array], links: tuple[csr_array, Array, Array], parts: list[Array]) -> Smoothed:
    (order, points), sums = queries, np.sum(parts, axis=0)
    back = np.argsort(order)
    return Smoothed((sums[:, 1:] / sums[:, :1])[back], links[2][back], order[:0], points[:0])
