"""A new kernel in one file, as docs/architecture.md shows."""

from dataclasses import dataclass

from dmapdist.kernels import FormulaKernel, register
from dmapdist.operators.formula import Formula


def parabola(distance):
    return (1 - distance**2 / 6).clip(0)


@register
@dataclass(frozen=True)
class Epanechnikov(FormulaKernel):
    name = "epanechnikov"

    def formula(self, period):
        return Formula(parabola, 6**0.5, period)
