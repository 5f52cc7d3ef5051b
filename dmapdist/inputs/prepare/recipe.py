"""The preparation of the input, as a result stores it."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.inputs.field_grid import FieldGrid

_SOURCE = "source_feature"
_GRID_PREFIX = "grid_"
_ARRAYS = {
    "offset": ("feature_offset", (_SOURCE,), "subtracted from each input feature"),
    "scale": ("feature_scale", (_SOURCE,), "then multiplied with each input feature"),
    "components": ("pca_components", (_SOURCE, "pca_component"), "principal axes of the scaled features"),
    "variances": ("pca_variance", ("pca_component",), "variance along each principal axis"),
}
_SETTINGS = ("standardize", "pca", "delays", "lag", "unit_length", "reduced", "reading", "biased")
NAMES = {_SOURCE, "pca_component", "feature_cell", *(name for name, _, _ in _ARRAYS.values())}
"""What a result may hold besides the grid's coordinates."""


@dataclass(frozen=True)
class Recipe:
    """Points are ((x − offset) · scale) @ components, followed by delayed copies. Any step may be absent."""

    names: Array | None = None
    """Of the input's features."""
    grid: FieldGrid | None = None
    offset: Array | None = None
    scale: Array | None = None
    components: Array | None = None
    variances: Array | None = None
    standardize: bool = False
    pca: int | None = None
    delays: int = 0
    lag: int = 1
    unit_length: bool = False
    """Last of all, each point is divided by its norm, for the cosine metric."""
    reduced: dict[str, Any] | None = None
    """For a wide field whose points were replaced by fewer coordinates: its ``features`` and ``address``."""
    reading: dict[str, Any] = field(default_factory=dict)
    """The arguments of ``open_points`` that find the same data in another file."""
    biased: bool = False
    """The weights undo a bias, so the rows' order shows the biased dynamics and not the system's own."""

    @property
    def projects(self) -> bool:
        return self.offset is not None or self.scale is not None

    def project(self, block: Array) -> Array:
        dtype = np.result_type(block.dtype, np.float32)
        if self.offset is not None:
            block = block - self.offset
        if self.scale is not None:
            block = block * self.scale
        if self.components is not None:
            # Unlike BLAS, this rounds a row the same way whatever rows come with it, so copies stay copies.
            block = np.einsum("ij,kj->ik", np.ascontiguousarray(block), np.ascontiguousarray(self.components.T))
        return block.astype(dtype, copy=False)

    def to_dataset(self) -> xr.Dataset:
        stored = xr.Dataset()
        for key, (name, dims, long_name) in _ARRAYS.items():
            if getattr(self, key) is not None:
                stored[name] = xr.Variable(dims, getattr(self, key), {"long_name": long_name, "units": "1"})
        if self.names is not None and (self.projects or self.delays or self.reduced):
            stored.coords[_SOURCE] = self.names
        settings = {key: getattr(self, key) for key in _SETTINGS if getattr(self, key) != getattr(Recipe(), key)}
        if self.grid is not None:
            settings["grid"] = self.grid.sizes
            attributes = {"long_name": "place of each input feature in the flattened grid", "units": "1"}
            stored["feature_cell"] = xr.Variable(_SOURCE, self.grid.cells, attributes)
            for name, label in self.grid.coords.items():
                dims = tuple(_GRID_PREFIX + str(dim) for dim in label.dims)
                stored.coords[_GRID_PREFIX + name] = xr.Variable(dims, label.data, label.attrs)
        return stored.assign_attrs({"preparation": json.dumps(settings)} if settings else {})

    @classmethod
    def of(cls, result: xr.Dataset) -> "Recipe":
        settings = json.loads(result.attrs.get("preparation", "{}"))
        arrays: dict[str, Any] = {key: result[name].values for key, (name, _, _) in _ARRAYS.items() if name in result}
        grid = None
        if "grid" in settings:
            sizes = settings.pop("grid")
            dims = {_GRID_PREFIX + dim: dim for dim in sizes}
            coords = {
                str(name).removeprefix(_GRID_PREFIX): xr.Variable(
                    [dims[str(dim)] for dim in label.dims], label.values, label.attrs
                )
                for name, label in result.coords.variables.items()
                if label.ndim and set(label.dims) <= set(dims)
            }
            grid = FieldGrid(sizes, result["feature_cell"].values, coords)
        named = _SOURCE if arrays or settings.get("delays") or settings.get("reduced") else "feature"
        return cls(result[named].values if named in result.coords else None, grid, **arrays, **settings)
