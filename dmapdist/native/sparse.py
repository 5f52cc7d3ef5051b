"""Loops over sparse matrices in compressed rows."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.native.jit import jit
from dmapdist.native.sharing import in_shares
from dmapdist.native.simd import aligned, sum_rows_2, sum_rows_4

_PANEL = 16


def multiply(matrix: csr_array, block: Array) -> Array:
    """matrix @ block, faster than SciPy for a float64 column or a block of the matrix's type."""
    width, loop = block.shape[1], _multiply_column
    if width > 1 or block.dtype != np.float64:
        if block.dtype != matrix.dtype:
            return matrix @ block
        block, loop = np.pad(block, [(0, 0), (0, -width % _PANEL)]) if width % _PANEL else block, _multiply
    block, result = np.ascontiguousarray(block), aligned((matrix.shape[0], block.shape[1]), block.dtype, np.empty)
    in_shares(
        lambda rows: loop(matrix.indptr[rows.start : rows.stop + 1], matrix.indices, matrix.data, block, result[rows]),
        len(result),
        matrix.nnz * max(block.shape[1], 8),
    )
    return result[:, :width]


def compact(matrix: Any) -> csr_array:
    """In compressed rows, with 32-bit indices where they suffice."""
    matrix = matrix.tocsr()
    if max(matrix.nnz, *matrix.shape) < 2**31:
        matrix.indices, matrix.indptr = (np.asarray(part, np.int32) for part in (matrix.indices, matrix.indptr))
    return matrix


def aggregate(flows: csr_array, included: Array, largest: int) -> Array:
    """Label groups of strongly linked nodes from 0, and nodes that are not included −1.

    A group is a node and its strongest free neighbours, ``largest`` in all. A node with none joins its
    strongest neighbour's. Columns past the last row are ignored.
    """
    labels = np.where(included, -2, -1)
    _aggregate(flows.indptr, flows.indices, np.asarray(flows.data, np.float64), largest, labels)
    return labels


@jit
def _multiply(pointers: Array, columns: Array, entries: Array, block: Array, result: Array) -> None:
    width = block.shape[1]
    for row in range(len(result)):
        start, count = np.int64(pointers[row]), np.int64(pointers[row + 1] - pointers[row])
        for j in range(0, width, _PANEL):
            if block.itemsize == 4:
                sum_rows_2(result, (row * width + j, 0), entries, columns, (start, 1), block, (j, width), count)
            else:
                sum_rows_4(result, (row * width + j, 0), entries, columns, (start, 1), block, (j, width), count)


@jit
def _multiply_column(pointers: Array, columns: Array, entries: Array, column: Array, result: Array) -> None:
    for row in range(len(result)):
        total = 0.0
        for link in range(np.uint64(pointers[row]), np.uint64(pointers[row + 1])):
            total += entries[link] * column[np.uint64(columns[link]), 0]
        result[row, 0] = total


@jit
def _aggregate(pointers: Array, neighbours: Array, flows: Array, largest: int, labels: Array) -> None:
    count = 0
    for node in range(len(labels)):
        if labels[node] != -2:
            continue
        strongest, partner = 0.0, -1
        for link in range(pointers[node], pointers[node + 1]):
            if flows[link] > strongest and node != neighbours[link] < len(labels):
                strongest, partner = flows[link], neighbours[link]
        size, labels[node] = 1, count
        while size < largest:
            best, chosen = 0.25 * strongest, -1
            for link in range(pointers[node], pointers[node + 1]):
                if flows[link] > best and neighbours[link] < len(labels) and labels[neighbours[link]] == -2:
                    best, chosen = flows[link], neighbours[link]
            if chosen < 0:
                break
            labels[chosen] = count
            size += 1
        if size > 1 or partner < 0:
            count += 1
        else:
            labels[node] = labels[partner]
