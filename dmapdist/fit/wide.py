"""Keep the distances of a very wide field, as coordinates with no more features than samples.

The inner products are accumulated over slabs of columns, reading every chunk once. Their Cholesky factor
is a set of points exactly as far apart as the field's rows, and any method and any ε can use those. Delays
are sums of shifted inner products, so they are never materialised.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmapdist.arrays import Array, check_finite
from dmapdist.inputs.formats.zarr_stores import StoredArray
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.metrics import maps_rows
from dmapdist.inputs.views import unmapped
from dmapdist.native.gram import coordinates, inner_product_bands, upper_triangle, with_delays
from dmapdist.progress import stage
from dmapdist.runtime.runner import Runner
from dmapdist.runtime.staging import StagedArray, stage_array, stage_whole
from dmapdist.storage.scratch import Scratch

_LEAST_VALUES = 2**25
_SLAB_BYTES, _LEAST_SLAB_COLUMNS = 2**25 + 2**23, 1024
_LARGEST = 1e30


def is_wide(points: Points, runner: Runner) -> bool:
    """Whether keeping distances pays and fits. It cannot serve periods or a metric that maps the rows."""
    rows = points.delayed.source.shape[0] if points.delayed else points.count
    pays = points.features >= 2 * rows and points.count * points.features >= _LEAST_VALUES
    fits = distances_memory(rows, runner) < runner.memory
    return pays and fits and not any(points.period or ()) and not maps_rows(points.recipe.metric)


def distances_memory(rows: int, runner: Runner) -> float:
    """On the worker that adds up the inner products."""
    return (12 + 4 * runner.threads / runner.workers) * rows**2


@dataclass(frozen=True)
class _Field:
    """The undelayed values, as near to their storage as can be."""

    array: Any
    """(sample, *cell)."""
    chunks: tuple[int, ...]
    dtype: np.dtype
    factors: Any
    """Per cell, flattened: its scale, or NaN for a cell that is not a feature. None if all are 1."""

    def regions(self, columns: int) -> list[tuple[slice, ...]]:
        """Ranges of cells, of whole chunks, with about this many columns where chunks allow."""
        steps = list(self.chunks[1:])
        for axis in reversed(range(len(steps))):
            steps[axis] = min(steps[axis] * max(columns // math.prod(steps), 1), self.array.shape[1 + axis])
        along = [
            [slice(at, at + step) for at in range(0, size, step)]
            for step, size in zip(steps, self.array.shape[1:], strict=True)
        ]
        return list(itertools.product(*along))

    def read(self, rows: slice, region: tuple[slice, ...]) -> Array:
        whole = all(
            part.start == 0 and part.stop >= size for part, size in zip(region, self.array.shape[1:], strict=True)
        )
        block = self.array[rows] if whole else self.array[(rows, *region)]
        block = np.array(block, self.dtype, order="C", copy=None if isinstance(self.array, StoredArray) else True)
        block = np.require(block.reshape(len(block), -1), requirements=["W"])
        if self.factors is not None:
            factors = self.factors[slice(0, self.factors.shape[0])].reshape(self.array.shape[1:])[region].ravel()
            block = block.compress(~np.isnan(factors), axis=1) * factors[~np.isnan(factors)].astype(self.dtype)
        check_finite(block, rows.start, largest=_LARGEST)
        return block


def keep_distances(points: Points, runner: Runner, scratch: Scratch, tol: float) -> Points:
    """The same samples, labels and distances, in scratch space."""
    dtype = np.dtype(np.float32 if points.dtype == np.float32 and tol >= 3e-5 else np.float64)
    field = _open_field(points, dtype, runner, scratch)
    count = field.array.shape[0]
    columns = max(_SLAB_BYTES // (count * dtype.itemsize), _LEAST_SLAB_COLUMNS)
    regions = field.regions(columns)
    with stage("distances") as progress:
        if math.prod(field.chunks[1:]) <= 3 * columns:
            slabs = [(_Field.read, field, slice(0, count), region) for region in regions]
        else:
            slabs = _restage(field, regions, columns, runner, scratch)
        runs = [slabs[worker :: runner.threads] for worker in range(min(runner.threads, len(slabs)))]
        parts = runner.map(_accumulate, [(_Slabs(run), count, dtype) for run in runs])
        delayed = points.delayed
        delays = (delayed.delays, delayed.lag, delayed.source_rows(slice(None))) if delayed else None
        solved = runner.task(_store_coordinates, parts, delays, dtype, scratch)
        del parts
        (values,) = runner.gather([solved])
        progress.status = f"{points.features:,} features kept as {values.shape[1]:,}"
    reduced = {"features": points.features, "address": points.address}
    recipe = replace(points.recipe, reduced=reduced)
    return replace(
        points, values=values, chunk_rows=1, feature_labels={}, period=None, recipe=recipe, origin=None, delayed=None
    )


@dataclass(frozen=True)
class _Slabs:
    """Calls that each give a slab. Wrapped, so that Dask does not take them for tasks."""

    calls: list[tuple]


def _open_field(points: Points, dtype: np.dtype, runner: Runner, scratch: Scratch) -> _Field:
    values, recipe = points.delayed.source if points.delayed else points.values, points.recipe
    stored = unmapped(values)
    cells = recipe.grid.cells if recipe.grid else np.arange(values.shape[1])
    plain = recipe.components is None and stored.shape[1:] == (recipe.grid.shape if recipe.grid else values.shape[1:])
    if isinstance(stored, StoredArray) and plain and not recipe.steps and len(cells) == values.shape[1]:
        factors = None
        if recipe.grid or recipe.scale is not None:
            per_cell = np.full(math.prod(stored.shape[1:]), np.nan)
            per_cell[cells] = 1 if recipe.scale is None else recipe.scale
            factors = stage_whole(scratch, "factors", per_cell)
        return _Field(stored, stored.chunks, dtype, factors)
    if isinstance(values, np.ndarray) and runner.in_process:
        return _Field(values, (1, 1), dtype, None)
    rows = Points(values, chunk_rows=(points.origin or points).chunk_rows)
    return _Field(
        stage_array(values, "field", dtype, rows, runner, scratch),
        (rows.pieces(runner.threads)[0].stop, values.shape[1]),
        dtype,
        None,
    )


def _restage(
    field: _Field, regions: list[tuple[slice, ...]], columns: int, runner: Runner, scratch: Scratch
) -> list[tuple]:
    """Chunks that span too many columns are cut into slabs in scratch space, so that each is still read once."""
    count, slabs = field.array.shape[0], []
    step = field.chunks[0] * max(_SLAB_BYTES // (math.prod(field.chunks) * field.dtype.itemsize), 1)
    pieces = [slice(start, min(start + step, count)) for start in range(0, count, step)]
    calls = [
        (field, piece, region, columns, scratch, number) for number, region in enumerate(regions) for piece in pieces
    ]
    for number, width in enumerate(runner.run(_cut, calls)[:: len(pieces)]):
        for first in range(0, width, columns):
            slabs.append((_join, scratch, number, pieces, first, min(columns, width - first), field.dtype))
    return slabs


def _cut(field: _Field, piece: slice, region: tuple[slice, ...], columns: int, scratch: Scratch, number: int) -> int:
    block = field.read(piece, region)
    slabs = [block[:, first : first + columns].ravel() for first in range(0, block.shape[1] + 1, columns)]
    scratch.write(f"slabs-{number}-{piece.start}", np.concatenate(slabs))
    return block.shape[1]


def _join(scratch: Scratch, number: int, pieces: list[slice], first: int, width: int, dtype: np.dtype) -> Array:
    heights = [piece.stop - piece.start for piece in pieces]
    parts = [
        scratch.read(f"slabs-{number}-{piece.start}", dtype, first * height, (first + width) * height)
        for piece, height in zip(pieces, heights, strict=True)
    ]
    return np.concatenate(parts).reshape(-1, width)


def _accumulate(slabs: _Slabs, count: int, dtype: np.dtype) -> list[Array]:
    return inner_product_bands((read(*arguments) for read, *arguments in slabs.calls), count, dtype)


def _store_coordinates(
    parts: list[list[Array]], delays: tuple | None, dtype: np.dtype, scratch: Scratch
) -> StagedArray:
    gram = upper_triangle(parts)
    points = coordinates(with_delays(gram, *delays) if delays else gram, 3 * np.finfo(dtype).eps, dtype.type)
    del gram
    return stage_whole(scratch, "coordinates", points)
