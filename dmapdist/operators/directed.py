"""Where a walk on a graph ends, if it prefers to move forward in a time.

The walk may take any link to a later node, and the strongest of a node's links whichever way they go. A branch
without an end would hold it for exponentially long, so such a branch's times are first levelled to that of its exit.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array
from scipy.sparse.linalg import splu

from dmapdist.arrays import Array
from dmapdist.errors import ConvergenceError
from dmapdist.native.sparse import aggregate, compact
from dmapdist.native.walks import directed_steps, raise_levels, strongest_steps, sweep
from dmapdist.operators.coarse import spans_of
from dmapdist.operators.sparse import Graph, GraphRows
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.solvers.gmres import improve_fixed_point

# Without any step back, the noise in the time decides a fate. This is the share of CellRank's hard threshold.
_KEPT_SHARE = 0.3
# Beside a node's strongest link. What only weaker links lead out of is apart from the rest, for this purpose.
_WEAKEST_STEP = 1e-7
_LARGEST_GROUP, _GROUPS = 16, 500
_SLICE_NODES, _MOST_SLICES, _SLICED_GROUPS = 1000, 60, 20_000
_SWEEPS = 2
# Each step before a restart keeps a copy of all the chances.
_FEWEST_STEPS, _MOST_STEPS, _MEMORY_SHARE = 5, 20, 0.25
_MOST_CYCLES = 2000


class _Walk(NamedTuple):
    """One partition's part."""

    free: Array
    """The nodes that are no ends and can reach one, latest first."""
    steps: csr_array
    """From those to the partition's nodes, and then to its halo."""


