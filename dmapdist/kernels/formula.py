"""The base of kernels that are a function of d/√ε and vanish past a cut-off."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import SettingsError
from dmapdist.kernels.base import Built, Kernel
from dmapdist.operators.formula import Formula, build_formula_graph
from dmapdist.operators.samples import Samples


@dataclass(frozen=True)
class FormulaKernel(Kernel):
    """A subclass needs only a ``name`` and a ``formula``."""

    def formula(self, period: Array) -> Formula:
        """Its profile should be about 1 at 0, as the search for strays assumes."""
        raise NotImplementedError

    def entries_per_sample(self, within: Callable[[float], float], tol: float) -> float:
        return 1 + within(self.formula(np.zeros(0)).cutoff)

    def build(self, samples: Samples, epsilon: float) -> Built:
        formula, width = self.formula(samples.period), math.sqrt(epsilon)
        if ((samples.period > 0) & (samples.period < 2 * formula.cutoff * width)).any():
            raise SettingsError(
                f"The {self.name} kernel reaches {formula.cutoff * width:.3g}, which is more than half a period."
            )
        layout = samples.sort()
        widths = layout.space.map(np.full_like, layout.weights, width)
        return Built(layout, build_formula_graph(layout.space, layout.tiles, widths, formula))

    def extension(self, samples: Callable[[], Samples], period: Array) -> Formula:
        return self.formula(period)
