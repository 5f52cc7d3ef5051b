"""Answers with a row of the input's features per sample, on the input's own grids."""

import math
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dmapdist.arrays import Array, Rows
from dmapdist.inputs.fields.variables import named_grids
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Values


class Maps(NamedTuple):
    specs: dict[str, Spec]
    labels: dict[str, xr.Variable]
    cells: dict[str, tuple[slice, Array]]
    """Of each variable on a grid: its features, and their places there."""
    several: bool = False

    @classmethod
    def of_input(cls, fitted: Fitted, name: str, long_name: str) -> "Maps":
        """``name`` is the answer's, unless the input had several variables."""
        recipe, dtype = fitted.recipe, fitted.result["points"].dtype.type
        if not recipe.fields():
            features = (recipe.reduced or {}).get("features", fitted.features)
            sizes = {"feature": recipe.undo(np.zeros((1, features)), differences=True).size}
            return cls({name: Spec(long_name, sizes, "as in the input", dtype)}, fitted.input_labels, {})
        grids = {name: recipe.grid} if recipe.grid else named_grids(recipe)
        return cls(
            {key: Spec(long_name, grid.sizes, "as in the input", dtype) for key, grid in grids.items()},
            {key: label for grid in grids.values() for key, label in grid.coords.items()},
            {key: (columns, grid.cells) for key, (_, grid, columns) in zip(grids, recipe.fields(), strict=True)},
            recipe.grid is None,
        )

    @classmethod
    def of_values(cls, values: Values, name: str, long_name: str) -> "Maps":
        dtype = np.float32 if values.array.dtype == np.float32 else np.float64
        units = str(values.attrs.get("units", "as in the field"))
        return cls({name: Spec(long_name, values.sizes, units, dtype)}, values.labels, {})

    @property
    def width(self) -> int:
        return sum(math.prod(spec.sizes.values()) for spec in self.specs.values())

    @property
    def dtype(self) -> type:
        return next(iter(self.specs.values())).dtype

    def split(self, rows: Array) -> Rows:
        """(row, feature) as (row, cell) for each variable. Cells without data are NaN."""
        if not self.cells:
            return {name: rows.astype(self.dtype) for name in self.specs}
        found: Rows = {}
        for name, (columns, cells) in self.cells.items():
            found[name] = np.full((len(rows), math.prod(self.specs[name].sizes.values())), np.nan, self.dtype)
            found[name][:, cells] = rows[:, columns]
        return found

    def select(self, answer: xr.Dataset) -> Any:
        return answer if self.several else answer[next(iter(self.specs))]
