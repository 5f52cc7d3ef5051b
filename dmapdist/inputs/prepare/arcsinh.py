"""The transform that makes a cytometer's intensities comparable: linear near zero, and logarithmic beyond."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dmapdist.arrays import Array
from dmapdist.checks import check, is_positive
from dmapdist.errors import SettingsError
from dmapdist.inputs.options import Option
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.moments import Run
from dmapdist.inputs.prepare.step import Step
from dmapdist.inputs.views import is_sparse, map_rows


def _cofactor(value: Any) -> float:
    check("arcsinh", value, is_positive(value), "a positive cofactor")
    return float(value)


class Arcsinh(Step):
    NAME, ORDER = "arcsinh", 6
    OPTIONS = (Option("arcsinh", "take arcsinh(x/C): 5 for mass cytometry, 150 for flow", "C", float, clean=_cofactor),)

    def apply(self, points: Points, run: Run) -> Points:
        if is_sparse(points.values) or any(points.period or ()):
            raise SettingsError("arcsinh is for dense intensities, not for sparse matrices, counts or angles.")
        return replace(points, values=map_rows(points.values, partial(_arcsinh, self.given["arcsinh"])))


def _arcsinh(cofactor: float, block: Array) -> Array:
    return np.arcsinh(block / cofactor)
