"""Make the Gaussian kernel's entries, strip by strip, and apply or keep them.

A strip is built a cache-sized chunk at a time, and each chunk is applied together with its transpose, so an
entry is computed once and the matrix is exactly symmetric.
"""

import math

import numpy as np
import scipy.sparse

from dmapdist.arrays import Array
from dmapdist.native.jit import helper, jit
from dmapdist.native.periodic import any_positive, nearest_image, wrap
from dmapdist.native.sharing import in_shares
from dmapdist.native.simd import VECTOR_BYTES, aligned, exp2, multiply
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.strips import Strips, find_strips, strip_columns
from dmapdist.native.tiles.tiling import TILE, Tiles, make_tiles, sort_into_tiles

_CHUNK = 256
# Products round their height up, so kept entries end with spare lines.
_SLACK = 8
_LOG2E = math.log2(math.e)


def keep_strips(kernel: Gaussian, rows: Tiles, columns: Array, strips: Strips, fraction: float) -> Strips:
    """Store the entries of as many whole strips as make up ``fraction`` of the total."""
    starts = strips.starts
    count = np.searchsorted(starts, fraction * starts[-1], side="right") - 1
    lines = int(starts[count])
    kept = strips._replace(kept=aligned((lines + _SLACK, TILE), kernel.dtype))
    nothing, no_sums = np.empty((0, 0), kernel.dtype), np.empty((0, 0))

    def fill(some: slice) -> None:
        _run(kernel, rows, columns, kept.starting_in(some), nothing, nothing, no_sums, no_sums)

    in_shares(fill, lines, lines * TILE * (4 + columns.shape[1] / 8))
    return kept


def apply_strips(
    kernel: Gaussian, rows: Tiles, columns: Array, strips: Strips, on_rows: Array | None, on_columns: Array | None
) -> tuple[Array, Array]:
    """G times ``on_columns`` and Gᵀ times ``on_rows``, accumulated in float64. Either may be left out.

    On the diagonal both go into one array, which is returned twice.
    """
    width = max(block.shape[1] for block in (on_rows, on_columns) if block is not None)
    from_rows, from_columns = (
        np.ascontiguousarray(np.empty((0, width)) if block is None else block, kernel.dtype)
        for block in (on_rows, on_columns)
    )

    def apply(lines: slice) -> tuple[Array, Array]:
        to_rows = np.zeros((len(rows.points) if on_columns is not None else 0, width))
        to_columns = to_rows if strips.diagonal else np.zeros((len(columns) if len(from_rows) else 0, width))
        _run(kernel, rows, columns, strips.starting_in(lines), from_rows, from_columns, to_rows, to_columns)
        return to_rows, to_columns

    (to_rows, to_columns), *others = in_shares(apply, strips.lines, strips.lines * TILE * (1 + width / 4))
    for more_rows, more_columns in others:
        to_rows += more_rows
        to_columns += 0 if strips.diagonal else more_columns
    return to_rows, to_columns


def sparse_matrix(kernel: Gaussian, points: Array, memory: float) -> scipy.sparse.csr_array | None:
    """The kernel among a modest number of points, or None if building it needs more than ``memory`` bytes."""
    order, tiles = sort_into_tiles(wrap(points, kernel.period))
    strips = find_strips(kernel, tiles, None)
    if strips.lines * TILE * (np.dtype(kernel.dtype).itemsize + 1) > memory:
        return None
    entries = keep_strips(kernel, tiles, tiles.points, strips, 1.0).kept[:-_SLACK].ravel()
    if 64 * np.count_nonzero(entries) > memory:
        return None
    run_tiles = np.repeat(strips.tiles, np.diff(strips.pointers))
    line_starts = np.repeat(run_tiles * TILE, strips.runs[:, 1] - strips.runs[:, 0])
    found = np.flatnonzero(entries > 0)
    line, lane = found // TILE, found % TILE
    order = order.astype(np.int32)
    pairs = order[strip_columns(strips)][line], order[line_starts[line] + lane]
    upper = scipy.sparse.csr_array((entries[found].astype(np.float64), pairs), shape=(len(order),) * 2)
    return (upper + upper.T).tocsr()


