"""A sparse symmetric kernel as one block of rows per partition.

Its *nodes* are a partition's first rows. Any rows after them are copies of nodes.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import coo_array, csr_array

from dmapdist.arrays import Array
from dmapdist.native.sparse import aggregate, compact, multiply
from dmapdist.operators.coarse import Coarse, spans_of
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.runtime.runner import Routes
from dmapdist.solvers.graph_modes import GraphModes, graph_modes
from dmapdist.solvers.markov import Markov

_LARGEST_GROUP, _LARGEST_MERGER = 16, 4
_COARSE_SHARE = 0.2
_NO_COPIES = np.zeros(0, np.int32)


class GraphRows(NamedTuple):
    inner: csr_array
    """Among the partition's own nodes."""
    border: Array
    """The nodes with links to other partitions."""
    outer: csr_array
    """From those to the halo."""
    halo: list[Array]
    """The nodes wanted from each partition."""
    copies: Array
    """The node that each later row copies."""


@dataclass(frozen=True)
class Graph:
    """Applies G to partitioned blocks of vectors."""

    space: Partitioned
    rows: Parts
    routes: Routes
    wanted: Parts
    """Of each partition, the nodes that each of its destinations needs."""
    has_copies: bool
    entries: int
    halo_rows: int

    def __call__(self, block: Parts) -> Parts:
        block = self._on_nodes(block)
        return self.space.map(_apply, self.rows, block, self.halos(block))

    def as_type(self, dtype: type[np.floating]) -> "Graph":
        return replace(self, rows=self.space.map(_as_type, self.rows, dtype))

    def coarsen(self, markov: Markov, n_modes: int) -> tuple[Coarse, Array] | None:
        """The chain between groups of linked nodes, and its gaps. None if groups are too few."""
        space, runner, scaling = self.space, self.space.runner, markov.scaling
        mass = self._on_nodes(space.map(np.multiply, markov.weights, scaling.u))
        labels, entries = space.map(_group, self.rows, mass), np.inf
        counts = space.collect(_count, labels)
        if sum(counts) < 4 * n_modes + 32:
            return None
        while True:
            spans = spans_of(counts)
            members = space.map(_members, labels, mass, spans)
            flows = space.map(_group_flows, self.rows, members, self.halos(members), spans, sum(counts))
            entries, before = sum(space.collect(getattr, flows, "nnz")), entries
            # In many dimensions groups have so many links that one worker would take longer than all the rest.
            most = min(max(self.entries * _COARSE_SHARE, 2e5), runner.memory / 400)
            if entries <= most or entries > 0.7 * before or sum(counts) < 100 * n_modes + 1000:
                break
            labels = space.map(_merge_groups, labels, flows, spans)
            counts = space.collect(_count, labels)
        if markov.slowness:
            flows = space.map(_with_waiting, flows, members, scaling.v, markov.slowness, spans)
        modes = runner.task(_solve_groups, flows.handles, n_modes)
        gaps = runner.fetch(_gaps, modes)
        return Coarse(space, space.map(_row_labels, self.rows, labels), spans, modes), gaps

    def _on_nodes(self, block: Parts) -> Parts:
        return self.space.map(_add_copies, self.rows, block) if self.has_copies else block

    def halos(self, block: Parts) -> Parts:
        """For each partition, a list of the others' rows that its ``outer`` columns stand for."""
        return self.space.exchange(self.space.map(_halo_rows, block, self.wanted), self.routes)


def build_graph(space: Partitioned, links: Parts, spans: Parts, copies: Parts | None = None) -> Graph:
    """From each partition's rows, with nodes numbered through all partitions, the graph max(links, linksᵀ)."""
    ends = np.array([span.stop for span in spans.handles])
    routes = Routes.of(space.collect(_has_links_to, links, ends, space.numbers))
    incoming = space.exchange(space.map(_reversed, links, spans, spans.handles, Parts(routes.destinations)), routes)
    rows = space.map(_make_rows, links, incoming, spans, ends, copies or _NO_COPIES)
    halos, entries, copy_counts = zip(*space.collect(_measure, rows), strict=True)
    routes = Routes.of(halos)
    wanted = space.exchange(space.map(_wanted, rows), routes)
    return Graph(space, rows, routes.back, wanted, any(copy_counts), sum(entries), int(np.sum(halos)))


def side_by_side(blocks: list[csr_array]) -> csr_array:
    return compact(scipy.sparse.hstack(blocks, format="csr"))


def _has_links_to(links: csr_array, ends: Array, own: int) -> list[bool]:
    outside = links.indices[(links.indices >= ends[own]) | (links.indices < np.append(0, ends)[own])]
    return (np.bincount(np.searchsorted(ends, outside, side="right"), minlength=len(ends)) > 0).tolist()


def _reversed(links: csr_array, span: slice, spans: list[slice], targets: list[int]) -> list[coo_array]:
    """The links into each target, as rows of its own."""
    sources, outside = _leaving(links, span)
    order = np.argsort(links.indices[outside], kind="stable")
    data, rows, columns = links.data[outside[order]], links.indices[outside[order]], sources[order] + span.start
    letters = []
    for target in (spans[number] for number in targets):
        some = slice(*np.searchsorted(rows, [target.start, target.stop]))
        shape = target.stop - target.start, links.shape[1]
        letters.append(coo_array((data[some], (rows[some] - target.start, columns[some])), shape=shape))
    return letters


