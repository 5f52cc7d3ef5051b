"""Repeat a result's preparation on new data, and undo it for values given per feature."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.errors import InputError
from dmapdist.inputs.arguments import cleaned, format_options
from dmapdist.inputs.collecting import Roles, collect
from dmapdist.inputs.fields.variables import unstack_variables
from dmapdist.inputs.formats.request import Request
from dmapdist.inputs.matching import match_features, read_as, take_features
from dmapdist.inputs.points import PREPARED, Points
from dmapdist.inputs.prepare.applying import apply_recipe
from dmapdist.inputs.prepare.placing import place
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.timeline import STEP_TOLERANCE


def prepare_like(result: xr.Dataset, source: Any, storage_options: dict[str, Any] | None = None) -> Points:
    """``source`` in the coordinates of ``result.points``, ready to read.

    It is data as the fit's input was: before scaling, projection and delays. Features are matched by name or by
    place on the grid where both sides have those. A result's own ``points`` variable is already prepared.
    """
    recipe = Recipe.of(result)
    if isinstance(source, xr.DataArray) and source.attrs.get("long_name") == PREPARED:
        recipe = Recipe(result["feature"].values if "feature" in result.coords else None)
    points = repeat_recipe(result, recipe, source, storage_options)
    if not recipe.reduced:
        return points
    if recipe.reduced["address"] is None:
        raise InputError(
            "This result holds only the distances of its wide input, so placing new points needs that input again. "
            "Fit from a path or URL, which the result can refer to."
        )
    field = repeat_recipe(result, recipe, recipe.reduced["address"], storage_options, again=True)
    if field.count < len(result["points"]):
        raise InputError(f"The field at {recipe.reduced['address']} has fewer samples than it had for the fit.")
    placed = place(points, field, result["points"].values)
    return replace(points, values=placed, chunk_rows=1, feature_labels={}, origin=None, delayed=None)


def repeat_recipe(
    result: xr.Dataset, recipe: Recipe, source: Any, storage_options: dict[str, Any] | None, again: bool = False
) -> Points:
    """Everything but the reduction of a wide field."""
    features = recipe.reduced["features"] if recipe.reduced else result.sizes["feature"]
    recipe = replace(recipe, reduced=None)
    if isinstance(source, Points):
        points = read_as(replace(source.origin or source, pending=None), recipe)
    else:
        points = read_like(recipe, source, {}, storage_options, again)

    reading = recipe.reading
    if "positions" in reading and points.features == reading["width"] and "positions" not in points.recipe.reading:
        points = take_features(points, np.array(reading["positions"]))
    count = features // (recipe.delays + 1) if recipe.components is None else len(recipe.components)
    if not any(step.MATCHES for step in recipe.steps):
        points = match_features(points, recipe, recipe.width or count, "the new data")
    if recipe.delays:
        _check_step(result, points)
    return apply_recipe(points, replace(recipe, biased=recipe.biased or points.recipe.biased))


def read_like(
    recipe: Recipe,
    source: Any,
    given: dict[str, Any],
    storage_options: dict[str, Any] | None = None,
    again: bool = False,
) -> Points:
    """Unprepared points, read as the fit's were but for the ``given`` arguments, which are ``finding_options``."""
    earlier = {role: given for role, given in recipe.reading.items() if role in ("time", "trajectory")}
    roles = Roles(
        **{role: given for role, given in earlier.items() if not isinstance(given, str)},
        ordered=recipe.delays > 0,
        usual={role: given for role, given in earlier.items() if isinstance(given, str)},
    )
    repeated = [name for name, option in format_options().items() if option.repeated or again]
    options = cleaned({name: recipe.options.get(name) for name in repeated}, storage_options)
    if (rows := recipe.reading.get("rows")) and (again or (recipe.delays and rows[2] > 1)):
        # New data has its own start and end, but delays count in strides.
        options["rows"] = rows if again else [None, None, rows[2]]
    options |= cleaned(given, storage_options)
    variable = options.get("variable")
    variable, variables = (variable, []) if isinstance(variable, str) else (None, variable or list(recipe.variables))
    request = Request(
        variable=variable,
        sample_dim=options.get("sample_dim"),
        options=options,
        learnt=recipe.learnt,
        steps=recipe.steps,
        series=recipe.delays > 0,
        like=recipe,
        again=again,
    )
    return collect(source, request, roles, storage_options, variables)[0]


def on_grid(prepared: xr.Dataset | Points, values: xr.DataArray, dim: str = "feature") -> Any:
    """Values along ``dim``, one per input feature of a result or of points, on the input field's own grid.

    Cells that were dropped are NaN. Several variables give a Dataset. Where the input was not a field, the values
    are returned as they are.
    """
    recipe = prepared.recipe if isinstance(prepared, Points) else Recipe.of(prepared)
    if not recipe.fields():
        return values
    if values.sizes[dim] != (cells := recipe.fields()[-1][2].stop):
        raise InputError(f"The field has {cells:,} cells with data, not {values.sizes[dim]:,}.")
    return recipe.grid.unstack(values, dim) if recipe.grid else unstack_variables(recipe, values, dim)


def _check_step(result: xr.Dataset, points: Points) -> None:
    timeline, step = points.timeline, result.attrs["time_step"]
    if timeline is None or "steps" in (timeline.units, result.attrs["time_units"]):
        return
    if not math.isclose(timeline.step, step, rel_tol=STEP_TOLERANCE / 2):
        raise InputError(f"The delays were for a time step of {step:g}, and the new data has {timeline.step:g}.")
