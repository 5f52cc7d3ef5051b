"""Exact sums of the kernel at a few queries, rescaled so that they cannot underflow."""

import math

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import helper, jit
from dmapdist.native.periodic import any_positive, nearest_image, wrap, wrapped_distance, wrapped_squared_distance
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.tiling import TILE, Tiles, make_tiles

_BATCH = 256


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
    # Tiles of tiles let a query pass over most of a large set in a few steps.
    groups, starts = make_tiles(tiles.centres), np.arange(0, len(heaviest), TILE)
    _sum_rows(
        wrap(queries, kernel.period), *tiles, mass, heaviest, np.ascontiguousarray(values, np.float64),
        groups.centres, groups.radii + np.maximum.reduceat(tiles.radii, starts), np.maximum.reduceat(heaviest, starts),
        kernel.epsilon, kernel.period, kernel.images, math.log(kernel.floor), shift, sums,
        np.empty(slopes * queries.shape[1]),
    )  # fmt: skip
    return shift, sums


def merge_scaled_rows(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Add up what ``scaled_rows`` gave for several sets of points."""
    shift = np.max([part[0] for part in parts], axis=0)
    base = np.where(np.isfinite(shift), shift, 0.0)
    return shift, np.sum([np.exp(part - base)[:, None] * sums for part, sums in parts], axis=0)


def nearby_rows(
    kernel: Gaussian, queries: Array, reaches: Array, points: Array, mass: Array, values: Array
) -> tuple[Array, Array]:
    """As ``scaled_rows``, without the points that lie beyond each query's reach."""
    shift, sums = np.full(len(queries), -np.inf), np.zeros((len(queries), values.shape[1] + 1))
    near = np.empty((len(queries), len(points)), bool)
    _mark(
        np.require(points, np.float64, ["C", "W"]),
        queries,
        reaches**2,
        kernel.period,
        near,
        np.empty((points.shape[1] + 1, _BATCH)),
    )
    for query, rows in enumerate(map(np.flatnonzero, near)):
        if len(rows):
            tiles = make_tiles(wrap(points.take(rows, axis=0), kernel.period))
            (shift[query],), (sums[query],) = scaled_rows(
                kernel, queries[[query]], tiles, mass[rows], values.take(rows, axis=0)
            )
    return shift, sums


@helper
def _nearest_tile(
    queries: Array, query: int, centres: Array, radii: Array, heaviest: Array,
    group_centres: Array, group_radii: Array, group_heaviest: Array, period: Array,
) -> int:  # fmt: skip
    """The tile with mass whose far side is nearest."""
    periodic, nearest, least = any_positive(period), 0, np.inf
    for group in range(len(group_radii)):
        apart = wrapped_distance(queries, query, group_centres, group, period, periodic) + group_radii[group]
        if apart < least and group_heaviest[group] > -np.inf:
            nearest, least = group * TILE, apart
    for group in range(len(group_radii)):
        if wrapped_distance(queries, query, group_centres, group, period, periodic) - group_radii[group] <= least:
            for tile in range(group * TILE, min((group + 1) * TILE, len(radii))):
                apart = wrapped_distance(queries, query, centres, tile, period, periodic) + radii[tile]
                if apart <= least and heaviest[tile] > -np.inf:
                    nearest, least = tile, apart
    return nearest


@jit
def _sum_rows(
    queries: Array, points: Array, centres: Array, radii: Array, mass: Array, heaviest: Array, values: Array,
    group_centres: Array, group_radii: Array, group_heaviest: Array,
    epsilon: float, period: Array, images: Array, log_floor: float, shift: Array, sums: Array, log_slopes: Array,
) -> None:  # fmt: skip
    periodic, summed, factor = any_positive(period), any_positive(images), -0.5 / epsilon
    for query in range(len(queries)):
        # Start near the query, so that the bound prunes the others.
        first = _nearest_tile(
            queries, query, centres, radii, heaviest, group_centres, group_radii, group_heaviest, period
        )
        visited = 0
        while visited < len(radii):
            tile = (first + visited) % len(radii)
            visited += 1
            if tile % TILE == 0:
                group = tile // TILE
                gap = wrapped_distance(queries, query, group_centres, group, period, periodic) - group_radii[group]
                if group_heaviest[group] + factor * max(gap, 0.0) ** 2 < shift[query] + log_floor:
                    visited += min(TILE, len(radii) - tile) - 1
                    continue
            gap = max(wrapped_distance(queries, query, centres, tile, period, periodic) - radii[tile], 0.0)
            if heaviest[tile] + factor * gap * gap < shift[query] + log_floor:
                continue
            for j in range(tile * TILE, min((tile + 1) * TILE, len(points))):
                exponent = factor * wrapped_squared_distance(queries, query, points, j, period, periodic)
                if exponent + heaviest[tile] < shift[query] + log_floor or mass[j] == 0:
                    continue
                if exponent + heaviest[tile] > shift[query] + 10:
                    largest = max(shift[query], exponent + math.log(mass[j]))
                    for k in range(sums.shape[1]):
                        sums[query, k] *= math.exp(shift[query] - largest)
                    shift[query] = largest
                term = mass[j] * math.exp(min(exponent - shift[query], 700.0))
                for axis in range(len(period) if summed else len(log_slopes)):
                    apart = nearest_image(queries[query, axis] - points[j, axis], period[axis])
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


@jit
def _mark(points: Array, queries: Array, limits: Array, period: Array, near: Array, work: Array) -> None:
    squared = work[-1]
    for start in range(0, len(points), _BATCH):
        count = min(_BATCH, len(points) - start)
        for i in range(count):
            for axis in range(len(period)):
                work[axis, i] = points[start + i, axis]
        for query in range(len(queries)):
            for i in range(count):
                squared[i] = 0.0
            for axis in range(len(period)):
                x, y, turns = work[axis], queries[query, axis], 1 / period[axis] if period[axis] else 0.0
                for i in range(count):
                    squared[i] += (x[i] - y - period[axis] * np.rint((x[i] - y) * turns)) ** 2
            marks = near[query, start : start + count]
            for i in range(count):
                marks[i] = squared[i] <= limits[query]
