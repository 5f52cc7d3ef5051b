"""Apply a recipe: scale the features, project them, and add delayed copies."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare import moments, sparse
from dmapdist.inputs.prepare.metrics import DEFAULT_METRIC, metric_named
from dmapdist.inputs.prepare.moments import Run, run_here
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.prepare.step import Step
from dmapdist.inputs.samples import keep_labels, keep_samples
from dmapdist.inputs.timeline import Timeline
from dmapdist.inputs.views import Delayed, is_sparse, map_rows

_COSTLY_PROJECTION = 2000
"""From this many features, a fit keeps their projection instead of reading them for each of its passes."""


def check_recipe(points: Points, recipe: Recipe) -> None:
    """Refuse what cannot work, before any pass over the data."""
    if recipe.learns and not points.count:
        raise InputError("There are no samples to take means of.")
    if recipe.pca is not None:
        if any(points.period or ()):
            raise SettingsError("pca cannot mix periodic features. Use their sines and cosines, or leave pca out.")
        if recipe.pca > min(points.features, points.count - 1):
            raise SettingsError(
                f"pca={recipe.pca} is more than {points.count:,} samples of {points.features:,} features can give."
            )
    if recipe.delays:
        _check_delays(points, recipe.delays, recipe.lag)


def _check_delays(points: Points, delays: int, lag: int) -> None:
    longest = int(np.diff(_timeline(points).edges).max(initial=0))
    if longest <= delays * lag:
        raise InputError(
            f"delays={delays} with lag={lag} needs more than {delays * lag} "
            f"consecutive rows of one trajectory without a gap in time, and the longest run has {longest}."
        )


def learn_and_apply(points: Points, run: Run) -> Points:
    """Measure what the points' recipe still lacks, and apply it."""
    return _prepare(replace(points, pending=None), points.recipe, run, learning=True)


def apply_recipe(origin: Points, recipe: Recipe) -> Points:
    return _prepare(origin, recipe, run_here, learning=False)


def _prepare(origin: Points, recipe: Recipe, run: Run, learning: bool) -> Points:
    done: list[Step] = []

    def take(steps: list[Step], points: Points) -> Points:
        for step in steps:
            done.append(replace(step, learnt=step.learn(points, run)) if learning else step)
            points = done[-1].apply(points, run)
        return points

    before, after = recipe.steps_around_scaling()
    points = take(before, origin)
    if recipe.scale is not None and len(recipe.scale) != points.features:
        raise SettingsError(f"feature_weights cannot be used with {before[-1].NAME}, which makes other features.")
    if learning and recipe.learns:
        recipe = _learn_scaling(points, recipe, run)
    points = take(after, _scale(points, recipe, run))
    if recipe.delays:
        _check_delays(points, recipe.delays, recipe.lag)
        recipe = replace(recipe, lead_in=_lead_in(points, recipe.delays * recipe.lag))
        points = _delay(points, recipe.delays, recipe.lag)
    prepared = replace(recipe, steps=tuple(done), metric=DEFAULT_METRIC)
    points = replace(points, recipe=prepared, origin=origin if recipe.changes_features else None)
    return with_metric(points, recipe.metric)


def _learn_scaling(points: Points, recipe: Recipe, run: Run) -> Recipe:
    check_recipe(points, recipe)
    measures = sparse if is_sparse(points.values) else moments
    mean, spread = measures.mean_and_spread(points.values, run)
    scale = np.ones(points.features) if recipe.scale is None else recipe.scale
    # An angle has no mean, and its period already gives it a scale.
    periodic = np.array([bool(period) for period in points.period or [None] * points.features])
    if recipe.standardize:
        scale = scale / np.where((spread > 0) & ~periodic, spread, 1)
    if recipe.shares:
        scale = scale * _balance(recipe, np.square(spread * scale))
    recipe = replace(recipe, offset=np.where(periodic, 0, mean), scale=scale, spread=spread)
    if recipe.pca is None:
        return recipe
    components, variances = measures.principal_axes(points.values, mean, scale, recipe.pca, run)
    total = float(np.square(spread * scale).sum()) * points.count / (points.count - 1)
    return replace(recipe, components=components, variances=variances, total_variance=total)


