"""The exact Gaussian kernel as panels of tiles: the *blocks* method.

A panel is the part of the matrix between two partitions. The worker that holds its rows applies it
and its transpose, and exchanges with the other partition only the rows that the panel touches.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.products import apply_strips, keep_strips
from dmapdist.native.tiles.strips import Strips, find_strips
from dmapdist.native.tiles.tiling import TILE, Tiles
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.runtime.runner import Handle

# A panel copies the points it touches unless they are more than this share of their partition.
_COPY_SHARE = 0.3
Index = Array | slice


class Panel(NamedTuple):
    strips: Strips
    rows: Index
    row_tiles: Tiles | None
    """A copy of the touched tiles, or None to use the partition's."""
    columns: Index
    column_points: Array | None


class Link(NamedTuple):
    """A panel as the driver knows it."""

    home: int
    other: int
    panel: Handle
    columns: Handle
    """The panel's ``columns``, kept on the other partition's worker."""
    other_tiles: Handle
    """Needed only by a panel that copied no columns."""
    halo: int


@dataclass(frozen=True)
class Blocks:
    """Applies G to partitioned blocks of vectors."""

    space: Partitioned
    tiles: Parts
    kernel: Gaussian
    links: list[Link]
    entries: int
    """Computed per product; each serves both halves of the matrix."""
    kept_share: float

    def __call__(self, block: Parts) -> Parts:
        runner, links, parts = self.space.runner, self.links, block.handles
        crossing = [number for number, link in enumerate(links) if link.home != link.other]
        others = [links[number].other for number in crossing]
        sends = [(parts[links[number].other], links[number].columns, self.kernel.dtype) for number in crossing]
        halos = dict(zip(crossing, runner.map(_send, sends, others), strict=True))
        calls = [
            (
                self.kernel,
                link.panel,
                self.tiles.handles[link.home],
                link.other_tiles,
                parts[link.home],
                halos.get(number),
                # Waiting for its own sends keeps a long task from holding up another worker.
                [halo for sent, halo in halos.items() if links[sent].other == link.home == link.other],
            )
            for number, link in enumerate(links)
        ]
        results = runner.map(_apply_panel, calls, [link.home for link in links])
        returned = runner.map(_reply, [(results[number],) for number in crossing], [links[n].home for n in crossing])
        own: list[list[Handle]] = [[] for _ in parts]
        received: list[list[Handle]] = [[] for _ in parts]
        for link, result in zip(links, results, strict=True):
            own[link.home].append(result)
        for number, reply in zip(crossing, returned, strict=True):
            received[links[number].other].append([links[number].columns, reply])
        return self.space.map(_add_up, Parts(own), Parts(received))

    def bytes_moved(self, width: int) -> int:
        """Between workers, in one product of ``width`` vectors."""
        workers = self.space.runner.workers
        halo = sum(link.halo for link in self.links if (link.home - link.other) % workers)
        return halo * width * (np.dtype(self.kernel.dtype).itemsize + 8)


def build_blocks(space: Partitioned, tiles: Parts, kernel: Gaussian, spare_memory: float) -> Blocks:
    """Find the panels, and keep as many entries as ``spare_memory`` bytes on each worker allow."""
    runner, handles = space.runner, tiles.handles
    centres, radii = (np.array(part) for part in zip(*space.collect(_enclosing_ball, tiles), strict=True))
    # Diagonal panels come first: they are the longest tasks, and sums start from them.
    pairs = [(p, p) for p in range(space.count)]
    for p in range(space.count):
        apart = np.linalg.norm((centres - centres[p])[:, kernel.period == 0], axis=1) - radii - radii[p]
        pairs += [(p, int(q)) for q in np.flatnonzero(apart <= kernel.reach) if q != p]
    homes = [p for p, _ in pairs]
    calls = [(kernel, handles[p], None if p == q else handles[q], p < q) for p, q in pairs]
    panels = runner.map(_make_panel, calls, homes)
    sizes = runner.gather(runner.map(_measure, [(panel,) for panel in panels], homes))

    links, load = [], np.zeros(runner.workers)
    for (p, q), panel, (entries, halo, copied) in zip(pairs, panels, sizes, strict=True):
        if entries:
            (columns,) = runner.map(_columns, [(panel,)], [q]) if p != q else [None]
            links.append(Link(p, q, panel, columns, None if copied or p == q else handles[q], halo))
            load[p % runner.workers] += entries
    share = 0.0 if _cheap_to_recompute(kernel) else spare_memory / (load.max() * np.dtype(kernel.dtype).itemsize)
    share = min(share, 1.0) if share > 0.05 else 0.0
    if share:
        keeps = [(kernel, link.panel, handles[link.home], link.other_tiles, share) for link in links]
        kept = runner.map(_keep, keeps, [link.home for link in links])
        links = [link._replace(panel=panel) for link, panel in zip(links, kept, strict=True)]
    return Blocks(space, tiles, kernel, links, int(load.sum()), share)