def absorption(graph: Graph, mass: Parts, times: Parts, ends: Parts, tol: float) -> Parts:
    """Each node's chance of each column of ``ends``, whose rows sum to 1 where the walk stops, and are else 0.

    It is NaN at nodes without a time, and at those that reach no end.
    """
    space = graph.space
    links, mass = space.map(all_links, graph.rows), with_halo(graph, mass)
    with stage("direct"):
        levels = _levels(graph, links, mass, times, ends)
        walk = space.map(_walk, links, mass, with_halo(graph, levels), ends)
        del links
        cycle = _Cycle(graph, walk)
    values, room = ends, space.runner.memory * space.runner.workers * _MEMORY_SHARE
    steps = int(np.clip(room / sum(space.collect(getattr, ends, "nbytes")), _FEWEST_STEPS, _MOST_STEPS))
    with stage("solve") as progress:
        for restart in range(_MOST_CYCLES // steps):
            stepped = cycle(values)
            change = space.map(np.subtract, stepped, values)
            # Every chance of the true answer sums to 1, which shows a slow passage that the change would not.
            error = max(space.collect(_error, walk, stepped, change))
            progress.converge(restart + 1, max(error, 1e-300), tol)
            if error <= tol:
                return space.map(_chances, stepped, levels, ends)
            wanted = tol / error / 10
            values = improve_fixed_point(space, cycle, values, change, steps, wanted.__ge__)
    raise ConvergenceError(
        f"The chances of the fates are still uncertain by {error:.1e}. The likely cause is a group of samples that "
        "all but never reaches a terminal. Give it a terminal of its own, or set its pseudotime to NaN."
    )


class _Cycle:
    """A linear step towards values that equal their mean after a step, which leaves those of the ends as they are.

    It corrects by the same problem on groups of nodes, and then sweeps from the latest node to the earliest.
    """

    def __init__(self, graph: Graph, walk: Parts) -> None:
        self._graph, self._walk, space = graph, walk, graph.space
        groups = space.map(_group, graph.rows, walk, _GROUPS // space.count)
        slices = min(_MOST_SLICES, _SLICED_GROUPS // max(sum(space.collect(_count, groups)), 1))
        self._labels = space.map(_in_slices, groups, walk, slices)
        counts = space.collect(_count, self._labels)
        self._spans = spans_of(counts)
        self._losses = space.map(_group_losses, walk, self._labels)
        numbers = with_halo(graph, space.map(_numbered, self._labels, self._spans))
        rows = space.map(_among_groups, self._losses, numbers, sum(counts))
        self._factors = space.runner.task(_factorise, rows.handles)

    def __call__(self, values: Parts) -> Parts:
        space, halos = self._graph.space, self._graph.halos
        residuals = space.map(_group_residual, self._losses, values, halos(values))
        correction = space.runner.task(_solve_groups, self._factors, residuals.handles)
        values = space.map(_corrected, values, self._labels, correction, self._spans)
        for _ in range(_SWEEPS):
            values = space.map(_swept, self._walk, values, halos(values))
        return space.map(np.ascontiguousarray, values)


def _levels(graph: Graph, links: Parts, mass: Parts, times: Parts, ends: Parts) -> Parts:
    """−∞ where no end can be reached."""
    space = graph.space
    least = space.map(np.multiply, space.map(strongest_steps, links, mass), _WEAKEST_STEP)
    times = space.map(np.fmax, times, -np.inf)
    levels = space.map(_levels_of_ends, times, ends)
    # An end's level is its own time at once, so it is never raised.
    while True:
        before, levels = levels, space.map(raise_levels, links, mass, least, times, with_halo(graph, levels))
        if space.count == 1 or all(space.collect(np.array_equal, before, levels)):
            return levels


def with_halo(graph: Graph, values: Parts) -> Parts:
    return graph.space.map(_joined, values, graph.halos(values))


def _joined(values: Array, halos: list[Array]) -> Array:
    return np.concatenate([values, *halos])


def all_links(rows: GraphRows) -> csr_array:
    """To the partition's own nodes, and then to its halo."""
    if not len(rows.border):
        return rows.inner
    sizes = np.zeros(rows.inner.shape[0] + 1, rows.outer.indptr.dtype)
    sizes[rows.border + 1] = np.diff(rows.outer.indptr)
    pointers = np.cumsum(sizes, dtype=sizes.dtype)
    outer = csr_array((rows.outer.data, rows.outer.indices, pointers), (len(sizes) - 1, rows.outer.shape[1]))
    return compact(scipy.sparse.hstack([rows.inner, outer], "csr"))


def _levels_of_ends(times: Array, ends: Array) -> Array:
    return np.where(ends.any(axis=1), times, -np.inf)


def _walk(links: csr_array, mass: Array, levels: Array, ends: Array) -> _Walk:
    free = np.flatnonzero((levels[: len(ends)] > -np.inf) & ~ends.any(axis=1))
    free = free[np.argsort(-levels[free], kind="stable")]
    return _Walk(free, directed_steps(links, mass, levels, free, _KEPT_SHARE))


def _group(rows: GraphRows, walk: _Walk, most: int) -> Array:
    """Labels from 0 for groups of strongly linked free nodes, and −1 for the other nodes."""
    included = np.zeros(rows.inner.shape[0], bool)
    included[walk.free] = True
    links, labels = rows.inner, np.where(included, np.arange(len(included)), -1)
    while True:
        merged = aggregate(links, included, _LARGEST_GROUP)
        labels, count = np.append(merged, -1)[labels], _count(merged)
        if count <= most or count > 0.8 * included.sum():
            return labels
        members = _members(merged, count)
        links, included = compact(members.T.tocsr() @ links @ members), np.ones(count, bool)


def _in_slices(labels: Array, walk: _Walk, most: int) -> Array:
    """Groups are long, and the walk drifts along them, so each is cut across the time."""
    count = len(walk.free)
    slices = np.arange(count) * max(min(count // _SLICE_NODES, most), 1) // max(count, 1)
    sliced = np.full(len(labels), -1)
    sliced[walk.free] = np.unique(labels[walk.free] * _MOST_SLICES + slices, return_inverse=True)[1]
    return sliced


def _count(labels: Array) -> int:
    return int(labels.max(initial=-1)) + 1


def _members(labels: Array, count: int) -> csr_array:
    rows = np.flatnonzero(labels >= 0)
    return compact(csr_array((np.ones(len(rows)), (rows, labels[rows])), (len(labels), count)))


def _numbered(labels: Array, span: slice) -> Array:
    return np.where(labels < 0, -1, labels + span.start)


def _group_losses(walk: _Walk, labels: Array) -> csr_array:
    """The rows of I − P, added up within each group."""
    adding = _members(labels[walk.free], _count(labels)).T.tocsr()
    own = csr_array((adding.data, walk.free[adding.indices], adding.indptr), (adding.shape[0], walk.steps.shape[1]))
    return compact(own - adding @ walk.steps)


def _among_groups(losses: csr_array, numbers: Array, count: int) -> csr_array:
    return losses @ _members(numbers, count)


def _factorise(rows: list[csr_array]) -> tuple[Any, ...] | None:
    """In parts, because SuperLU's own object cannot move between workers."""
    matrix = scipy.sparse.vstack(rows, "csc")
    if not matrix.shape[0]:
        return None
    factors = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0)
    return factors.L.tocsr(), factors.U.tocsr(), np.argsort(factors.perm_r), factors.perm_c


def _solve_groups(factors: tuple[Any, ...] | None, residuals: list[Array]) -> Array:
    right = np.vstack(residuals)
    if factors is None:
        return right
    lower, upper, rows, columns = factors
    half = scipy.sparse.linalg.spsolve_triangular(lower, right[rows], lower=True, unit_diagonal=True)
    return scipy.sparse.linalg.spsolve_triangular(upper, half, lower=False)[columns]


def _group_residual(losses: csr_array, values: Array, halos: list[Array]) -> Array:
    return -(losses @ _joined(values, halos))


def _corrected(values: Array, labels: Array, correction: Array, span: slice) -> Array:
    return values + np.vstack([correction[span], np.zeros(values.shape[1])]).take(labels, axis=0)


def _swept(walk: _Walk, values: Array, halos: list[Array]) -> Array:
    return sweep(walk.steps, walk.free, [values, *halos])


def _error(walk: _Walk, values: Array, change: Array) -> float:
    return float(max(np.abs(change).max(), np.abs(values.sum(axis=1)[walk.free] - 1).max(initial=0)))


def _chances(values: Array, levels: Array, ends: Array) -> Array:
    """Rid of errors within the tolerance that would make them no distribution."""
    values = np.where((levels[:, None] > -np.inf) | ends.any(axis=1, keepdims=True), np.maximum(values, 0), np.nan)
    return values / values.sum(axis=1, keepdims=True)
