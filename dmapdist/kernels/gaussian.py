"""The Gaussian kernel, and the automatic choice that prefers it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from dmapdist.arrays import Array
from dmapdist.kernels.base import Kernel, register
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.solvers.accuracy import SMALLEST_EIGENVALUE

_METHODS = ("blocks", "grid", "landmarks")


@register
@dataclass(frozen=True)
class AutoKernel(Kernel):
    """The Gaussian where one width follows the data's shape at a fair cost, and otherwise the adaptive kernel."""

    name = "auto"
    methods = _METHODS
    takes_target = leaves_choice = True


@register
@dataclass(frozen=True)
class GaussianKernel(Kernel):
    """exp(−d²/2ε)."""

    name = "gaussian"
    methods = _METHODS
    takes_target = True

    def gaussian(self, epsilon: float, period: Array) -> Gaussian:
        return Gaussian(epsilon, period)

    def generator(self, epsilon: float, remedy: str) -> Callable[[Array], Array]:
        return partial(_logarithm, epsilon)


def _logarithm(epsilon: float, eigenvalues: Array) -> Array:
    return np.log(np.clip(eigenvalues, SMALLEST_EIGENVALUE, 1)) / epsilon
