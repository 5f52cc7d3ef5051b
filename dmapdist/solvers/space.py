"""How solvers handle tall arrays without knowing where the rows live."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.blockwise import add_product
from dmapdist.native.sharing import in_shares
from dmapdist.native.simd import aligned

Tall = Any
"""An array with a row per sample, in whatever form its space keeps it."""

Product = Callable[[Tall], Tall]
Observer = Callable[[int, float, float, Callable[[], Tall]], None]
"""Told of each step: products so far, residual, its target, and how to get an iterate to restart from."""

_ROWS_IN_CACHE = 4096


class Space(Protocol):
    """Runs a function on each partition of rows. Tall arguments, also inside a list, arrive as arrays.

    Functions must not change their arguments, because a task may run twice.
    """

    @property
    def numbers(self) -> Tall:
        """Arrives as the partition's number."""

    def map(self, function: Callable[..., Any], *arguments: Any) -> Tall:
        """Leave the results where they are computed."""

    def collect(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Fetch the results, which should be small."""


class InMemory:
    """The space of plain NumPy arrays."""

    numbers = 0

    def map(self, function: Callable[..., Any], *arguments: Any) -> Tall:
        return function(*arguments)

    def collect(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return [function(*arguments)]


def inner_products(space: Space, blocks: Sequence[Tall], other: Tall) -> Array:
    """[blocks]ᵀ other, in float64."""
    return np.sum(space.collect(_inner_products, list(blocks), other), axis=0)


def combine(blocks: Sequence[Array], coefficients: Array) -> Array:
    """[blocks] @ coefficients, without joining the blocks."""
    dtype, width = blocks[-1].dtype, coefficients.shape[1]
    parts = np.split(coefficients.astype(dtype), np.cumsum([block.shape[1] for block in blocks[:-1]], dtype=int))
    result = aligned((len(blocks[0]), width), dtype)

    def fill(share: slice) -> None:
        for rows in _slices(share):
            for block, part in zip(blocks, parts, strict=True):
                add_product(block[rows], part, result[rows])

    in_shares(fill, len(result), len(result) * coefficients.size / 4, _ROWS_IN_CACHE)
    return result


def squared_norms(block: Array) -> Array:
    total = np.zeros(block.shape[1])
    for rows in _slices(slice(0, len(block))):
        total += np.einsum("ij,ij->j", block[rows], block[rows])
    return total


def _slices(rows: slice) -> list[slice]:
    return [slice(start, start + _ROWS_IN_CACHE) for start in range(rows.start, rows.stop, _ROWS_IN_CACHE)]


def _inner_products(blocks: Sequence[Array], other: Array) -> Array:
    def add_up(share: slice) -> Array:
        # Short float32 sums added up in float64 keep the error independent of the number of rows.
        totals = [np.zeros((block.shape[1], other.shape[1])) for block in blocks]
        for rows in _slices(share):
            for total, block in zip(totals, blocks, strict=True):
                total += block[rows].T @ other[rows]
        return np.vstack(totals)

    work = other.size * sum(block.shape[1] for block in blocks) / 4
    return np.sum(in_shares(add_up, len(other), work, _ROWS_IN_CACHE), axis=0)
