"""A matrix of affinities that the user supplies."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import scipy.sparse
import xarray as xr
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.kernels.base import Built, Kernel, register
from dmapdist.native.sparse import compact
from dmapdist.operators.coarse import spans_of
from dmapdist.operators.samples import Samples
from dmapdist.operators.sparse import build_graph
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.staging import stage_whole

_PARTS = ("data", "indices", "indptr")
_PROBED_ROWS, _PROBED_ENTRIES = 20, 200
# Two rows that are alike share a large affinity, and a small distance. Past this rank correlation it is the latter.
_LIKE_DISTANCES = 0.3


@register
@dataclass(frozen=True)
class PrecomputedKernel(Kernel):
    """The input is itself a symmetric sparse matrix of affinities. Rates are per step."""

    name = "precomputed"
    has_epsilon = has_points = False
    affinities: Any = field(default=None, repr=False, compare=False)

    def take_input(self, source: Any) -> tuple[Self, Array]:
        """The points are row numbers, which stay with their samples however a result is reordered."""
        affinities = _checked(source)
        return replace(self, affinities=affinities), np.arange(affinities.shape[0], dtype=np.float64)[:, None]

    @property
    def own_input(self) -> csr_array:
        return self.affinities

    def entries_per_sample(self, within: Callable[[float], float], tol: float) -> float:
        return self.affinities.nnz / self.affinities.shape[0]

    def build(self, samples: Samples, epsilon: float) -> Built:
        names, variables = [f"affinity_{part}" for part in _PARTS], {}
        if samples.stored:
            arrays: list[Any] = [samples.stored(name) for name in names]
        else:
            variables = {name: getattr(self.affinities, part) for name, part in zip(names, _PARTS, strict=True)}
            arrays = [stage_whole(samples.scratch, *entry) for entry in variables.items()]
        layout, count = samples.sort(_by_row_number), arrays[2].shape[0] - 1
        space = layout.space
        spans = spans_of(space.collect(len, layout.rows))
        if spans.handles[-1].stop != count or not all(space.collect(_is_span, layout.tiles, spans)):
            raise InputError("The result lacks some of the rows of its affinities. Use the whole result.")
        graph = build_graph(space, space.map(_stored_rows, spans, count, *arrays), spans)
        return Built(replace(layout, tiles=Parts([])), graph, variables=variables)

    def stored_input(self, result: xr.Dataset) -> csr_array:
        parts, rows = (
            tuple(result[f"affinity_{part}"].values for part in _PARTS),
            result["points"].values[:, 0].astype(int),
        )
        return csr_array(parts, shape=(len(parts[2]) - 1,) * 2)[rows][:, rows]

    def require_new_points(self) -> None:
        raise SettingsError("A precomputed kernel says nothing about new points.")


def _checked(matrix: Any) -> csr_array:
    """Exactly symmetric, and with a largest entry of 1, since a common factor changes nothing."""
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
    if _looks_like_distances(matrix):
        raise InputError(
            "These look like distances: the diagonal is zero, and entries grow as their rows differ. "
            "kernel='precomputed' takes affinities, which fall with distance, such as exp(-distance**2 / width**2)."
        )
    # A sample without links stays where it is, which makes it a stray.
    loners = scipy.sparse.diags_array(1.0 * (matrix.sum(axis=1) == 0))
    return compact((matrix + matrix.T) / (2 * matrix.max()) + loners)


def _looks_like_distances(matrix: csr_array) -> bool:
    """Whether, within a row, the larger entries lead to the rows that are less like it."""
    if matrix.diagonal().any():
        return False
    correlations = []
    for row in np.unique(np.linspace(0, matrix.shape[0] - 1, _PROBED_ROWS).astype(int)):
        own = matrix[[row]]
        some = slice(0, None, max(own.nnz // _PROBED_ENTRIES, 1))
        others, values = matrix[own.indices[some]], own.data[some]
        unlike = 1 - (others @ own.T).toarray()[:, 0] / np.sqrt(others.power(2).sum(axis=1) * own.power(2).sum())
        if len(values) > 3 and np.ptp(values) > 0 and np.ptp(unlike) > 0:
            correlations.append(np.corrcoef(values.argsort().argsort(), unlike.argsort().argsort())[0, 1])
    return bool(correlations and np.median(correlations) > _LIKE_DISTANCES)


def _by_row_number(points: Array, _weights: Array) -> tuple[Array, Array]:
    order = np.argsort(points[:, 0])
    return order, points[order, 0]


def _is_span(numbers: Array, span: slice) -> bool:
    return np.array_equal(numbers, np.arange(span.start, span.stop))


def _stored_rows(span: slice, count: int, data: Any, indices: Any, indptr: Any) -> csr_array:
    pointers = indptr[span.start : span.stop + 1].ravel().astype(np.int64)
    held = slice(int(pointers[0]), int(pointers[-1]))
    parts = data[held].ravel(), indices[held].ravel().astype(np.int64), pointers - pointers[0]
    return compact(csr_array(parts, shape=(len(pointers) - 1, count), copy=True))
