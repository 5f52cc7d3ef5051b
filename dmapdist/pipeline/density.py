"""The corrected density estimate at every sample, by the blocks method or the grid."""

from dataclasses import replace

import numpy as np

from dmapdist.arrays import Array
from dmapdist.kernels.gaussian import Gaussian
from dmapdist.kernels.lattice import Field
from dmapdist.operators.blocks import build_blocks
from dmapdist.operators.grid import Grid, Resolution, build_grid
from dmapdist.operators.shuffle import Mailboxes, as_records, fetch_rows, post_rows
from dmapdist.pipeline.costs import Cost
from dmapdist.pipeline.grid_fit import spread_job
from dmapdist.pipeline.grid_passes import Spreader
from dmapdist.pipeline.job import Job
from dmapdist.pipeline.sampled import sort_job
from dmapdist.pipeline.survey import normalised, survey_points
from dmapdist.pipeline.target import LogInverseDensity, reweight
from dmapdist.progress import stage
from dmapdist.solvers.sinkhorn import normalise
from dmapdist.solvers.space import InMemory

_RECORD = np.dtype([("row", np.int64), ("log_inverse", np.float64)])


def towards_target(job: Job, epsilon: float, cost: Cost, resolution: Resolution | None) -> Job:
    """The job with the weights that give its target density. A ``resolution`` means the grid method."""
    assert job.target
    with stage("density"):
        inverse, arguments = _by_grid(job, resolution) if resolution else _by_blocks(job, epsilon, cost)
        points = reweight(job.runner, job.scratch, job.points, job.pieces, job.target, inverse, arguments)
    rider = Spreader(resolution.lattice, job.runner.memory) if resolution else None
    survey = survey_points(job.runner, points, job.settings.n_modes, rider)
    return replace(job, points=points, survey=survey, untargeted=job)


def _by_blocks(job: Job, epsilon: float, cost: Cost) -> tuple[LogInverseDensity, list[tuple]]:
    layout, tol = sort_job(job, cost), job.settings.tol
    space, kernel = layout.space, Gaussian(epsilon, job.period, tol / job.survey.count / 1e4, tol / 30)
    weights = space.map(normalised, layout.weights, job.survey.total_weight)
    scaling = normalise(space, build_blocks(space, layout.tiles, kernel, 0), weights, 1.0, target=0, max_products=2)
    boxes = Mailboxes(job.scratch, "density", _RECORD)
    ranges = post_rows(layout, boxes, space.map(_records, layout.rows, scaling.u, scaling.v), job.pieces)
    return _fetch, [(boxes, spans) for spans in ranges]


def _records(rows: Array, u: Array, v: Array) -> Array:
    return as_records(_RECORD, rows, np.log(u * v)[:, 0])


def _fetch(piece: slice, _values: Array, boxes: Mailboxes, ranges: Array) -> Array:
    return fetch_rows(boxes, ranges, piece)["log_inverse"]


def _by_grid(job: Job, resolution: Resolution) -> tuple[LogInverseDensity, list[tuple]]:
    grid = job.runner.task(build_grid, resolution, spread_job(job, resolution))
    field = job.runner.task(_density_field, grid)
    return _interpolate, [(field,)] * len(job.pieces)


def _density_field(grid: Grid) -> Field:
    weights = grid.weights / grid.weights.sum()
    scaling = normalise(InMemory(), grid.factor.kernel, weights, 1.0, target=0, max_products=2)
    return grid.field(np.hstack([grid.factor.kernel(weights), grid.factor.kernel(weights * scaling.u)]))


def _interpolate(_piece: slice, values: Array, field: Field) -> Array:
    return -np.log(np.maximum(field.at(values)[1][:, :2], 1e-150)).sum(axis=1)
