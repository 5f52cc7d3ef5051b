"""Several variables as the features of one sample, and maps of each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.checks import check, is_positive
from dmapdist.errors import InputError
from dmapdist.inputs.field_grid import FieldGrid
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.samples import keep_samples
from dmapdist.inputs.views import join_columns
from dmapdist.progress import log

_DATE_PARTS = ((365, ("year",)), (28, ("year", "month")), (1, ("year", "month", "day")))
"""For each shortest step in days: what says that two dates stand for the same period."""


def side_by_side(parts: dict[str, Points]) -> Points:
    """The samples that all the variables have, with the first one's labels and weights."""
    parts = _common_samples(parts)
    first, grids = next(iter(parts.values())), {name: _grid(part) for name, part in parts.items()}
    owners = np.repeat(np.array(list(parts), object), [part.features for part in parts.values()])
    labels = {"variable": xr.Variable("feature", owners)}
    for key, label in first.feature_labels.items():
        if key != "feature" and all(key in part.feature_labels for part in parts.values()):
            values = np.concatenate([part.feature_labels[key].values for part in parts.values()])
            labels.setdefault(key, xr.Variable("feature", values, label.attrs))
    periods = tuple(period for part in parts.values() for period in part.period or [None] * part.features)
    reading = {key: value for key, value in first.recipe.reading.items() if key != "variable"}
    return replace(
        first,
        values=join_columns([part.values for part in parts.values()]),
        feature_labels=labels,
        period=periods if any(periods) else None,
        recipe=replace(first.recipe, names=None, grid=None, variables=grids, reading=reading),
    )


def variable_shares(names: Sequence[str], given: Any) -> list[float] | None:
    """Each variable's total variance after scaling. None leaves them in their own units."""
    if given is False or (given is None and not names):
        return None
    check("variable_weights", given, bool(names), "left out, unless variable= names several")
    if given is None or isinstance(given, Mapping):
        check("variable_weights", given, set(given or ()) <= set(names), f"for some of {', '.join(names)}")
        given = [(given or {}).get(name, 1) for name in names]
    valid = np.ndim(given) == 1 and len(given) == len(names) and all(map(is_positive, given))
    check("variable_weights", given, valid, "False, or a positive number for each variable")
    return [float(share) for share in given]


def named_grids(recipe: Recipe) -> dict[str, FieldGrid]:
    """The variables' grids, fit for one Dataset.

    A name that means something else earlier gets, as a suffix, the first variable in which it means the same.
    """
    found = {}
    for name, grid in recipe.variables.items():
        names = {}
        for key in (*grid.sizes, *grid.coords):
            having = {n: other for n, other in recipe.variables.items() if key in other.sizes or key in other.coords}
            parts = {key, *(grid.coords[key].dims if key in grid.coords else ())}
            owner = next(n for n, other in having.items() if not parts & grid.differences(other))
            names[key] = key if owner == next(iter(having)) else f"{key}_{owner}"
        found[name] = grid.renamed(names)
    return found


def unstack_variables(recipe: Recipe, values: xr.DataArray, dim: str) -> xr.Dataset:
    grids = named_grids(recipe)
    return xr.Dataset({name: grids[name].unstack(values.isel({dim: at}), dim) for name, _, at in recipe.fields()})


def _grid(part: Points) -> FieldGrid:
    return part.recipe.grid or FieldGrid({"column": part.features}, np.arange(part.features), {})


def _common_samples(parts: dict[str, Points]) -> dict[str, Points]:
    keys = [_sample_keys(part) for part in parts.values()]
    counts = ", ".join(f"{name} {part.count:,}" for name, part in parts.items())
    known = [key for key in keys if key is not None]
    if all(key.equals(known[0]) for key in known) and len({part.count for part in parts.values()}) == 1:
        return parts
    if len(known) < len(keys) or not all(key.is_unique for key in known):
        raise InputError(f"The variables' samples differ ({counts}), and have no distinct labels to match them by.")
    common = reduce(lambda some, others: some[some.isin(others)], known)
    rows = [key.get_indexer(common) for key in known]
    if not len(common) or any((np.diff(found) < 0).any() for found in rows):
        raise InputError(
            f"The variables' samples ({counts}) have no times in common, or have them in another order. "
            "They must have the same time step, and the same members."
        )
    log.warning("Keeping the %s samples that all the variables have. They have: %s.", f"{len(common):,}", counts)
    return {name: keep_samples(part, *_runs(found)) for (name, part), found in zip(parts.items(), rows, strict=True)}


def _sample_keys(points: Points) -> pd.Index | None:
    labels = points.sample_labels
    if points.sample_dim not in labels:
        return None
    member = [labels[points.recipe.stacked].values] if points.recipe.stacked in labels else []
    return pd.MultiIndex.from_arrays([*member, *_periods(labels[points.sample_dim].values)]).to_flat_index()


def _periods(times: Array) -> list[Array]:
    """Monthly means are dated at the start, the middle or the end of their month, and likewise for years and days."""
    dates = xr.DataArray(times)
    if len(times) < 2 or not (times.dtype.kind == "M" or hasattr(times[0], "calendar")):
        return [times]
    days = np.median(np.abs(pd.to_timedelta(np.diff(times)) / pd.Timedelta(days=1)))
    parts = next((parts for least, parts in _DATE_PARTS if least * 0.98 <= days <= least * 1.11), None)
    return [getattr(dates.dt, part).values for part in parts or ("year", "month", "day", "hour", "minute", "second")]


def _runs(rows: Array) -> tuple[Array, Array]:
    ends = np.flatnonzero(np.diff(rows) != 1)
    return rows[np.r_[0, ends + 1]], rows[np.r_[ends, -1]] + 1
