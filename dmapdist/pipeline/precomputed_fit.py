"""Fit with a sparse matrix of affinities that the user supplies."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.kernels.graph import compact
from dmapdist.operators.graph import stored_graph
from dmapdist.operators.partitioned import Parts
from dmapdist.operators.staging import stage_whole
from dmapdist.pipeline.costs import Cost
from dmapdist.pipeline.graph_fit import GraphRounds
from dmapdist.pipeline.job import Fit, Job
from dmapdist.pipeline.strays import Strays
from dmapdist.pipeline.survey import runs_of
from dmapdist.storage.points import Points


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


def fit_precomputed(job: Job, affinities: csr_array, cost: Cost) -> Fit:
    spans = [slice(run[0].start, run[-1].stop) for run in runs_of(job.pieces, cost.partitions)]
    stored = {f"affinity_{name}": getattr(affinities, name) for name in ("data", "indices", "indptr")}
    layout, graph = stored_graph(job.runner, spans, [stage_whole(job.scratch, *entry) for entry in stored.items()])
    layout = replace(layout, weights=layout.space.map(_weights, job.points, Parts(spans)))
    fit = GraphRounds(job, layout, cost, Strays(job, None), None, graph).fit({"kernel": "precomputed"})
    return replace(fit, variables=stored)


def _weights(points: Points, span: slice) -> Array:
    return points.read(span)[1][:, None]
