"""A radial profile of the user's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import SettingsError
from dmapdist.kernels.base import Built, register
from dmapdist.kernels.formula import FormulaKernel
from dmapdist.operators.formula import Formula
from dmapdist.operators.samples import Samples

# The profile is stored as a table, since a result holds no code.
_TABLE_POINTS = 4097


@register
@dataclass(frozen=True)
class RadialKernel(FormulaKernel):
    """profile(d/√ε) / profile(0) up to d/√ε = cutoff, and 0 beyond.

    ``profile`` maps an array to values that are not negative, and is positive at 0. Rates are those of
    the generator when it has unit variance along each direction of the data.
    """

    name = "radial"
    profile: Callable[[Any], Any] = field(repr=False)
    cutoff: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (callable(self.profile) and 0 < self.cutoff < float("inf")):
            raise SettingsError("A radial kernel needs a function and a positive cutoff.")

    def formula(self, period: Array) -> Formula:
        return Formula(partial(_relative, self.profile, self._table()[0]), self.cutoff, period)

    def build(self, samples: Samples, epsilon: float) -> Built:
        return replace(super().build(samples, epsilon), variables={"profile": self._table()})

    @classmethod
    def from_result(cls, result: xr.Dataset) -> Self:
        table, cutoff = result["profile"].values, result.attrs["cutoff"]
        profile = partial(np.interp, xp=np.linspace(0, cutoff, len(table)), fp=table)
        return cls(profile, cutoff, metric=result.attrs["metric"])

    def _table(self) -> Array:
        table = np.asarray(self.profile(np.linspace(0, self.cutoff, _TABLE_POINTS)), np.float64)
        if table.shape != (_TABLE_POINTS,) or not table[0] > 0:
            raise SettingsError("A kernel's profile must map an array to an array, and be positive at 0.")
        return table


def _relative(profile: Callable[[Array], Any], peak: float, distances: Array) -> Array:
    return np.asarray(profile(distances)) / peak
