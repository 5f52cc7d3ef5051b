"""The Gaussian kernel exp(−‖r‖²/2ε) between tiles, summed over periodic images.

A *strip* is one tile of rows against the runs of columns within its reach. It is built a cache-sized
chunk at a time, and each chunk is applied together with its transpose, so an entry is computed once
and the matrix is exactly symmetric.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse

from dmapdist.arrays import Array
from dmapdist.kernels.jit import helper, jit
from dmapdist.kernels.simd import VECTOR_BYTES, aligned, exp2, multiply
from dmapdist.kernels.tiling import TILE, Tiles, make_tiles, sort_into_tiles, wrap

_CHUNK = 256
# Products round their height up, so kept entries end with spare lines.
_SLACK = 8
_LOG2E = math.log2(math.e)


class Gaussian(NamedTuple):
    """The kernel, and how exactly to evaluate it."""

    epsilon: float
    period: Array
    """One per feature; 0 on an open axis."""
    floor: float = 1e-18
    """Entries below this may be dropped."""
    precision: float = 1e-13
    """The relative error allowed in an entry."""

    @property
    def dtype(self) -> type[np.floating]:
        return np.float32 if self.precision >= 1e-6 and self.floor >= 1e-28 else np.float64

    @property
    def images(self) -> Array:
        """Per axis, how many images past the nearest matter."""
        period = np.where(self.period > 0, self.period, np.inf)
        reach = math.sqrt(-2 * self.epsilon * math.log(self.floor))
        return np.floor(2 * reach / period).astype(np.int64)

    @property
    def reach(self) -> float:
        """The distance past which an entry, with all its images, is below the floor."""
        return math.sqrt(2 * self.epsilon * (np.log1p(self.images).sum() - math.log(self.floor)))

    @property
    def diagonal(self) -> float:
        """The kernel at distance 0, which periodic images raise above 1."""
        total = 1.0
        for period, images in zip(self.period[self.period > 0], self.images[self.period > 0], strict=True):
            shifts = period * (np.arange(images + 1) - images // 2)
            total *= np.exp(-(shifts**2) / (2 * self.epsilon)).sum()
        return float(total)


class Strips(NamedTuple):
    """Which columns each tile of rows meets, and the entries of the strips that are kept."""

    tiles: Array
    pointers: Array
    """Strip ``s`` has the runs ``pointers[s]`` to ``pointers[s + 1]``."""
    runs: Array
    """(start, stop) of columns."""
    diagonal: bool
    """Rows and columns are the same points, and the strips cover the upper triangle."""
    kept: Array
    """The leading strips' entries: a line of ``TILE`` for each of their columns."""

    @property
    def lines(self) -> int:
        return int((self.runs[:, 1] - self.runs[:, 0]).sum(dtype=np.int64))


def find_strips(
    kernel: Gaussian, rows: Tiles, columns: Tiles | None, tiles: Array | None = None, first_column_tile: int = 0
) -> Strips:
    """List the columns within reach of each tile of rows. Without ``columns``, list the upper triangle."""
    tiles = np.arange(len(rows.radii)) if tiles is None else tiles
    pointers = np.zeros(len(tiles) + 1, np.int64)
    runs = np.empty((64 * len(tiles) + 64, 2), np.int32)
    while True:
        total = _list_runs(
            *rows, *(columns or rows), tiles, first_column_tile, columns is None,
            kernel.period, kernel.reach, pointers, runs,
        )  # fmt: skip
        if total <= len(runs):
            break
        runs = np.empty((total, 2), np.int32)
    used = np.diff(pointers) > 0
    pointers = np.append(pointers[:-1][used], total)
    return Strips(tiles[used], pointers, runs[:total].copy(), columns is None, np.empty((0, TILE), kernel.dtype))


def keep_strips(kernel: Gaussian, rows: Tiles, columns: Array, strips: Strips, fraction: float) -> Strips:
    """Store the entries of as many whole strips as make up ``fraction`` of the total."""
    ends = np.append(0, np.cumsum(strips.runs[:, 1] - strips.runs[:, 0], dtype=np.int64))[strips.pointers]
    count = np.searchsorted(ends, fraction * ends[-1], side="right") - 1
    kept = strips._replace(kept=aligned((ends[count] + _SLACK, TILE), kernel.dtype))
    nothing, no_sums = np.empty((0, 0), kernel.dtype), np.empty((0, 0))
    _run(kernel, rows, columns, kept._replace(tiles=strips.tiles[:count]), nothing, nothing, no_sums, no_sums)
    return kept


