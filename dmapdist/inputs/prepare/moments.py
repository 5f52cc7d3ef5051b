"""Means, spreads and principal axes of a table, from passes over its rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.linalg

from dmapdist.arrays import Array, check_finite
from dmapdist.inputs.views import is_dask, steps
from dmapdist.progress import log

Run = Callable[[Callable[..., Any], Sequence[Sequence[Any]]], list[Any]]
"""Runs a function once per list of arguments, on the job's workers, and returns the results in order."""

WHOLE_COVARIANCE = 1500
_MOST_PASSES = 12
_RESIDUAL = 1e-4
# With more values than this a pass is dear. Then the axes are found only to a residual that is still below their
# sampling error, from a wider block, and float32 data stays float32.
_MANY_VALUES, _ROUGH_RESIDUAL = 2**26, 0.1
_PANEL_VALUES = 2**24
_MOST_TASKS = 64
_RETURNED_BYTES = 2**28


def run_here(function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> list[Any]:
    return [function(*call) for call in calls]


def mean_and_spread(values: Any, run: Run) -> tuple[Array, Array]:
    """Each feature's mean and standard deviation. A constant feature's is exactly 0."""
    # Sums about a row of the data do not cancel as sums about zero would.
    origin = np.asarray(values[0:1], np.float64)[0]
    first, second = total(values, run, _power_sums, origin.nbytes * 2, origin) / values.shape[0]
    return origin + first, np.sqrt(np.maximum(second - first**2, 0))


def principal_axes(values: Any, mean: Array, scale: Array, count: int, run: Run) -> tuple[Array, Array]:
    """The leading axes of (values − mean) · scale as columns, and the variances along them."""
    features, samples = len(mean), max(values.shape[0] - 1, 1)

    rough = features * samples > _MANY_VALUES
    dtype = np.float32 if rough and values.dtype == np.float32 else np.float64

    def covariance_times(block: Array | None) -> Array:
        if block is None:
            return total(values, run, _scatter, 8 * features**2, mean, scale) / samples
        scaled = (scale[:, None] * block / (size := np.abs(scale).max() or 1)).astype(dtype)
        return total(values, run, _scatter_times, block.nbytes, mean, scaled) * (scale[:, None] * size / samples)

    return leading_axes(covariance_times, features, count, WHOLE_COVARIANCE, rough)


def leading_axes(
    covariance_times: Callable[[Array | None], Array], features: int, count: int, most_whole: int, rough: bool = False
) -> tuple[Array, Array]:
    """``covariance_times(None)`` is the matrix itself, which is formed for up to ``most_whole`` features."""
    if features <= max(most_whole, 4 * count):
        variances, axes = _leading(covariance_times(None), count)
    else:
        variances, axes = _krylov_axes(covariance_times, features, count, rough)
    largest = axes[np.abs(axes).argmax(axis=0), np.arange(count)]
    return axes * np.sign(largest), np.maximum(variances, 0)


def _krylov_axes(times: Callable[[Array], Array], features: int, count: int, rough: bool) -> tuple[Array, Array]:
    """Locally optimal block iteration: a pass is dear, and memory stays at three blocks."""
    width, tolerance = (count + 28, _ROUGH_RESIDUAL) if rough else (count + 10, _RESIDUAL)
    basis = images = np.empty((features, 0))
    block = np.random.default_rng(0).normal(size=(features, width))
    for _ in range(_MOST_PASSES):
        for _ in range(2):  # once leaves too much of the basis in a residual that is nearly zero
            block = scipy.linalg.qr(block - basis @ (basis.T @ block), mode="economic", check_finite=False)[0]
        basis, images = np.hstack([basis, block]), np.hstack([images, times(block)])
        variances, rotation = _leading(basis.T @ images, min(2 * width, basis.shape[1]))
        basis, images = basis @ rotation, images @ rotation
        block = (images - basis * variances)[:, :width]
        residual = np.linalg.norm(block[:, :count], axis=0).max()
        if residual <= tolerance * variances[count - 1] + 1e-12 * variances[0]:
            break
    else:
        log.info("The last principal axes are approximate, because their variances are nearly equal.")
    # The images are one step of the power method further on, at no cost.
    return variances[:count], np.linalg.qr(images[:, :count])[0] if rough else basis[:, :count]


def _leading(matrix: Array, count: int) -> tuple[Array, Array]:
    values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(len(matrix) - count, len(matrix) - 1))
    return values[::-1], vectors[:, ::-1]


def tasks_for(result_bytes: int) -> int:
    """How many may each return this much."""
    return int(np.clip(_RETURNED_BYTES // result_bytes, 2, _MOST_TASKS))


def total(values: Any, run: Run, function: Callable[..., Array], result_bytes: int, *arguments: Any) -> Array:
    """One pass: the sum of ``function(values, ranges, *arguments)`` over tasks, each with a list of ranges of rows."""
    ranges = steps(values.shape)
    # Workers cannot read NumPy data or a Dask array for themselves.
    local = isinstance(values, np.ndarray) or is_dask(values)
    tasks = 1 if local else tasks_for(result_bytes)
    size = -(-len(ranges) // tasks)
    calls = [(values, ranges[first : first + size], *arguments) for first in range(0, len(ranges), size)]
    return np.asarray(sum((run_here if local else run)(function, calls)))


def _power_sums(values: Any, ranges: list[slice], origin: Array) -> Array:
    sums = np.zeros((2, len(origin)))
    for rows in ranges:
        check_finite(block := np.asarray(values[rows]), rows.start)
        block = block - origin
        sums[0] += np.einsum("ij->j", block)
        sums[1] += np.einsum("ij,ij->j", block, block)
    return sums


def _scatter(values: Any, ranges: list[slice], mean: Array, scale: Array) -> Array:
    scaled = ((np.asarray(values[rows]) - mean) * scale for rows in ranges)
    return np.asarray(sum(x.T @ x for x in scaled))


def _scatter_times(values: Any, ranges: list[slice], mean: Array, block: Array) -> Array:
    """Ranges of very long rows are gathered into panels, or adding up their products would cost more than those."""
    height = max(rows.stop - rows.start for rows in ranges)
    together = min(max(_PANEL_VALUES // (height * len(mean)), 1), len(ranges))
    panel, sums = np.empty((together * height, len(mean)), block.dtype), np.zeros(block.shape[::-1])
    centre = mean.astype(block.dtype)
    for first in range(0, len(ranges), together):
        filled = 0
        for rows in ranges[first : first + together]:
            np.subtract(values[rows], centre, out=panel[filled : (filled := filled + rows.stop - rows.start)])
        sums += (panel[:filled] @ block).T @ panel[:filled]
    return sums.T
