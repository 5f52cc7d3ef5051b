"""The exact Gaussian kernel as panels of tiles: the *blocks* method.

A panel is the part of the matrix between two partitions. The worker that holds its rows applies it
and its transpose, and exchanges with the other partition only the rows that the panel touches.
"""

from dataclasses import dataclass
from operator import getitem
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.products import apply_strips, keep_strips
from dmapdist.native.tiles.strips import Strips, find_strips
from dmapdist.native.tiles.tiling import TILE, Tiles
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.runtime.runner import Routes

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


@dataclass(frozen=True)
class Blocks:
    """Applies G to partitioned blocks of vectors."""

    space: Partitioned
    tiles: Parts
    kernel: Gaussian
    diagonal: Parts
    """Each partition's panel with itself."""
    routes: Routes
    """From the partition that has a panel's rows to the one that has its columns."""
    crossing: Parts
    """Each partition's panels with its destinations."""
    other_tiles: Parts
    """Those destinations' tiles, for the panels that copied no columns."""
    touched: Parts
    """Each partition's rows that are columns of its sources' panels."""
    halo_rows: int
    """That pass between workers."""
    entries: int
    """Computed per product; each serves both halves of the matrix."""
    kept_share: float

    def __call__(self, block: Parts) -> Parts:
        space, kernel = self.space, self.kernel
        if not any(self.routes.destinations):
            return space.map(_apply_diagonal, kernel, self.diagonal, self.tiles, block)
        halos = space.exchange(space.map(_halos, block, self.touched, kernel.dtype), self.routes.back)
        own = space.map(_apply_diagonal, kernel, self.diagonal, self.tiles, block)
        crossed = space.map(_apply_crossing, kernel, self.crossing, self.tiles, self.other_tiles, block, halos)
        replies = space.exchange(space.map(getitem, crossed, 1), self.routes)
        return space.map(_add_up, own, crossed, self.touched, replies)

    def bytes_moved(self, width: int) -> int:
        """Between workers, in one product of ``width`` vectors."""
        return self.halo_rows * width * (np.dtype(self.kernel.dtype).itemsize + 8)


def build_blocks(space: Partitioned, tiles: Parts, kernel: Gaussian, spare_memory: float) -> Blocks:
    """Find the panels, and keep as many entries as ``spare_memory`` bytes on each worker allow."""
    runner, handles, numbers = space.runner, tiles.handles, range(space.count)
    centres, radii = (np.array(part) for part in zip(*space.collect(_enclosing_ball, tiles), strict=True))
    # Diagonal panels come first, as they take longest.
    pairs = [(p, p) for p in numbers]
    for p in numbers:
        apart = np.linalg.norm((centres - centres[p])[:, kernel.period == 0], axis=1) - radii - radii[p]
        pairs += [(p, int(q)) for q in np.flatnonzero(apart <= kernel.reach) if q != p]
    # Under a handle of their own, so that other workers need not keep their copies.
    lent, homes = space.map(Tiles._make, tiles).handles, [p for p, _ in pairs]
    made = runner.map(_make_panel, [(kernel, handles[p], None if p == q else lent[q], p < q) for p, q in pairs], homes)
    del lent
    sizes = runner.gather(runner.map(_measure, [(panel,) for panel in made], homes))

    panels, others, load, halo_rows = {}, {}, np.zeros(runner.workers), 0
    for (p, q), panel, (entries, halo, copied) in zip(pairs, made, sizes, strict=True):
        if entries:
            panels[p, q], others[p, q] = panel, None if copied or p == q else handles[q]
            load[p % runner.workers] += entries
            halo_rows += halo if (p - q) % runner.workers else 0
    share = 0.0 if _cheap_to_recompute(kernel) else spare_memory / (load.max() * np.dtype(kernel.dtype).itemsize)
    share = min(share, 1.0) if share > 0.05 else 0.0
    if share:
        keeps = [(kernel, panel, handles[p], others[p, q], share) for (p, q), panel in panels.items()]
        panels = dict(zip(panels, runner.map(_keep, keeps, [p for p, _ in panels]), strict=True))

    routes = Routes.of([[p != q and (p, q) in panels for q in numbers] for p in numbers])
    crossing, other_tiles = (
        Parts([[table[p, q] for q in routes.destinations[p]] for p in numbers]) for table in (panels, others)
    )
    diagonal, crossing = Parts([panels[p, p] for p in numbers]), space.map(list, crossing)
    touched = space.exchange(space.map(_columns, crossing), routes)
    return Blocks(
        space, tiles, kernel, diagonal, routes, crossing, other_tiles, touched, halo_rows, int(load.sum()), share
    )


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


def _columns(panels: list[Panel]) -> list[Index]:
    return [panel.columns for panel in panels]


def _sides(panel: Panel, own: Tiles, other: Tiles | None) -> tuple[Tiles, Array]:
    return panel.row_tiles or own, (other or own).points if panel.column_points is None else panel.column_points


def _keep(kernel: Gaussian, panel: Panel, own: Tiles, other: Tiles | None, share: float) -> Panel:
    return panel._replace(strips=keep_strips(kernel, *_sides(panel, own, other), panel.strips, share))


def _halos(block: Array, touched: list[Index], dtype: type[np.floating]) -> list[Array]:
    return [block[rows].astype(dtype, copy=False) for rows in touched]


def _apply_diagonal(kernel: Gaussian, panel: Panel, tiles: Tiles, block: Array) -> Array:
    block = block.astype(kernel.dtype, copy=False)
    return apply_strips(kernel, tiles, tiles.points, panel.strips, block, block)[0]


def _apply_crossing(
    kernel: Gaussian, panels: list[Panel], tiles: Tiles, others: list[Tiles | None], block: Array, halos: list[Array]
) -> tuple[list[tuple[Index, Array]], list[Array]]:
    """The sums for the partition's own rows, and those for each destination's."""
    own, replies = [], []
    for panel, other, halo in zip(panels, others, halos, strict=True):
        to_rows, to_columns = apply_strips(kernel, *_sides(panel, tiles, other), panel.strips, block[panel.rows], halo)
        own.append((panel.rows, to_rows))
        replies.append(to_columns)
    return own, replies


def _add_up(total: Array, crossed: tuple[list, list], touched: list[Index], replies: list[Array]) -> Array:
    """In place, since nothing else reads the diagonal's sums and a held call runs only once."""
    for rows, values in [*crossed[0], *zip(touched, replies, strict=True)]:
        total[rows] += values
    return total
