"""Put one table's features in the order of another's."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.field_grid import FieldGrid
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.views import take_columns


def match_features(points: Points, wanted: Recipe, count: int, name: str) -> Points:
    """By place on the grid or by name where both have those, and otherwise by position."""
    given = points.recipe
    ours, theirs = wanted.fields(), given.fields()
    if ours and theirs:
        if list(wanted.variables) != list(given.variables):
            has, needs = (listed(variable for variable, _, _ in fields) for fields in (theirs, ours))
            raise InputError(f"The variables of {name} are {has}, not {needs}.")
        pairs = zip(ours, theirs, strict=True)
        columns = [at.start + _find_cells(grid, other, name) for (_, grid, _), (_, other, at) in pairs]
        points = take_features(points, np.concatenate(columns))
    elif wanted.names is not None and given.names is not None:
        points = take_features(points, find_features(given.names, wanted.names, name))
    elif points.features != count:
        raise InputError(f"There are {points.features:,} features in {name}, and {count:,} are needed.")
    return points


def _find_cells(wanted: FieldGrid, given: FieldGrid, name: str) -> Array:
    if set(wanted.sizes) != set(given.sizes):
        raise InputError(f"The dimensions of {name} are {list(given.sizes)}, not {list(wanted.sizes)}.")
    numbers = given.unstack(xr.DataArray(np.arange(len(given.cells)), dims="feature"))
    columns = wanted.per_feature(numbers, f"The cells of {name}")
    if np.isnan(columns).any():
        raise InputError(f"Values are missing in {name} at {np.isnan(columns).sum():,} cells that are needed.")
    return columns.astype(int)


def read_as(points: Points, earlier: Recipe) -> Points:
    """Unprepared points, read again if their format learnt something else from them than it did earlier."""
    own = points.recipe.learnt
    if points.reread is None or all(np.array_equal(own[key], earlier.learnt.get(key, own[key])) for key in own):
        return points
    again = points.reread(earlier.learnt)
    return replace(points, values=again.values, recipe=replace(points.recipe, learnt=earlier.learnt))


def find_features(given: Array, wanted: Array, name: str) -> Array:
    if np.array_equal(given, wanted):
        return np.arange(len(given))
    index = pd.Index([str(label) for label in given])
    if index.has_duplicates:
        raise InputError(f"Several features of {name} are called {index[index.duplicated()][0]!r}.")
    columns = index.get_indexer(pd.Index([str(label) for label in wanted]))
    if (columns < 0).any():
        raise InputError(f"There is no feature {str(wanted[columns < 0][0])!r} in {name}. It has: {listed(given)}.")
    return columns


def take_features(points: Points, columns: Array) -> Points:
    if np.array_equal(columns, np.arange(points.features)):
        return points
    recipe = points.recipe
    return replace(
        points,
        values=take_columns(points.values, columns),
        feature_labels={name: label[columns] for name, label in points.feature_labels.items()},
        period=points.period and tuple(points.period[column] for column in columns),
        recipe=replace(
            recipe,
            names=None if recipe.names is None else recipe.names[columns],
            grid=recipe.grid and replace(recipe.grid, cells=recipe.grid.cells[columns]),
            variables={
                name: replace(grid, cells=grid.cells[columns[(at.start <= columns) & (columns < at.stop)] - at.start])
                for name, grid, at in (recipe.fields() if recipe.variables else ())
            },
        ),
    )


def listed(names: Iterable[object], most: int = 30) -> str:
    """Names for a message."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most] + ["…"] * (len(texts) > most)) or "none"
