"""What ``moments`` measures, and the projection, for a sparse table. Centring it would make it dense."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dmapdist.arrays import LARGEST_VALUE, Array
from dmapdist.inputs.compressed import BLOCK_ROWS, over_blocks, read_block, refuse_outside
from dmapdist.inputs.prepare.moments import Run, leading_axes, tasks_for
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.views import spool
from dmapdist.native.counts import add_products, column_sums

_WHOLE_COVARIANCE = 4096
# From this share of entries on, dense products are quicker.
_DENSE = 0.25
_TASK_ROWS = 8 * BLOCK_ROWS
# Of a feature's mean square. A smaller variance is only the rounding of the sums.
_ROUNDING = 1e-12


def mean_and_spread(values: Any, run: Run) -> tuple[Array, Array]:
    mean, square = sum(over_blocks(values, run, _power_sums, tasks_for(16 * values.shape[1]))) / values.shape[0]
    variance = square - mean**2
    return mean, np.sqrt(np.where(variance > _ROUNDING * square, variance, 0))


def principal_axes(values: Any, mean: Array, scale: Array, count: int, run: Run) -> tuple[Array, Array]:
    samples, features = values.shape
    centre = mean * scale

    def covariance_times(block: Array | None) -> Array:
        if block is None:
            tasks = min(tasks_for(8 * features**2), max(samples // _TASK_ROWS, 2))
            half: Any = sum(over_blocks(values, run, _half_scatter, tasks))
            scatter = half + half.T - np.diag(half.diagonal())
            return (scatter * scale * scale[:, None] - np.outer(samples * centre, centre)) / (samples - 1)
        scatter = sum(over_blocks(values, run, _scatter_times, tasks_for(block.nbytes), block * scale[:, None]))
        return (scatter * scale[:, None] - np.outer(samples * centre, centre @ block)) / (samples - 1)

    return leading_axes(covariance_times, features, count, _WHOLE_COVARIANCE)


def project(values: Any, recipe: Recipe, run: Run) -> Array:
    """At once and not as a view, because a fit reads its points several times, and they are far smaller."""
    assert recipe.components is not None and recipe.scale is not None
    axes = np.ascontiguousarray(recipe.components * recipe.scale[:, None])
    tasks, empty = max(values.shape[0] // _TASK_ROWS, 2), np.empty((0, axes.shape[1]), np.float32)
    return spool(over_blocks(values, run, _project, tasks, axes, recipe.offset @ axes)) if values.shape[0] else empty


def _blocks(values: Any, ranges: list[slice]) -> Iterator[csr_array]:
    for rows in ranges:
        block = read_block(values, rows)
        refuse_outside(block, rows.start, -LARGEST_VALUE, LARGEST_VALUE, "Values must be finite.")
        yield block


def _power_sums(values: Any, ranges: list[slice]) -> Any:
    return sum(column_sums(block, per_total=False)[1] for block in _blocks(values, ranges))


def _half_scatter(values: Any, ranges: list[slice]) -> Array:
    half = np.zeros((values.shape[1],) * 2)
    for block in _blocks(values, ranges):
        if block.nnz > _DENSE * block.shape[0] * block.shape[1]:
            dense = block.astype(np.float64).toarray()
            half += np.triu(dense.T @ dense)
        else:
            add_products(block, half)
    return half


def _scatter_times(values: Any, ranges: list[slice], vectors: Array) -> Any:
    return sum(block.T @ (block @ vectors) for block in _blocks(values, ranges))


def _project(values: Any, ranges: list[slice], axes: Array, centre: Array) -> Array:
    return np.concatenate([(block @ axes - centre).astype(block.dtype) for block in _blocks(values, ranges)])
