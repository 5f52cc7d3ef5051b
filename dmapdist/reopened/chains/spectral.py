"""Choose how to apply a function of P, and apply it to a symmetric form."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.reopened.fitted import Fitted
from dmapdist.solvers.accuracy import SMALLEST_EIGENVALUE
from dmapdist.solvers.functions import Scalar, apply_by_lanczos, apply_series, chebyshev_series, factor_series
from dmapdist.solvers.space import Product, Space, Tall


class Spectral(NamedTuple):
    """A function f of P's eigenvalues, which lie in [lowest, 1]."""

    function: Scalar
    lowest: float
    series: Array | None
    tol: float
    least_steps: int
    """Before this many, Lanczos may not have seen the slowest modes at all."""

    @classmethod
    def of(cls, fitted: Fitted, function: Scalar) -> "Spectral":
        lowest = 0.0 if fitted.gaussian else -1.0
        gaps = 1 - fitted.eigenvalues[~fitted.unresolved]
        steps_to_mix = 1 / math.sqrt(max(gaps.min() if len(gaps) else 1e-4, 1e-7))
        series = chebyshev_series(function, lowest, fitted.tol / 100, 300 + 30 * steps_to_mix)
        return cls(function, lowest, series, fitted.tol / 10, min(math.ceil(2 * steps_to_mix), 1000))

    def before_last_step(self) -> tuple[float, "Spectral"]:
        """c and h, where f(μ) = c + μ h(μ). Only for a series."""
        assert self.series is not None
        constant, series = factor_series(self.series, self.lowest)
        return constant, self._replace(series=np.append(series, [0] * (len(series) == 1)))

    def whole(self, space: Space, step: Product, null: Tall, block: Tall, kept_blocks: float) -> Tall:
        """f(S) times a block."""
        if self.series is not None:
            return apply_series(space, step, block, self.series, self.lowest)
        limits = {"tol": self.tol, "least_steps": self.least_steps, "kept_blocks": kept_blocks}
        return apply_by_lanczos(space, step, null, block, self.function, **limits)  # type: ignore[arg-type]

    def factored(self, space: Space, step: Product, null: Tall, block: Tall, kept_blocks: float) -> tuple[float, Tall]:
        """c and h(S) times a block, where f(μ) = c + μ h(μ). The last step is left to the caller."""
        if self.series is not None:
            constant, series = factor_series(self.series, self.lowest)
            return constant, apply_series(space, step, block, series, self.lowest)
        constant = float(self.function(np.zeros(1))[0])
        return constant, apply_by_lanczos(
            space, step, null, block, partial(_quotient, self.function, constant),
            tol=self.tol, least_steps=self.least_steps, kept_blocks=kept_blocks, weight=_root,
        )  # fmt: skip


def _quotient(function: Scalar, constant: float, eigenvalues: Array) -> Array:
    return (function(eigenvalues) - constant) / np.maximum(eigenvalues, SMALLEST_EIGENVALUE)


def _root(eigenvalues: Array) -> Array:
    return np.sqrt(np.maximum(eigenvalues, 0))
