"""The array type used in annotations, and the values that an array may hold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmapdist.errors import InputError

Array = NDArray[Any]
Rows = dict[str, Array]
"""Per-sample variables, for some of the samples."""

LARGEST_VALUE = 1e100
"""Squared distances must not overflow."""


def check_finite(
    block: Array, first_row: int, of: str | None = None, first_column: int = 0, largest: float = LARGEST_VALUE
) -> None:
    """Name the first cell that is NaN or too large. ``of`` says what the rows belong to, if not to the input."""
    if not block.size or (-largest <= float(block.min()) and float(block.max()) <= largest):
        return
    row, column = np.argwhere(~(np.abs(block, dtype=np.float64) <= largest))[0]
    raise InputError(
        f"Row {first_row + row}{f' of {of}' if of else ''} has the value {block[row, column]} in column "
        f"{first_column + column}. Values must be finite, and at most {largest:g} in size."
    )
