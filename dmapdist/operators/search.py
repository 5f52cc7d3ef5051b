"""The nearest neighbours of partitioned queries among partitioned points.

Each query searches its own partition, then goes to the others that have a cell within its reach. The
effort is calibrated against exact answers for a few probes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.neighbors.cells import Cells, Effort, Found, search_away, search_home
from dmapdist.native.neighbors.centres import EVERY_CELL, cells_within
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.runtime.runner import Handle, Routes

EXACT = Effort(1.0, EVERY_CELL)
_THOROUGHNESSES = (0.03, 0.06, 0.1, 0.14, 0.18, 0.22, 0.27, 0.33, 0.4, 0.5, 0.7)
# In multiplications: what a pair costs besides its features, and what missing all of a query's neighbours is worth.
_WORK_PER_PAIR, _WORK_PER_MISS = 60, 3e7
_LEAST_RECALL, _SPARE_CELLS = 0.97, 384
# A search is exact if comparing all pairs takes no more than this, so that small results do not depend on partitions.
_EXACT_WORK = 1e10


class _Directory(NamedTuple):
    """Every partition's cell centres."""

    centres: Array
    owners: Array


class _Visit(NamedTuple):
    queries: Array
    reach: Array
    bound: Array


@dataclass(frozen=True)
class Index:
    space: Partitioned
    cells: Parts
    """None for a partition without points."""
    firsts: list[int]
    """Each partition's first number, when points are numbered through all of them."""
    directory: Handle

    @classmethod
    def of(cls, space: Partitioned, cells: Parts, firsts: list[int]) -> "Index":
        directory = space.runner.task(_directory, space.map(_centres, cells).handles)
        return cls(space, cells, firsts, directory)

    def search(self, queries: Parts, count: int, effort: Effort) -> Parts:
        """Per partition, the ``Found`` of its queries, which must be in a compact order, and the points scanned."""
        space, firsts = self.space, Parts(self.firsts)
        home = space.map(_search_home, self.cells, queries, count, effort, firsts)
        visitors = space.map(_visitors, self.directory, self.cells, queries, home, effort, space.numbers, space.count)
        routes = Routes.of(space.collect(_sizes, visitors))
        visits = space.exchange(space.map(_visits, queries, home, visitors), routes)
        answers = space.exchange(space.map(_search_away, self.cells, visits, count, effort, firsts), routes.back)
        return space.map(_merge, home, visitors, answers)

    def exact_distances(self, probes: Parts, count: int) -> Array:
        """Squared, from a few queries to their true neighbours."""
        joined = self.space.runner.task(np.concatenate, probes.handles)
        return np.sort(np.hstack(self.space.collect(_scan_all, self.cells, joined, count)), axis=1)[:, :count]

    def calibrate(self, probes: Parts, count: int, queries: int, features: int) -> Effort:
        """The effort that best trades work against the probes' neighbours that it misses."""
        if queries**2 * (features + _WORK_PER_PAIR) <= _EXACT_WORK:
            return EXACT
        exact, chosen, least = self.exact_distances(probes, count), EXACT, np.inf
        for thoroughness in _THOROUGHNESSES:
            parts = self.space.runner.gather(self.search(probes, count, Effort(thoroughness, EVERY_CELL)).handles)
            found_share = recall(np.concatenate([found.squared for found, _ in parts]), exact)
            scanned = sum(scanned for _, scanned in parts) / len(exact)
            work = scanned * (features + _WORK_PER_PAIR)
            if found_share >= _LEAST_RECALL and (cost := work + _WORK_PER_MISS * (1 - found_share)) < least:
                chosen, least = Effort(thoroughness, _SPARE_CELLS + int(scanned / 16)), cost
            if 1.2 * work >= least:
                break
        return chosen


def recall(squared: Array, exact: Array) -> float:
    """The share of true neighbours found, not counting the query itself. A tie counts as found."""
    wanted = np.isfinite(exact) & (exact > 0)
    return float(((squared > 0) & (squared <= exact[:, -1:] * (1 + 1e-5)) & wanted).sum() / max(wanted.sum(), 1))


def _centres(cells: Cells | None) -> Array | None:
    return cells and cells.centres


def _directory(parts: list[Array | None]) -> _Directory:
    owners = np.repeat(np.arange(len(parts)), [0 if part is None else len(part) for part in parts])
    return _Directory(np.concatenate([part for part in parts if part is not None]), owners)


def _numbered(found: Found, first: int) -> Found:
    return Found(
        np.where(found.nodes < 0, -1, found.nodes.astype(np.int32 if first < 2**30 else np.int64) + first),
        found.squared,
    )


def _search_home(
    cells: Cells | None, queries: Array, count: int, effort: Effort, first: int
) -> tuple[Found, Array, int]:
    if cells is None:
        shape = len(queries), count
        return Found(np.full(shape, -1), np.full(shape, np.inf)), np.full(len(queries), np.inf), 0
    found, reach, scanned = search_home(cells, queries, count, effort)
    if effort.thoroughness >= 1:
        # Cells are Voronoi cells only within a partition, so this one's centres bound nothing elsewhere.
        reach = np.full(len(queries), np.inf)
    return _numbered(found, first), reach, scanned


def _scan_all(cells: Cells | None, queries: Array, count: int) -> Array:
    if cells is None:
        return np.full((len(queries), count), np.inf)
    unbounded = np.full(len(queries), np.inf)
    return search_away(cells, queries, unbounded, unbounded, count, EXACT)[0].squared


def _visitors(
    directory: _Directory,
    cells: Cells | None,
    queries: Array,
    home: tuple,
    effort: Effort,
    number: int,
    partitions: int,
) -> list[Array]:
    """The queries that must visit each partition."""
    foreign = directory.owners != number
    wanted = np.zeros((partitions, len(queries)), bool)
    if cells is None or effort.thoroughness >= 1:
        wanted[np.unique(directory.owners[foreign])] = True
    elif foreign.any():
        centres, owners = directory.centres[foreign], directory.owners[foreign]
        for start in range(0, len(queries), 2**16):
            rows = slice(start, start + 2**16)
            query, cell = cells_within(queries[rows], centres, cells.scale, home[1][rows], effort.cells // 2)
            wanted[owners[cell], start + query] = True
    return [np.flatnonzero(mask) for mask in wanted]


def _sizes(visitors: list[Array]) -> list[int]:
    return [len(rows) for rows in visitors]


def _visits(queries: Array, home: tuple, visitors: list[Array]) -> list[_Visit]:
    return [_Visit(queries[rows], home[1][rows], home[0].squared[rows, -1]) for rows in visitors if len(rows)]


def _search_away(
    cells: Cells, visits: list[_Visit], count: int, effort: Effort, first: int
) -> list[tuple[Array, Found, int]]:
    answers = []
    for visit in visits:
        found, scanned = search_away(cells, *visit, count, effort)
        improved = np.flatnonzero(found.nodes[:, 0] >= 0)
        answers.append((improved, _numbered(Found(found.nodes[improved], found.squared[improved]), first), scanned))
    return answers


def _merge(home: tuple, visitors: list[Array], answers: list[tuple[Array, Found, int]]) -> tuple[Found, int]:
    found, _, total = home
    if not answers:
        return found, total
    index = found.nodes.astype(np.result_type(found.nodes, *(more.nodes for _, more, _ in answers)))
    squared = found.squared.copy()
    for sent, (improved, more, scanned) in zip(filter(len, visitors), answers, strict=True):
        rows = sent[improved]
        index[rows], squared[rows] = Found(index[rows], squared[rows]).merged(more)
        total += scanned
    return Found(index, squared), total
