"""The corrected density estimate at every sample, by the blocks method or the grid."""

from dataclasses import replace

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.fit.choice.costs import Cost
from dmapdist.fit.fitting import Fitting
from dmapdist.fit.methods.grid_passes import Spreader, spread_input
from dmapdist.fit.survey import normalised, survey_points
from dmapdist.fit.target import LogInverseDensity, reweight
from dmapdist.native.lattice.bricks import Field
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.operators.blocks import build_blocks
from dmapdist.operators.grid import Grid, Resolution, build_grid
from dmapdist.progress import stage
from dmapdist.runtime.reordering import Posted, post_rows
from dmapdist.solvers.sinkhorn import normalise
from dmapdist.solvers.space import InMemory


def towards_target(fitting: Fitting, epsilon: float, cost: Cost, resolution: Resolution | None) -> Fitting:
    """The job with the weights that give its target density. A ``resolution`` means the grid method."""
    assert fitting.target
    with stage("density"):
        inverse, arguments = _by_grid(fitting, resolution) if resolution else _by_blocks(fitting, epsilon, cost)
        points = reweight(
            fitting.runner, fitting.scratch, fitting.points, fitting.pieces, fitting.target, inverse, arguments
        )
    rider = Spreader(resolution.lattice, fitting.runner.memory) if resolution else None
    survey = survey_points(fitting.runner, points, fitting.settings.n_modes, rider)
    return replace(fitting, points=points, survey=survey, untargeted=fitting)


def _by_blocks(fitting: Fitting, epsilon: float, cost: Cost) -> tuple[LogInverseDensity, list[tuple]]:
    layout, tol = fitting.samples(cost.partitions).sort(), fitting.settings.tol
    space, kernel = layout.space, Gaussian(epsilon, fitting.period, tol / fitting.survey.count / 1e4, tol / 30)
    weights = space.map(normalised, layout.weights, fitting.survey.total_weight)
    scaling = normalise(space, build_blocks(space, layout.tiles, kernel, 0), weights, 1.0, target=0, max_products=2)
    posted = post_rows(layout, fitting.scratch, fitting.pieces, _log_inverse, scaling.u, scaling.v)
    return _fetch, [(one,) for one in posted]


def _log_inverse(u: Array, v: Array) -> Rows:
    return {"log_inverse": np.log(u * v)[:, 0]}


def _fetch(_piece: slice, _values: Array, posted: Posted) -> Array:
    return posted.fetch()["log_inverse"]


def _by_grid(fitting: Fitting, resolution: Resolution) -> tuple[LogInverseDensity, list[tuple]]:
    grid = fitting.runner.task(build_grid, resolution, spread_input(fitting, resolution))
    field = fitting.runner.task(_density_field, grid)
    return _interpolate, [(field,)] * len(fitting.pieces)


def _density_field(grid: Grid) -> Field:
    weights = grid.weights / grid.weights.sum()
    scaling = normalise(InMemory(), grid.factor.kernel, weights, 1.0, target=0, max_products=2)
    return grid.field(np.hstack([grid.factor.kernel(weights), grid.factor.kernel(weights * scaling.u)]))


def _interpolate(_piece: slice, values: Array, field: Field) -> Array:
    return -np.log(np.maximum(field.at(values)[1][:, :2], 1e-150)).sum(axis=1)
