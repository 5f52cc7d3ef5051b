"""Berry and Harlim's variable bandwidth."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.checks import check, is_number
from dmapdist.errors import SettingsError
from dmapdist.kernels.base import Built, Kernel, register
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.operators.blocks import build_blocks
from dmapdist.operators.formula import Formula, build_formula_graph
from dmapdist.operators.samples import Samples
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout
from dmapdist.runtime.tables import Derived, Stored, Table

# ε holds where samples are densest, and the density that sets the widths must reach into the tails.
_DENSITY_WIDENING = 16
_TYPICAL_WIDENING = 2
# Of one sample's share. It bounds the width of a sample without weight that lies far from the others.
_LEAST_DENSITY = 1e-3


@register
@dataclass(frozen=True)
class VariableKernel(Kernel):
    """Berry and Harlim's exp(−d²/(2ε r_i r_j)), with r = (density / its largest value)^beta.

    ``dimension`` is the intrinsic one, by default estimated. Without an ``alpha``, the fit takes the one
    that gives Sinkhorn's generator, ½Δ + ½∇log ρ·∇.
    """

    name = "variable"
    epsilon_share = 1 / (4 * _DENSITY_WIDENING)
    beta: float = -0.5
    dimension: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check("beta", self.beta, is_number(self.beta, -1, 0), "a number from -1 to 0")
        valid = self.dimension is None or is_number(self.dimension, 1e-3, 20)
        check("dimension", self.dimension, valid, "a number above 0 and at most 20")

    def completed(self, dimension: Callable[[], float]) -> Self:
        return replace(self, dimension=float(self.dimension or max(round(dimension()), 1)))

    @property
    def default_alpha(self) -> float:
        assert self.dimension
        return (1 + (self.dimension + 2) * self.beta) / 2

    def entries_per_sample(self, within: Callable[[float], float], tol: float) -> float:
        return 1 + within(_TYPICAL_WIDENING * _cutoff(tol))

    def build(self, samples: Samples, epsilon: float) -> Built:
        layout = samples.sort()
        space = layout.space
        if samples.stored:
            widths = samples.load(layout, samples.stored("width"))
        else:
            widths = self._learn_widths(samples, layout, epsilon)
        graph = build_formula_graph(
            space, layout.tiles, widths, Formula(_profile, _cutoff(samples.tol), samples.period)
        )
        slowness = space.map(_squared_over, epsilon, widths)
        assert self.dimension
        volumes = space.map(np.power, slowness, self.dimension / 2)
        return Built(layout, graph, space.map(_rows, widths), slowness=slowness, volumes=volumes)

    def gaps(self, solved: Array) -> Array:
        """The solver's are ε times the generator's eigenvalues."""
        return -np.expm1(-solved)

    def slowness(self, stored: Callable[[str], Stored], epsilon: float) -> Table:
        return Derived(partial(_squared_over, epsilon), stored("width"))

    def generator(self, epsilon: float, remedy: str) -> Callable[[Array], Array]:
        return partial(_difference, epsilon)

    def require_new_points(self) -> None:
        raise SettingsError(
            "The variable-bandwidth kernel does not interpolate: where it is wide, that would divide by nearly "
            "zero. Fit the new points along with the others, or use the Gaussian or adaptive kernel."
        )

    def _learn_widths(self, samples: Samples, layout: Layout, epsilon: float) -> Parts:
        space = layout.space
        with stage("density"):
            weights = space.map(np.divide, layout.weights, sum(space.collect(np.sum, layout.weights)))
            wide = build_blocks(space, layout.tiles, Gaussian(_DENSITY_WIDENING * epsilon, samples.period), 0)
            density = space.map(np.maximum, wide(weights), _LEAST_DENSITY / samples.points.count)
            relative = space.map(
                np.power, space.map(np.divide, density, max(space.collect(np.max, density))), self.beta
            )
        return space.map(np.multiply, relative, math.sqrt(epsilon))


def _cutoff(tol: float) -> float:
    """Where entries fall to a ten-thousandth of ``tol``."""
    return math.sqrt(2 * math.log(1e4 / tol))


def _profile(distance: Array) -> Array:
    return np.exp(-(distance**2) / 2)


def _squared_over(divisor: float, values: Array) -> Array:
    return values**2 / divisor


def _difference(epsilon: float, eigenvalues: Array) -> Array:
    return (np.minimum(eigenvalues, 1) - 1) / epsilon


def _rows(widths: Array) -> Rows:
    return {"width": widths[:, 0]}
