"""The earlier result that ``like=`` names, and what a new fit takes over from it."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import SettingsError
from dmapdist.fit.settings import Settings
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.prepare.repeating import prepare_like, repeat_recipe
from dmapdist.inputs.sources import open_points, with_weights
from dmapdist.kernels import stored_kernel
from dmapdist.resources import Resources
from dmapdist.results.stored import open_result

_NEEDED = ("points", "eigenvector", "scaling", "stationary", "rate")


@dataclass(frozen=True)
class Reference:
    result: xr.Dataset
    stands_if_unchanged: bool = False
    """If the input and the settings are those of this result, return it and publish nothing."""

    @property
    def count(self) -> int:
        return self.result["eigenvector"].shape[0]

    def rows(self, name: str, rows: slice) -> Array:
        """Read by the client itself: the workers need not reach the earlier result."""
        return self.result[name].variable[rows].compute(scheduler="synchronous").values

    def prepare(self, source: Any, weights: Any) -> Points:
        """Points scaled, projected and delayed as this result's were, and not by their own statistics."""
        if isinstance(weights, str) and not isinstance(source, Points):
            source, weights = open_points(source, weights=weights), None
        if isinstance(source, Points):
            _check_same_preparation(source.recipe, Recipe.of(self.result))
        recipe = Recipe.of(self.result)
        points = (
            repeat_recipe(self.result, recipe, source, None) if recipe.reduced else prepare_like(self.result, source)
        )
        return with_weights(points, weights)

    def pass_on(self, settings: Settings) -> Settings:
        """The settings with this result's kernel in place of their defaults."""
        attributes = self.result.attrs
        if settings.period is None and np.any(attributes["period"]):
            settings = replace(settings, period=[period or None for period in attributes["period"]])
        earlier, kernel = stored_kernel(self.result), settings.kernel_object
        if isinstance(settings.kernel, str):
            kernel = replace(kernel, metric=earlier.metric)
        elif kernel.metric != earlier.metric:
            raise _other_preparation("metric")
        settings = replace(settings, kernel=earlier if kernel.leaves_choice else kernel)
        if settings.epsilon == "auto" and earlier.has_epsilon and earlier.is_like(settings.kernel):
            settings = replace(settings, epsilon=attributes["epsilon"])
        return settings


def open_reference(like: Any, resources: Resources) -> Reference:
    if isinstance(like, Reference):
        return like
    if isinstance(like, str | os.PathLike):
        like = open_result(like, storage_options=resources.storage_options)
    if not isinstance(like, xr.Dataset) or "dmapdist_version" not in like.attrs:
        raise SettingsError(f"like must be an earlier result or its path, not a {type(like).__name__}.")
    if missing := [name for name in _NEEDED if name not in like]:
        raise SettingsError(f"The result in like= lacks the variable {missing[0]!r}.")
    return Reference(like)


def _check_same_preparation(asked: Recipe, earlier: Recipe) -> None:
    changed = [
        name
        for name in ("standardize", "pca", "delays", "lag")
        if getattr(asked, name) not in (getattr(Recipe(), name), getattr(earlier, name))
    ]
    # Standardising mixes the data's spread into the scale, after which the weights alone cannot be compared.
    comparable = asked.scale is not None and not (earlier.standardize or earlier.shares)
    if comparable and not np.array_equal(asked.scale, earlier.scale):  # type: ignore[arg-type]
        changed.append("feature_weights")
    if asked.variables and asked.shares != earlier.shares:
        changed.append("variable_weights")
    repeated = [(step.NAME, step.given) for step in earlier.steps]
    changed += [step.NAME for step in asked.steps if (step.NAME, step.given) not in repeated]
    if changed:
        raise _other_preparation(changed[0])


def _other_preparation(what: str) -> SettingsError:
    return SettingsError(
        f"like= repeats the earlier result's preparation, which had another {what}. "
        "Leave like= out or, for a refresh, start a new output folder."
    )
