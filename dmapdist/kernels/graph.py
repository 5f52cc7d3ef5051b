"""Loops over sparse matrices in compressed rows."""

import numpy as np
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.kernels.jit import jit

_LARGEST_AGGREGATE = 8


def multiply(matrix: csr_array, block: Array) -> Array:
    return matrix @ block


def aggregate(flows: csr_array, included: Array) -> Array:
    """Label small groups of strongly linked nodes from 0, and nodes that are not included −1."""
    labels = np.where(included, -2, -1)
    pointers, neighbours = (np.asarray(part, np.int64) for part in (flows.indptr, flows.indices))
    _aggregate(pointers, neighbours, np.asarray(flows.data, np.float64), labels)
    return labels


@jit
def _aggregate(pointers: Array, neighbours: Array, flows: Array, labels: Array) -> None:
    count = 0
    for node in range(len(labels)):
        if labels[node] != -2:
            continue
        strongest, partner = 0.0, -1
        for link in range(pointers[node], pointers[node + 1]):
            if flows[link] > strongest:
                strongest, partner = flows[link], neighbours[link]
        size = 1
        while size < _LARGEST_AGGREGATE:
            best, chosen = 0.25 * strongest, -1
            for link in range(pointers[node], pointers[node + 1]):
                if flows[link] > best and labels[neighbours[link]] == -2:
                    best, chosen = flows[link], neighbours[link]
            if chosen < 0:
                break
            labels[chosen] = count
            size += 1
        if size > 1:
            labels[node] = count
            count += 1
        else:
            labels[node] = labels[partner] if partner >= 0 else -1
