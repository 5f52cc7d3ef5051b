"""Tell separate pieces of the data apart by the modes of rate 0, which are constant on each."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from dmapdist.arrays import Array

# In all the modes of rate 0, pieces lie at least 2 apart. In the random few that a solver finds of many, they
# still lie well beyond this.
_SAME_PIECE = 0.02
_CELLS_PER_PIECE = 8


def distinct_values(modes: Array) -> Array:
    """A few rows, one of which is close to each. Those of several sets of rows can be stacked and thinned again."""
    cells = np.rint(modes * (_CELLS_PER_PIECE / _SAME_PIECE)).astype(np.int64)
    keys = cells @ np.random.default_rng(0).integers(1, 2**62, modes.shape[1])
    return modes[np.unique(keys, return_index=True)[1]]


def label_pieces(values: Array) -> Array:
    """Number ``distinct_values`` from 0, alike where a chain of close ones joins them."""
    pairs = KDTree(values).query_pairs(_SAME_PIECE, p=np.inf, output_type="ndarray").T
    return connected_components(coo_array((np.ones(pairs.shape[1]), pairs), (len(values),) * 2), directed=False)[1]
