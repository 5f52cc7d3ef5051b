"""Row-by-row arithmetic on blocks of vectors, in one pass. NumPy is slow to broadcast over short rows."""

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import jit
from dmapdist.native.sharing import in_shares
from dmapdist.native.simd import add_product_4x2, aligned


def scale_rows(block: Array, scale: Array) -> Array:
    """scale × block, in the block's type. ``scale`` is a float64 column."""
    block, result = np.ascontiguousarray(block), aligned(block.shape, block.dtype, np.empty)
    in_shares(lambda rows: _scale_rows(block[rows], scale[rows], result[rows]), len(block), 2 * block.size)
    return result


def add_scaled(block: Array, other: Array, scale: Array, sign: float) -> Array:
    """block ± scale × other, taken in float64 and rounded to the block's type."""
    result = aligned(block.shape, block.dtype, np.empty)
    _add_scaled(np.ascontiguousarray(block), np.ascontiguousarray(other), scale, sign, result)
    return result


def add_from_groups(block: Array, values: Array, labels: Array, scale: Array) -> Array:
    """block + scale × values[labels], where a label past the last row of ``values`` adds nothing."""
    result = np.array(block, order="C")
    _add_from_groups(np.ascontiguousarray(values), labels, scale, result)
    return result


def add_product(block: Array, coefficients: Array, result: Array) -> None:
    """result += block @ coefficients. For few columns BLAS is several times slower than this."""
    rows = 0
    if result.shape[1] * result.itemsize % 64 == 0 and block.dtype == result.dtype and block.shape[1] <= 128:
        rows = len(block) // 4 * 4
        _add_product(np.ascontiguousarray(block[:rows]), np.ascontiguousarray(coefficients), result[:rows])
    result[rows:] += block[rows:] @ coefficients


def largest_ratios(block: Array, sizes: Array, least: Array) -> Array:
    """Per column, the largest |block| / max(|sizes|, least), over the rows where the column ``least`` is positive."""
    largest = np.zeros(block.shape[1])
    for start in range(0, len(block), 4096):
        rows = slice(start, start + 4096)
        floor = np.where(least[rows] > 0, least[rows], np.inf)
        largest = np.maximum(largest, (np.abs(block[rows]) / np.maximum(np.abs(sizes[rows]), floor)).max(axis=0))
    return largest


@jit
def _scale_rows(block: Array, scale: Array, result: Array) -> None:
    for row in range(len(block)):
        factor = scale[row, 0]
        for column in range(block.shape[1]):
            result[row, column] = factor * block[row, column]


@jit
def _add_scaled(block: Array, other: Array, scale: Array, sign: float, result: Array) -> None:
    for row in range(len(block)):
        factor = sign * scale[row, 0]
        for column in range(block.shape[1]):
            result[row, column] = block[row, column] + factor * other[row, column]


@jit
def _add_from_groups(values: Array, labels: Array, scale: Array, result: Array) -> None:
    for row in range(len(result)):
        group, factor = np.uint32(labels[row]), scale[row, 0]
        for column in range(result.shape[1] if group < len(values) else 0):
            result[row, column] += factor * values[group, column]


@jit
def scale_both_ways(block: Array, first: int, by_row: Array, by_column: Array, out: Array) -> None:
    """Fill ``out`` with the block's columns from ``first`` on, scaled."""
    for row in range(len(out)):
        for column in range(out.shape[1]):
            out[row, column] = by_row[row] * by_column[column] * block[row, np.uint64(first + column)]


@jit
def _add_product(block: Array, coefficients: Array, result: Array) -> None:
    depth, width = coefficients.shape
    for i in range(0, len(block), 4):
        for j in range(0, width, 64 // result.itemsize):
            add_product_4x2(
                result, (i * width + j, width), block, (i * depth, depth, 1), coefficients, (j, width), depth
            )