def _balance(recipe: Recipe, variances: Array) -> Array:
    """The factors that give each variable its share of the variance."""
    factors = np.empty(len(variances))
    for (name, _, columns), share in zip(recipe.fields(), recipe.shares or (), strict=True):
        if not variances[columns].any():
            raise InputError(f"The variable {name!r} does not vary. Leave it out.")
        factors[columns] = np.sqrt(share / variances[columns].sum())
    return factors


def _scale(points: Points, recipe: Recipe, run: Run) -> Points:
    if is_sparse(points.values):
        points = replace(points, values=sparse.project(points.values, recipe, run))
    elif recipe.projects:
        # Tasks need only the numbers.
        arithmetic = Recipe(offset=recipe.offset, scale=recipe.scale, components=recipe.components)
        points = replace(points, values=map_rows(points.values, arithmetic.project))
    if recipe.components is not None:
        names = np.array([f"PC{i + 1}" for i in range(points.features)], object)
        labels = {"feature": xr.Variable("feature", names)}
        costly = points.costly or len(recipe.components) >= _COSTLY_PROJECTION
        return replace(points, feature_labels=labels, period=None, costly=costly)
    if recipe.scale is not None and points.period is not None:
        scaled = zip(points.period, recipe.scale, strict=True)
        return replace(points, period=tuple(period * float(by) if period and by else None for period, by in scaled))
    return points


def with_metric(points: Points, metric: str) -> Points:
    """The points between which the metric is the Euclidean distance."""
    if (row_map := metric_named(metric).row_map) is None or points.recipe.metric == metric:
        return points
    if any(points.period or ()):
        raise SettingsError(f"The {metric} metric makes no sense for periodic features.")
    values, recipe = map_rows(points.values, partial(_mapped, row_map)), replace(points.recipe, metric=metric)
    return replace(points, values=values, recipe=recipe, origin=points.origin or points, delayed=None)


def _mapped(row_map: Callable[[Array], Array], block: Array) -> Array:
    with np.errstate(invalid="ignore"):  # the survey names rows that are not finite
        return row_map(block).astype(np.result_type(block.dtype, np.float32), copy=False)


def _timeline(points: Points) -> Timeline:
    return points.timeline or Timeline(np.array([0, points.count]))


def _lead_in(points: Points, rows: int) -> dict[str, xr.Variable]:
    edges = _timeline(points).edges
    starts = edges[:-1][np.diff(edges) > rows]
    labels = keep_labels(points, starts, starts + rows)
    return {name: xr.Variable("lead_in", label.values, label.attrs) for name, label in labels.items()}


def _delay(points: Points, delays: int, lag: int) -> Points:
    timeline, copies = _timeline(points), delays + 1
    starts, stops = timeline.edges[:-1] + delays * lag, timeline.edges[1:]
    delayed = Delayed(points.values, delays, lag, starts[starts < stops], stops[starts < stops])
    feature_labels = {
        name: xr.Variable("feature", np.tile(label.values, copies), label.attrs)
        for name, label in points.feature_labels.items()
    }
    behind = np.repeat(np.arange(copies) * lag, points.features)
    feature_labels["delay"] = xr.Variable("feature", behind, {"long_name": "time steps behind the sample"})
    if "feature" in feature_labels:
        names = zip(feature_labels["feature"].values, behind, strict=True)
        unique = np.array([f"{name}[t-{back}]" if back else str(name) for name, back in names], object)
        feature_labels["feature"] = xr.Variable("feature", unique)
    newest = keep_samples(replace(points, timeline=timeline), delayed.starts, delayed.stops, delayed.array())
    return replace(
        newest, feature_labels=feature_labels, period=points.period and points.period * copies, delayed=delayed
    )
