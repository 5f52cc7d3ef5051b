"""The earlier result that ``like=`` names, and what a new fit takes over from it."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.kernel_types import WITHOUT_EPSILON, stored_kernel
from dmapdist.pipeline.settings import Settings
from dmapdist.resources import Resources
from dmapdist.storage.points import Points
from dmapdist.storage.result import open_result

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

    def pass_on(self, settings: Settings, points: Points) -> tuple[Settings, Points]:
        """The settings with this result's kernel in place of their defaults, and the points to go with them."""
        attributes, features = self.result.attrs, self.result["points"].shape[1]
        if points.features != features:
            raise InputError(f"The points have {points.features} features, and the result in like= has {features}.")
        if settings.period is None and np.any(attributes["period"]):
            settings = replace(settings, period=[period or None for period in attributes["period"]])
        if settings.kernel == "auto":
            settings = replace(settings, kernel=stored_kernel(attributes))
        if settings.epsilon == "auto" and settings.kernel_object.name == attributes["kernel"] not in WITHOUT_EPSILON:
            settings = replace(settings, epsilon=attributes["epsilon"])
        return settings, points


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