def _leaving(links: csr_array, span: slice) -> tuple[Array, Array]:
    """The rows of the links that leave a partition, and their places among its entries."""
    outside = np.flatnonzero((links.indices < span.start) | (links.indices >= span.stop))
    return np.searchsorted(links.indptr, outside, side="right") - 1, outside


def _make_rows(links: csr_array, incoming: list[coo_array], span: slice, ends: Array, copies: Array) -> GraphRows:
    inner = compact(links[:, span])
    inner = compact(inner.maximum(inner.T.tocsr()))
    sources, outside = _leaving(links, span)
    outer = csr_array((links.data[outside], (sources, links.indices[outside])), shape=links.shape)
    if incoming:
        data, row, column = (
            np.concatenate([getattr(part, name) for part in incoming]) for name in ("data", "row", "col")
        )
        outer = outer.maximum(csr_array((data, (row, column)), shape=links.shape))
    border = np.flatnonzero(np.diff(outer.indptr))
    halo, columns = np.unique(outer.indices, return_inverse=True)
    pointers = np.append(outer.indptr[border], outer.nnz)
    outer = compact(csr_array((outer.data, columns, pointers), shape=(len(border), len(halo))))
    parts = np.split(halo, np.searchsorted(halo, ends[:-1]))
    return GraphRows(
        inner, border, outer, [part - start for part, start in zip(parts, [0, *ends], strict=False)], copies
    )


def _measure(rows: GraphRows) -> tuple[list[int], int, int]:
    return [len(nodes) for nodes in rows.halo], rows.inner.nnz + rows.outer.nnz, len(rows.copies)


def _wanted(rows: GraphRows) -> list[Array]:
    return [nodes for nodes in rows.halo if len(nodes)]


def _halo_rows(block: Array, wanted: list[Array]) -> list[Array]:
    return [block.take(nodes, axis=0) for nodes in wanted]


def _as_type(rows: GraphRows, dtype: type[np.floating]) -> GraphRows:
    inner, outer = (
        csr_array((part.data.astype(dtype, copy=False), part.indices, part.indptr), part.shape)
        for part in (rows.inner, rows.outer)
    )
    return rows._replace(inner=inner, outer=outer)


def _add_copies(rows: GraphRows, block: Array) -> Array:
    nodes = np.append(np.arange(rows.inner.shape[0]), rows.copies)
    return (csr_array((np.ones(len(nodes)), (nodes, np.arange(len(nodes))))) @ block).astype(block.dtype)


def _apply(rows: GraphRows, block: Array, halos: list[Array]) -> Array:
    image = multiply(rows.inner, block)
    if halos:
        image[rows.border] += multiply(rows.outer, np.concatenate(halos))
    return np.concatenate([image, image[rows.copies]]) if len(rows.copies) else image


def _group(rows: GraphRows, mass: Array) -> Array:
    return aggregate(rows.inner, mass[:, 0] > 0, _LARGEST_GROUP)


def _merge_groups(labels: Array, flows: csr_array, span: slice) -> Array:
    merged = aggregate(compact(flows[:, span]), np.ones(flows.shape[0], bool), _LARGEST_MERGER)
    return np.append(merged, -1)[labels]


def _count(labels: Array) -> int:
    return int(labels.max()) + 1


def _members(labels: Array, mass: Array, span: slice) -> Array:
    """Each node's group among all partitions', and its mass there."""
    return np.column_stack([span.start + np.maximum(labels, 0), mass[:, 0] * (labels >= 0)])


def _group_flows(rows: GraphRows, members: Array, halos: list[Array], span: slice, total: int) -> csr_array:
    def indicator(members: Array) -> csr_array:
        groups = np.minimum(members[:, 0], total - 1).astype(np.int32)
        return compact(csr_array((members[:, 1], groups, np.arange(len(members) + 1)), shape=(len(members), total)))

    own = indicator(members)
    flows = own.T.tocsr() @ rows.inner @ own
    if halos:
        flows += own[rows.border].T.tocsr() @ rows.outer @ indicator(np.concatenate(halos))
    return flows[span]


def _with_waiting(flows: csr_array, members: Array, v: Array, slowness: Array, span: slice) -> csr_array:
    """A slow sample's extra stationary mass, as flow from its group to itself."""
    groups = np.minimum(members[:, 0], span.stop - 1).astype(int)
    return flows + csr_array((members[:, 1] * ((slowness - 1) / v)[:, 0], (groups - span.start, groups)), flows.shape)


def _solve_groups(flows: list[csr_array], n_modes: int) -> GraphModes:
    return graph_modes(scipy.sparse.vstack(flows, format="csr"), n_modes)


def _gaps(modes: GraphModes) -> Array:
    return modes.gaps


def _row_labels(rows: GraphRows, labels: Array) -> Array:
    labels = np.where(labels < 0, labels.max() + 1, labels).astype(np.int32)
    return np.append(labels, labels[rows.copies])
