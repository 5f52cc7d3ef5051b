"""SciPy's sparse matrices, and what the readers of sparse files share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.extras import require
from dmapdist.inputs.compressed import Compressed
from dmapdist.inputs.formats.anndata import CELL
from dmapdist.inputs.formats.request import Format, Opened, Request
from dmapdist.inputs.formats.tables import column_values
from dmapdist.inputs.matching import find_features, take_features
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.counts import GENE_ID, Counts
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.storage.locations import Location


def counts_step(request: Request) -> Counts | None:
    return next((step for step in request.steps if isinstance(step, Counts)), None)


def is_projected(request: Request) -> bool:
    """Whether a sparse matrix would become dense points."""
    return bool(counts_step(request) or request.options.get("pca") or (request.like and request.like.pca))


def require_projection(request: Request) -> None:
    if not is_projected(request):
        raise InputError(
            f"The matrix in {request.name} is sparse, and points are dense. For the counts of single cells, use "
            "open_counts (--counts). Otherwise keep some principal components, with pca= (--pca)."
        )


def cells_by_genes(values: Any, request: Request, cells: Any = None, genes: Any = None, ids: Any = None) -> Points:
    request.refuse("sample_dim", because="has its samples in rows")
    labels = {key: _texts(names) for key, names in (("feature", genes), (GENE_ID, ids)) if names is not None}
    for what, names, size in zip(("cells", "genes"), (cells, genes), values.shape, strict=False):
        if names is not None and len(names) != size:
            raise InputError(f"There are {len(names):,} names for the {size:,} {what} of {request.name}.")
    points = Points(
        values,
        sample_dim="sample" if cells is None else CELL,
        sample_labels={} if cells is None else {CELL: xr.Variable(CELL, _texts(cells))},
        feature_labels={key: xr.Variable("feature", names) for key, names in labels.items()},
        recipe=Recipe(labels.get("feature")),
    )
    if request.columns is None:
        return points
    names = labels.get("feature", np.arange(points.features))
    chosen = take_features(points, find_features(names, np.array(request.columns), request.name))
    if genes is not None:
        return chosen
    reading = {"positions": [int(column) for column in request.columns], "width": points.features}
    return replace(chosen, recipe=replace(chosen.recipe, reading=reading))


@contextmanager
def open_hdf5(location: Location) -> Iterator[Any]:
    h5py = require("h5py", "anndata", "Reading HDF5")
    with location.open() as stream:
        try:
            # By its name, the library reads without coming back to Python for each chunk.
            file = h5py.File(location.path if location.is_local else stream, "r")
        except OSError as error:
            raise InputError(f"Cannot read {location} as HDF5: {error}") from error
        with file:
            yield file


@dataclass(frozen=True)
class HdfArray:
    """Rows of a dataset, which each task opens for itself."""

    location: Location
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, location: Location, dataset: Any) -> "HdfArray":
        return cls(location, dataset.name, dataset.shape, dataset.dtype)

    def __getitem__(self, rows: slice) -> Array:
        with open_hdf5(self.location) as file:
            try:
                return file[self.path][rows]
            except (OSError, KeyError) as error:
                raise InputError(f"Cannot read {self.path} in {self.location}: {error}") from error


def _texts(names: Any) -> Array:
    return column_values(pd.Series(names))


def _read(matrix: Any, request: Request) -> Opened:
    request.refuse("variable", because="is one matrix")
    if matrix.ndim != 2:
        raise InputError(f"A sparse matrix must have two dimensions (sample, feature), not the shape {matrix.shape}.")
    return Opened(cells_by_genes(Compressed.of(matrix, request.name), request))


SPARSE = Format(
    "a sparse matrix", lambda source, request: scipy.sparse.issparse(source) and is_projected(request), _read
)