def apply_strips(
    kernel: Gaussian, rows: Tiles, columns: Array, strips: Strips, on_rows: Array | None, on_columns: Array
) -> tuple[Array, Array]:
    """G times ``on_columns`` and, given ``on_rows``, Gᵀ times that, accumulated in float64.

    On the diagonal both go into one array, which is returned twice.
    """
    width = on_columns.shape[1]
    to_rows = np.zeros((len(rows.points), width))
    to_columns = to_rows if strips.diagonal else np.zeros((0 if on_rows is None else len(columns), width))
    on_columns = np.ascontiguousarray(on_columns, kernel.dtype)
    on_rows = on_columns[:0] if on_rows is None else np.ascontiguousarray(on_rows, kernel.dtype)
    _run(kernel, rows, columns, strips, on_rows, on_columns, to_rows, to_columns)
    return to_rows, to_columns


def strip_columns(strips: Strips) -> Array:
    """The column of every line of every strip."""
    lengths = strips.runs[:, 1] - strips.runs[:, 0]
    return np.repeat(strips.runs[:, 0] - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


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


def scaled_rows(
    kernel: Gaussian, queries: Array, tiles: Tiles, mass: Array, values: Array, slopes: bool = False
) -> tuple[Array, Array]:
    """Exact sums Σ_j mass_j g(query − x_j) [1, values_j], however far a query is from the points.

    Returns ``(shift, sums)``: the true sums are ``exp(shift) * sums``. Terms below the kernel's floor
    times the largest are dropped. With ``slopes``, the sums' derivatives along each axis follow them.
    """
    width = (values.shape[1] + 1) * (1 + slopes * queries.shape[1])
    shift, sums = np.full(len(queries), -np.inf), np.zeros((len(queries), width))
    with np.errstate(divide="ignore"):
        heaviest = np.log(np.maximum.reduceat(mass, np.arange(0, len(mass), TILE)))
    _sum_rows(
        wrap(queries, kernel.period), *tiles, mass, heaviest, np.ascontiguousarray(values, np.float64),
        kernel.epsilon, kernel.period, kernel.images, math.log(kernel.floor), shift, sums,
        np.empty(slopes * queries.shape[1]),
    )  # fmt: skip
    return shift, sums


def merge_scaled_rows(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Add up what ``scaled_rows`` gave for several sets of points."""
    shift = np.max([part[0] for part in parts], axis=0)
    base = np.where(np.isfinite(shift), shift, 0.0)
    return shift, np.sum([np.exp(part - base)[:, None] * sums for part, sums in parts], axis=0)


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
def _nearest_image(difference: float, period: float) -> float:
    return difference - period * np.rint(difference / period) if period > 0 else difference


@helper
def _distance(a: Array, i: int, b: Array, j: int, period: Array, periodic: bool) -> float:
    return math.sqrt(_squared_distance(a, i, b, j, period, periodic))


@helper
def _squared_distance(a: Array, i: int, b: Array, j: int, period: Array, periodic: bool) -> float:
    """Between wrapped points."""
    total = 0.0
    if periodic:
        for axis in range(a.shape[1]):
            apart = abs(a[i, axis] - b[j, axis])
            total += min(apart, abs(period[axis] - apart)) ** 2
    else:
        for axis in range(a.shape[1]):
            total += (a[i, axis] - b[j, axis]) ** 2
    return total


@helper
def _any_positive(values: Array) -> bool:
    found = False
    for i in range(len(values)):
        found |= values[i] > 0
    return found


@jit
def _list_runs(
    rows: Array, centres: Array, radii: Array, columns: Array, column_centres: Array, column_radii: Array,
    tiles: Array, first_column_tile: int, diagonal: bool, period: Array, reach: float, pointers: Array, runs: Array,
) -> int:  # fmt: skip
    """Count the runs, and write as many as ``runs`` has room for."""
    periodic = _any_positive(period)
    total = 0
    for strip in range(len(tiles)):
        tile = tiles[strip]
        limit, last_stop = (radii[tile] + reach) * (1 + 1e-12), -1
        for other in range(tile if diagonal else first_column_tile, len(column_radii)):
            apart = _distance(centres, tile, column_centres, other, period, periodic)
            if apart > limit + column_radii[other]:
                continue
            if radii[tile] > reach:
                # A ball says little about a sparse tile, or one stretched by an outlier.
                near = False
                for i in range(tile * TILE, min((tile + 1) * TILE, len(rows))):
                    gap = _distance(rows, i, column_centres, other, period, periodic)
                    if gap <= (reach + column_radii[other]) * (1 + 1e-12):
                        near = True
                        break
                if not near:
                    continue
            whole = apart + column_radii[other] <= limit or (diagonal and other == tile)
            start, stop = other * TILE, min((other + 1) * TILE, len(columns))
            step = stop - start if whole else 1
            for j in range(start, stop, step):
                if whole or _distance(centres, tile, columns, j, period, periodic) <= limit:
                    total += j != last_stop
                    if total <= len(runs):
                        if j != last_stop:
                            runs[total - 1, 0] = j
                        runs[total - 1, 1] = j + step
                    last_stop = j + step
        pointers[strip + 1] = total
    return total


@helper
def _expanded_entries(
    columns: Array, index: Array, centre: Array, scale: float, period: Array, lowest: float,
    left: Array, right: Array, entries: Array,
) -> None:  # fmt: skip
    """One matrix product gives the exponents, as 2x·y − ‖x‖² − ‖y‖² about the tile's centre."""
    features, periodic = columns.shape[1], _any_positive(period)
    for line in range(len(entries)):
        j, norm = index[line], 0.0
        if periodic:
            for axis in range(features):
                value = scale * _nearest_image(columns[j, axis] - centre[axis], period[axis])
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
        for line in range(count):
            value = on_columns[index[line], 0]
            total = value - value
            for i in range(TILE):
                total += entries[line, i] * row_in[i]
                row_out[i] += entries[line, i] * value
            chunk_out[line, 0] = total
    else:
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
            entries = kept[line : line + count] if is_kept else buffer[:count]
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


@jit
def _sum_rows(
    queries: Array, points: Array, centres: Array, radii: Array, mass: Array, heaviest: Array, values: Array,
    epsilon: float, period: Array, images: Array, log_floor: float, shift: Array, sums: Array, log_slopes: Array,
) -> None:  # fmt: skip
    periodic, summed, factor = _any_positive(period), _any_positive(images), -0.5 / epsilon
    for query in range(len(queries)):
        # Start at the nearest tile with mass, so that the bound prunes the others.
        first, least = 0, np.inf
        for tile in range(len(radii)):
            apart = _distance(queries, query, centres, tile, period, periodic) + radii[tile]
            if apart < least and heaviest[tile] > -np.inf:
                first, least = tile, apart
        for visit in range(len(radii)):
            tile = (first + visit) % len(radii)
            gap = max(_distance(queries, query, centres, tile, period, periodic) - radii[tile], 0.0)
            if heaviest[tile] + factor * gap * gap < shift[query] + log_floor:
                continue
            for j in range(tile * TILE, min((tile + 1) * TILE, len(points))):
                exponent = factor * _squared_distance(queries, query, points, j, period, periodic)
                if exponent + heaviest[tile] < shift[query] + log_floor or mass[j] == 0:
                    continue
                if exponent + heaviest[tile] > shift[query] + 10:
                    largest = max(shift[query], exponent + math.log(mass[j]))
                    for k in range(sums.shape[1]):
                        sums[query, k] *= math.exp(shift[query] - largest)
                    shift[query] = largest
                term = mass[j] * math.exp(min(exponent - shift[query], 700.0))
                for axis in range(len(period) if summed else len(log_slopes)):
                    apart = _nearest_image(queries[query, axis] - points[j, axis], period[axis])
                    series, moment = 1.0, apart
                    for image in range(images[axis]):
                        offset = math.copysign(period[axis], apart) * (image // 2 + 1) * (1 if image % 2 else -1)
                        share = math.exp(-offset * (offset + 2 * apart) / (2 * epsilon))
                        series += share
                        moment += share * (apart + offset)
                    term *= series
                    if len(log_slopes):
                        log_slopes[axis] = 2 * factor * moment / series
                for group in range(len(log_slopes) + 1):
                    base, scaled = group * (values.shape[1] + 1), term * log_slopes[group - 1] if group else term
                    sums[query, base] += scaled
                    for k in range(values.shape[1]):
                        sums[query, base + k + 1] += scaled * values[j, k]
