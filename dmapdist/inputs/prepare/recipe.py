"""The preparation of the input, as a result stores it."""

import itertools
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.field_grid import FieldGrid
from dmapdist.inputs.prepare.metrics import DEFAULT_METRIC
from dmapdist.inputs.prepare.step import SCALING, Step, step_kinds

_SOURCE = "source_feature"
_GRID_PREFIX = "grid_"
_ARRAYS = {
    "offset": ("feature_offset", (_SOURCE,), "subtracted from each input feature"),
    "scale": ("feature_scale", (_SOURCE,), "then multiplied with each input feature"),
    "spread": ("feature_spread", (_SOURCE,), "standard deviation of each input feature"),
    "components": ("pca_components", (_SOURCE, "pca_component"), "principal axes of the scaled features"),
    "variances": ("pca_variance", ("pca_component",), "variance along each principal axis"),
}
_SETTINGS = (
    "standardize",
    "pca",
    "delays",
    "lag",
    "metric",
    "reduced",
    "reading",
    "biased",
    "options",
    "width",
    "shares",
    "total_variance",
)
_FORMAT = "format"
NAMES = {_SOURCE, "pca_component", "feature_cell", *(name for name, _, _ in _ARRAYS.values())}
"""What a result may hold besides the grid's coordinates."""