def dense_matrix(kernel: Gaussian, points: Array) -> Array:
    """The kernel among a few wrapped points."""
    tiles, count = make_tiles(points), len(points)
    runs = np.tile(np.array([0, count], np.int32), (len(tiles.radii), 1))
    strips = Strips(np.arange(len(runs)), np.arange(len(runs) + 1), runs, False, np.empty((0, TILE), kernel.dtype))
    entries = keep_strips(kernel, tiles, points, strips, 1.0).kept[:-_SLACK].reshape(-1, count, TILE)
    return entries.transpose(1, 0, 2).reshape(count, -1)[:, :count]


def _run(kernel: Gaussian, rows: Tiles, columns: Array, strips: Strips, *vectors: Array) -> None:
    dtype, width = kernel.dtype, vectors[1].shape[1]
    features, lanes = columns.shape[1], VECTOR_BYTES // np.dtype(dtype).itemsize
    padded = 1 if width == 1 else -(-width // lanes) * lanes
    # Expanding the square costs digits as a tile widens, and needs one image to serve a whole tile.
    widest = math.sqrt(2 * kernel.epsilon * kernel.precision / np.finfo(dtype).eps)
    if kernel.period.any():
        widest = min(widest, kernel.period[kernel.period > 0].min() / 2 - kernel.reach)
    _sweep(
        *rows, columns, *strips, *vectors,
        math.sqrt(_LOG2E / (2 * kernel.epsilon)), kernel.period, kernel.images, widest,
        dtype(math.log2(kernel.floor)), kernel.diagonal,
        aligned((features + 2, TILE), dtype), aligned((_CHUNK, features + 2), dtype),
        aligned((features + 3, TILE), np.float64), aligned((_CHUNK, TILE), dtype), np.empty(_CHUNK, np.uint32),
        aligned((2, TILE, padded), dtype), aligned((2, _CHUNK, padded), dtype),
    )  # fmt: skip


@helper
def _expanded_entries(
    columns: Array, index: Array, centre: Array, scale: float, period: Array, lowest: float,
    left: Array, right: Array, entries: Array,
) -> None:  # fmt: skip
    """One matrix product gives the exponents, as 2x·y − ‖x‖² − ‖y‖² about the tile's centre."""
    features, periodic = columns.shape[1], any_positive(period)
    for line in range(len(entries)):
        j, norm = index[line], 0.0
        if periodic:
            for axis in range(features):
                value = scale * nearest_image(columns[j, axis] - centre[axis], period[axis])
                right[line, axis] = value
                norm += value * value
        else:
            for axis in range(features):
                value = scale * (columns[j, axis] - centre[axis])
                right[line, axis] = value
                norm += value * value
        right[line, features], right[line, features + 1] = 1.0, -norm
    multiply(entries, right, features + 2, 1, left, (len(entries) + 7) // 8 * 8, features + 2)
    flat, zero = entries.reshape(entries.size), lowest - lowest
    for i in range(len(flat)):
        exponent = flat[i]
        flat[i] = exp2(exponent) if exponent > lowest else zero


@helper
def _direct_entries(
    columns: Array, index: Array, scale: float, period: Array, images: Array, lowest: float,
    work: Array, entries: Array,
) -> None:  # fmt: skip
    """Entries from float64 differences: for wide tiles, and where periodic images compete."""
    features, factor = columns.shape[1], scale * scale
    exponent, product, series = work[features], work[features + 1], work[features + 2]
    for line in range(len(entries)):
        for i in range(TILE):
            exponent[i], product[i] = 0.0, 1.0
        for axis in range(features):
            y, length, x = columns[index[line], axis], period[axis], work[axis]
            if length == 0:
                for i in range(TILE):
                    exponent[i] -= factor * (x[i] - y) ** 2
                continue
            for i in range(TILE):
                exponent[i] -= factor * min(abs(x[i] - y), length - abs(x[i] - y)) ** 2
                series[i] = 1.0
            for image in range(images[axis]):
                offset = length * (image // 2 + 1) * (1 if image % 2 else -1)
                for i in range(TILE):
                    nearest = min(abs(x[i] - y), length - abs(x[i] - y))
                    series[i] += exp2(max(-factor * offset * (offset + 2 * nearest), -1000.0))
            if images[axis]:
                for i in range(TILE):
                    product[i] *= series[i]
        for i in range(TILE):
            entries[line, i] = exp2(exponent[i]) * product[i] if exponent[i] > lowest else 0.0


@helper
def _load_rows(rows: Array, start: int, centre: Array, scale: float, left: Array, work: Array) -> None:
    """Lay a tile out by axis, for both ways of making entries. A short tile repeats its last row."""
    features = rows.shape[1]
    for i in range(TILE):
        row, norm = min(start + i, len(rows) - 1), 0.0
        for axis in range(features):
            work[axis, i] = rows[row, axis]
            value = scale * (rows[row, axis] - centre[axis])
            left[axis, i] = 2 * value
            norm += value * value
        left[features, i], left[features + 1, i] = -norm, 1.0


@helper
def _apply_chunk(
    entries: Array, index: Array, start: int, on_columns: Array, to_rows: Array, to_columns: Array,
    by_row: Array, by_column: Array,
) -> None:  # fmt: skip
    count, width = len(entries), on_columns.shape[1]
    tile_in, tile_out, chunk_in, chunk_out = by_row[0], by_row[1], by_column[0], by_column[1]
    if width == 1:
        row_in, row_out = tile_in.reshape(tile_in.size), tile_out.reshape(tile_out.size)
        for i in range(TILE):
            row_out[i] = 0.0
        zero = row_out[0]
        for line in range(count):
            value, total = on_columns[index[line], 0] if len(to_rows) else zero, zero
            for i in range(TILE):
                total += entries[line, i] * row_in[i]
                row_out[i] += entries[line, i] * value
            chunk_out[line, 0] = total
    else:
        if len(to_rows):
            for line in range(count):
                j = index[line]
                for k in range(width):
                    chunk_in[line, k] = on_columns[j, k]
            multiply(tile_out, entries, 1, TILE, chunk_in, TILE, count)
        if len(to_columns):
            multiply(chunk_out, entries, TILE, 1, tile_in, (count + 7) // 8 * 8, TILE)
    for i in range(min(TILE, len(to_rows) - start)):
        for k in range(width):
            to_rows[start + i, k] += tile_out[i, k]
    for line in range(count if len(to_columns) else 0):
        j = index[line]
        for k in range(width):
            to_columns[j, k] += chunk_out[line, k]


@jit
def _sweep(
    rows: Array, centres: Array, radii: Array, columns: Array,
    tiles: Array, pointers: Array, runs: Array, diagonal: bool, kept: Array,
    on_rows: Array, on_columns: Array, to_rows: Array, to_columns: Array,
    scale: float, period: Array, images: Array, widest: float, lowest: float, self_entry: float,
    left: Array, right: Array, work: Array, buffer: Array, index: Array, by_row: Array, by_column: Array,
) -> None:  # fmt: skip
    """Apply every strip; or, given vectors of no columns, fill ``kept``."""
    width, line = on_columns.shape[1], 0
    for strip in range(len(tiles)):
        tile = tiles[strip]
        start, height = tile * TILE, min(TILE, len(rows) - tile * TILE)
        is_kept = line < len(kept) - _SLACK
        if width == 0 or not is_kept:
            _load_rows(rows, start, centres[tile], scale, left, work)
        for i in range(TILE if len(on_rows) else 0):
            for k in range(width):
                by_row[0, i, k] = on_rows[start + i, k] if i < height else 0.0
        run = pointers[strip]
        column = runs[run, 0]
        while run < pointers[strip + 1]:
            count = 0
            while count < _CHUNK and run < pointers[strip + 1]:
                index[count] = column
                count += 1
                column += 1
                if column == runs[run, 1]:
                    run += 1
                    column = runs[min(run, len(runs) - 1), 0]
            # Making entries overwrites the lines after them, which another thread may own.
            entries = kept[line : line + count] if is_kept and width else buffer[:count]
            line += count
            if width == 0 or not is_kept:
                if radii[tile] <= widest:
                    _expanded_entries(columns, index, centres[tile], scale, period, lowest, left, right, entries)
                else:
                    _direct_entries(columns, index, scale, period, images, lowest, work, entries)
                for j in range(count if height < TILE else 0):
                    for i in range(height, TILE):
                        entries[j, i] = 0.0
                if diagonal and index[0] == start:
                    for j in range(height):
                        entries[j, j] = self_entry / 2
                        for i in range(j + 1, TILE):
                            entries[j, i] = 0.0
            if width:
                _apply_chunk(entries, index, start, on_columns, to_rows, to_columns, by_row, by_column)
            else:
                target = kept[line - count : line]
                for j in range(count):
                    for i in range(TILE):
                        target[j, i] = entries[j, i]
