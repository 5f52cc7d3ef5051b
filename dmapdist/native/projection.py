"""Rows times a matrix. Unlike BLAS, it rounds a row the same way whatever rows come with it."""

from dmapdist.arrays import Array
from dmapdist.native.jit import jit


@jit
def project(block: Array, mean: Array, axes: Array, out: Array) -> None:
    """(block − mean) axesᵀ."""
    for row in range(len(block)):
        for axis in range(len(axes)):
            total = 0.0
            for feature in range(len(mean)):
                total += (block[row, feature] - mean[feature]) * axes[axis, feature]
            out[row, axis] = total