def _cheap_to_recompute(kernel: Gaussian) -> bool:
    """With few features, making an entry again costs about as much as fetching it from memory."""
    return len(kernel.period) <= 8 and kernel.dtype == np.float32 and not kernel.images.any()


def _enclosing_ball(tiles: Tiles) -> tuple[Array, float]:
    centre = tiles.centres.mean(axis=0)
    return centre, float((np.linalg.norm(tiles.centres - centre, axis=1) + tiles.radii).max() * (1 + 1e-9))


def _make_panel(kernel: Gaussian, rows: Tiles, columns: Tiles | None, lower: bool) -> Panel:
    whole = slice(None)
    if columns is None:
        return Panel(find_strips(kernel, rows, None), whole, None, whole, None)
    # Two partitions share the work between them by halving the lower-numbered one.
    if lower:
        strips = find_strips(kernel, rows, columns, tiles=np.arange(len(rows.radii) // 2))
    else:
        strips = find_strips(kernel, rows, columns, first_column_tile=len(columns.radii) // 2)
    panel = Panel(strips, whole, None, whole, None)

    if len(strips.tiles) <= _COPY_SHARE * len(rows.radii):
        index = (strips.tiles[:, None] * TILE + np.arange(TILE)).ravel()
        index = index[index < len(rows.points)]
        copy = Tiles(rows.points[index], rows.centres[strips.tiles], rows.radii[strips.tiles])
        strips = strips._replace(tiles=np.arange(len(strips.tiles)))
        panel = panel._replace(strips=strips, rows=index, row_tiles=copy)
    starts, stops = (np.bincount(ends, minlength=len(columns.points) + 1) for ends in strips.runs.T)
    touched = np.cumsum(starts - stops)[:-1] > 0
    if touched.mean() <= _COPY_SHARE:
        strips = strips._replace(runs=np.append(0, np.cumsum(touched)).astype(np.int32)[strips.runs])
        panel = panel._replace(strips=strips, columns=np.flatnonzero(touched), column_points=columns.points[touched])
    return panel


def _measure(panel: Panel) -> tuple[int, int, bool]:
    """Entries, rows exchanged, and whether the columns were copied."""
    strips = panel.strips
    halo = 0 if strips.diagonal or not len(strips.runs) else int(strips.runs.max())
    return strips.lines * TILE, halo, panel.column_points is not None


def _columns(panel: Panel) -> Index:
    return panel.columns


def _sides(panel: Panel, own: Tiles, other: Tiles | None) -> tuple[Tiles, Array]:
    return panel.row_tiles or own, (other or own).points if panel.column_points is None else panel.column_points


def _keep(kernel: Gaussian, panel: Panel, own: Tiles, other: Tiles | None, share: float) -> Panel:
    return panel._replace(strips=keep_strips(kernel, *_sides(panel, own, other), panel.strips, share))


def _send(block: Array, columns: Index, dtype: type[np.floating]) -> Array:
    return block[columns].astype(dtype, copy=False)


def _apply_panel(
    kernel: Gaussian,
    panel: Panel,
    own: Tiles,
    other: Tiles | None,
    block: Array,
    halo: Array | None,
    _sent: list[Array],
) -> tuple[Index, Array, Array | None]:
    block = _send(block, panel.rows, kernel.dtype)
    on_columns = block if halo is None else halo
    to_rows, to_columns = apply_strips(kernel, *_sides(panel, own, other), panel.strips, block, on_columns)
    return panel.rows, to_rows, None if halo is None else to_columns


def _reply(result: tuple[Index, Array, Array]) -> Array:
    return result[2]


def _add_up(own: list[tuple[Index, Array, Array]], received: list[tuple[Index, Array]]) -> Array:
    (_, diagonal), *rest = [result[:2] for result in own] + received
    total = diagonal.copy() if rest else diagonal
    for rows, values in rest:
        total[rows] += values
    return total
