"""Fit with a radial profile of the user's, or with Berry and Harlim's variable bandwidth."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.errors import SettingsError
from dmapdist.fit.choice.costs import Cost
from dmapdist.fit.fitting import Fit, Fitting
from dmapdist.fit.methods.sampled import operator_weights, sort_input
from dmapdist.fit.methods.sparse import GraphRounds
from dmapdist.fit.strays import Strays
from dmapdist.kernels.catalogue import RadialKernel, VariableKernel
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.operators.blocks import build_blocks
from dmapdist.operators.formula import Formula, build_formula_graph
from dmapdist.operators.sparse import Graph
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout
from dmapdist.solvers.markov import Markov, make_markov
from dmapdist.solvers.sinkhorn import Scaling

# The profile is stored as a table, since a result holds no code.
_TABLE_POINTS = 4097
PILOT_WIDENING = 16
"""A variable kernel's ε holds where samples are densest. Its pilot density must reach into the tails."""


def fit_radial(fitting: Fitting, kernel: RadialKernel, epsilon: float, cost: Cost) -> Fit:
    reach = kernel.cutoff * math.sqrt(epsilon)
    if ((fitting.period > 0) & (fitting.period < 2 * reach)).any():
        raise SettingsError(f"The radial kernel reaches {reach:.3g}, which is more than half a period.")
    table = np.asarray(kernel.profile(np.linspace(0, kernel.cutoff, _TABLE_POINTS)), np.float64)
    if table.shape != (_TABLE_POINTS,) or not table[0] > 0:
        raise SettingsError("A kernel's profile must map an array to an array, and be positive at 0.")
    layout = sort_input(fitting, cost)
    widths = layout.space.map(np.full_like, layout.weights, math.sqrt(epsilon))
    graph = _assemble(fitting, layout, widths, Formula(kernel.profile, kernel.cutoff, fitting.period))
    attributes = {"kernel": kernel.name, "cutoff": float(kernel.cutoff)}
    fit = GraphRounds(fitting, layout, cost, Strays(fitting, epsilon), epsilon, graph).fit(attributes)
    return replace(fit, variables={"profile": table})


def gaussian_cutoff(tol: float) -> float:
    return math.sqrt(2 * math.log(1e4 / tol))


def fit_variable(fitting: Fitting, kernel: VariableKernel, epsilon: float, cost: Cost) -> Fit:
    dimension = kernel.dimension or max(round(fitting.profile.dimension(epsilon)), 1)
    alpha = (1 + (dimension + 2) * kernel.beta) / 2 if fitting.settings.alpha is None else fitting.settings.alpha
    fitting = replace(fitting, settings=replace(fitting.settings, alpha=alpha))
    layout, strays = sort_input(fitting, cost), Strays(fitting, epsilon)
    space = layout.space
    with stage("density"):
        density = build_blocks(space, layout.tiles, Gaussian(PILOT_WIDENING * epsilon, fitting.period), 0)(
            operator_weights(fitting, layout, strays)
        )
        relative = space.map(
            _relative_widths, density, max(space.collect(np.max, density)), kernel.beta, fitting.survey.count
        )
    widths = space.map(np.multiply, relative, math.sqrt(epsilon))
    graph = _assemble(
        fitting, layout, widths, Formula(gaussian_profile, gaussian_cutoff(fitting.settings.tol), fitting.period)
    )
    attributes = {
        "kernel": kernel.name,
        "alpha": float(alpha),
        "beta": float(kernel.beta),
        "dimension": float(dimension),
    }
    solver = _VariableRounds(fitting, layout, cost, strays, epsilon, graph, relative=relative, dimension=dimension)
    fit = solver.fit(attributes, space.map(_extras, widths))
    # The solver's gaps are ε times the generator's eigenvalues.
    return replace(fit, gaps=-np.expm1(-fit.gaps))


def gaussian_profile(distance: Array) -> Array:
    return np.exp(-(distance**2) / 2)


@dataclass(kw_only=True)
class _VariableRounds(GraphRounds):
    relative: Parts
    dimension: float

    def normalise(self, weights: Parts) -> Markov:
        space = self.layout.space
        u = space.map(_scaling, self.graph(weights), self.relative, self.dimension, self.fitting.settings.alpha)
        v = space.map(_reciprocal, self.graph(space.map(np.multiply, weights, u)), weights)
        return make_markov(space, self.graph, weights, Scaling(u, v, [0.0, 0.0]), space.map(np.square, self.relative))


def _assemble(fitting: Fitting, layout: Layout, widths: Parts, formula: Formula) -> Graph:
    with stage("assemble") as progress:
        graph = build_formula_graph(layout.space, layout.tiles, widths, formula)
        progress.status = f"{graph.entries / fitting.survey.count:,.0f} entries per sample"
    return graph


def _relative_widths(density: Array, largest: float, beta: float, count: int) -> Array:
    return (np.maximum(density, 1e-3 / count) / largest) ** beta


def _scaling(degree: Array, relative: Array, dimension: float, alpha: float) -> Array:
    return (np.maximum(degree, 1e-60) / relative**dimension) ** -alpha


def _reciprocal(values: Array, weights: Array) -> Array:
    return 1 / np.where(weights > 0, values, 1)


def _extras(widths: Array) -> Rows:
    return {"width": widths[:, 0]}
