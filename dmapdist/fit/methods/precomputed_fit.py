"""Fit with a sparse matrix of affinities that the user supplies."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.fit.choice.costs import Cost
from dmapdist.fit.fitting import Fit, Fitting
from dmapdist.fit.methods.sparse import GraphRounds
from dmapdist.fit.strays import Strays
from dmapdist.inputs.points import Points
from dmapdist.native.sparse import compact
from dmapdist.operators.sparse import stored_graph
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.staging import stage_whole
from dmapdist.runtime.tables import runs_of


def as_affinities(matrix: Any) -> csr_array:
    """Checked, and exactly symmetric."""
    if not (scipy.sparse.issparse(matrix) or isinstance(matrix, np.ndarray)) or matrix.ndim != 2:
        raise InputError("kernel='precomputed' takes a SciPy sparse matrix of affinities in place of the points.")
    if matrix.shape[0] != matrix.shape[1] or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"Affinities must be a square matrix of real numbers, not {matrix.dtype} of shape {matrix.shape}."
        )
    matrix = csr_array(matrix, dtype=np.float64)
    if len(bad := np.flatnonzero(~((matrix.data >= 0) & (matrix.data < np.inf)))):
        row = np.searchsorted(matrix.indptr, bad[0], side="right") - 1
        raise InputError(f"Row {row} has the affinity {matrix.data[bad[0]]}. They must be finite and not negative.")
    if not matrix.count_nonzero():
        raise InputError("Every affinity is zero.")
    if abs(matrix - matrix.T).max() > 1e-6 * matrix.max():
        raise InputError("Affinities must be symmetric. For a neighbour graph A, pass A.maximum(A.T).")
    # A sample without links stays where it is, which makes it a stray.
    return compact((matrix + matrix.T) / 2 + scipy.sparse.diags_array(matrix.max() * (matrix.sum(axis=1) == 0)))


def row_numbers(affinities: csr_array) -> Array:
    """Stand-in points."""
    return np.arange(affinities.shape[0], dtype=np.float64)[:, None]


def fit_precomputed(fitting: Fitting, affinities: csr_array, cost: Cost) -> Fit:
    spans = [slice(run[0].start, run[-1].stop) for run in runs_of(fitting.pieces, cost.partitions)]
    stored = {f"affinity_{name}": getattr(affinities, name) for name in ("data", "indices", "indptr")}
    layout, graph = stored_graph(
        fitting.runner, spans, [stage_whole(fitting.scratch, *entry) for entry in stored.items()]
    )
    layout = replace(layout, weights=layout.space.map(_weights, fitting.points, Parts(spans)))
    fit = GraphRounds(fitting, layout, cost, Strays(fitting, None), None, graph).fit({"kernel": "precomputed"})
    return replace(fit, variables=stored)


def _weights(points: Points, span: slice) -> Array:
    return points.read(span)[1][:, None]