@dataclass(frozen=True)
class Recipe:
    """Points are ((x − offset) · scale) @ components, with ``steps`` before and after, and then delayed copies."""

    names: Array | None = None
    """Of the input's features."""
    grid: FieldGrid | None = None
    offset: Array | None = None
    scale: Array | None = None
    spread: Array | None = None
    components: Array | None = None
    variances: Array | None = None
    total_variance: float | None = None
    """Of the scaled features, in the directions that ``components`` leave out too."""
    standardize: bool = False
    pca: int | None = None
    delays: int = 0
    lag: int = 1
    metric: str = DEFAULT_METRIC
    """Last of all, each point is mapped as this metric asks."""
    reduced: dict[str, Any] | None = None
    """For a wide field whose points were replaced by fewer coordinates: its ``features`` and ``address``."""
    reading: dict[str, Any] = field(default_factory=dict)
    """The arguments of ``open_points`` that find the same data in another file."""
    biased: bool = False
    """The weights undo a bias, so the rows' order shows the biased dynamics and not the system's own."""
    options: dict[str, Any] = field(default_factory=dict)
    """Those that the input's format was given."""
    learnt: dict[str, Array] = field(default_factory=dict)
    """What the format took from the data and must use again, such as a structure to align to."""
    steps: tuple[Step, ...] = ()
    width: int | None = None
    """The number of the input's features, where there are steps."""
    lead_in: dict[str, xr.Variable] = field(default_factory=dict)
    """With delays: the labels of the rows that begin each segment and are not samples, along ``lead_in``."""

    variables: dict[str, FieldGrid] = field(default_factory=dict)
    """In place of ``grid``, where the features are those of several variables in turn."""
    shares: list[float] | None = None
    """The total variance that ``scale`` gives each of those."""

    def fields(self) -> list[tuple[Any, FieldGrid, slice]]:
        """Each variable's name, its grid, and its columns among the input's features. Nothing, for a table."""
        grids = {self.reading.get("variable"): self.grid} if self.grid else self.variables
        edges = itertools.pairwise(itertools.accumulate((len(grid.cells) for grid in grids.values()), initial=0))
        return [(name, grid, slice(*ends)) for (name, grid), ends in zip(grids.items(), edges, strict=True)]

    @property
    def stacked(self) -> str | None:
        """The dimension of an ensemble, whose members follow one another. A label of that name says which is which."""
        return self.reading.get("members")

    @property
    def changes_features(self) -> bool:
        return bool(self.projects or self.delays or self.steps)

    def steps_around_scaling(self) -> tuple[list[Step], list[Step]]:
        return [s for s in self.steps if s.ORDER < SCALING], [s for s in self.steps if s.ORDER >= SCALING]

    def undo(self, values: Array, differences: bool = False) -> Array:
        """Points, or differences of points, in the input's features. With delays, those of the newest copy."""
        values = values[:, : values.shape[1] // (self.delays + 1)]
        before, after = self.steps_around_scaling()
        for step in reversed(after):
            values = step.undo(values, differences)
        if self.components is not None:
            values = values @ self.components.T
        if self.scale is not None:
            values = np.divide(values, self.scale, out=np.full_like(values, np.nan), where=self.scale != 0)
        if self.offset is not None and not differences:
            values = values + self.offset
        for step in reversed(before):
            values = step.undo(values, differences)
        return values

    @property
    def learns(self) -> bool:
        """Its scaling needs a pass over the data."""
        return bool(self.standardize or self.pca or self.shares)

    @property
    def projects(self) -> bool:
        return self.offset is not None or self.scale is not None

    def project(self, block: Array) -> Array:
        dtype = np.result_type(block.dtype, np.float32)
        if self.offset is not None:
            block = block - self.offset
        if self.scale is not None:
            block = block * self.scale if self.offset is None else np.multiply(block, self.scale, out=block)
        if self.components is not None and dtype == np.float32 and block.dtype == np.float64:
            block = block @ self.components  # rounding to float32 hides how BLAS rounded
        elif self.components is not None:
            # Unlike BLAS, this rounds a row the same way whatever rows come with it, so copies stay copies.
            block = np.einsum("ij,kj->ik", np.ascontiguousarray(block), np.ascontiguousarray(self.components.T))
        return block.astype(dtype, copy=False)

    def to_dataset(self) -> xr.Dataset:
        stored = xr.Dataset()
        for key, (name, dims, long_name) in _ARRAYS.items():
            if (array := getattr(self, key)) is not None:
                # A step may have made other features than the input's.
                other = dims[0] == _SOURCE and self.width not in (None, len(array))
                dims = ("scaled_feature", *dims[1:]) if other else dims
                stored[name] = xr.Variable(dims, array, {"long_name": long_name, "units": "1"})
        if self.names is not None and (self.changes_features or self.reduced):
            stored.coords[_SOURCE] = self.names
        settings = {key: getattr(self, key) for key in _SETTINGS if getattr(self, key) != getattr(Recipe(), key)}
        if self.lead_in:
            settings["lead_in"] = list(self.lead_in)
            stored.update({f"lead_in_{i}": label for i, label in enumerate(self.lead_in.values())})
        if self.learnt:
            settings["learnt"] = _store_learnt(stored, _FORMAT, self.learnt)
        if self.steps:
            settings["steps"] = [[s.NAME, s.given, _store_learnt(stored, s.NAME, s.learnt)] for s in self.steps]
        if self.grid is not None:
            settings["grid"] = _store_grid(stored, _GRID_PREFIX, self.grid)
        if self.variables:
            grids = enumerate(self.variables.items())
            settings["variables"] = [
                [name, _store_grid(stored, f"grid{i}_", g), len(g.cells)] for i, (name, g) in grids
            ]
        if self.fields():
            attributes = {"long_name": "place of each input feature in the flattened grid", "units": "1"}
            cells = np.concatenate([grid.cells for _, grid, _ in self.fields()])
            stored["feature_cell"] = xr.Variable(_SOURCE, cells, attributes)
        return stored.assign_attrs({"preparation": json.dumps(settings)} if settings else {})

    @classmethod
    def of(cls, result: xr.Dataset) -> "Recipe":
        settings = json.loads(result.attrs.get("preparation", "{}"))
        if settings.pop("unit_length", False):  # as format 1 has it
            settings["metric"] = "cosine"
        arrays: dict[str, Any] = {key: result[name].values for key, (name, _, _) in _ARRAYS.items() if name in result}
        cells = result["feature_cell"].values if {"grid", "variables"} & set(settings) else np.empty(0, int)
        grid = _load_grid(result, _GRID_PREFIX, settings.pop("grid"), cells) if "grid" in settings else None
        variables = {}
        for i, (name, sizes, count) in enumerate(settings.get("variables", [])):
            variables[name], cells = _load_grid(result, f"grid{i}_", sizes, cells[:count]), cells[count:]
        settings["variables"] = variables
        named = _SOURCE if arrays or any(map(settings.get, ("delays", "reduced", "steps"))) else "feature"
        lead_in = {name: result.variables.get(f"lead_in_{i}") for i, name in enumerate(settings.get("lead_in", []))}
        settings["lead_in"] = {name: label for name, label in lead_in.items() if label is not None}
        settings["learnt"] = _load_learnt(result, _FORMAT, settings.get("learnt", []))
        settings["steps"] = tuple(_load_step(result, *step) for step in settings.get("steps", []))
        return cls(result[named].values if named in result.coords else None, grid, **arrays, **settings)


def _store_grid(stored: xr.Dataset, prefix: str, grid: FieldGrid) -> dict[str, int]:
    stored.coords.update(grid.renamed({name: prefix + name for name in (*grid.sizes, *grid.coords)}).coords)
    return grid.sizes


def _load_grid(result: xr.Dataset, prefix: str, sizes: dict[str, int], cells: Array) -> FieldGrid:
    sizes = {prefix + dim: size for dim, size in sizes.items()}
    coords = {
        str(name): xr.Variable(label.dims, label.values, label.attrs)
        for name, label in result.coords.variables.items()
        if label.ndim and set(label.dims) <= set(sizes)
    }
    return FieldGrid(sizes, cells, coords).renamed({name: name.removeprefix(prefix) for name in (*sizes, *coords)})


def _store_learnt(stored: xr.Dataset, owner: str, learnt: dict[str, Array]) -> list[str]:
    for key, value in learnt.items():
        name, array = f"learnt_{owner}_{key}", np.asarray(value)
        attributes = {"long_name": f"{key}, as {owner} learnt it from the input", "units": "1"}
        dims = [f"{name}_{axis}" for axis in range(array.ndim)]
        stored[name] = xr.Variable(dims, array.astype(object) if array.dtype.kind in "UT" else array, attributes)
    return list(learnt)


def _load_learnt(result: xr.Dataset, owner: str, keys: list[str]) -> dict[str, Array]:
    try:
        return {key: result[f"learnt_{owner}_{key}"].values for key in keys}
    except KeyError as error:
        raise InputError(f"The result has lost the variables that {owner} learnt from its input.") from error


def _load_step(result: xr.Dataset, name: str, given: dict[str, Any], keys: list[str]) -> Step:
    if name not in step_kinds():
        raise InputError(f"The result's input was prepared by {name!r}, which this version of dmapdist lacks.")
    return step_kinds()[name](given, _load_learnt(result, name, keys))
