"""Choose ε and the method, and refuse a job that cannot fit."""

from dataclasses import dataclass

import numpy as np

from dmapdist.errors import SettingsError
from dmapdist.kernels.gaussian import Gaussian
from dmapdist.operators.grid import Resolution
from dmapdist.pipeline.bandwidth import choose_epsilon
from dmapdist.pipeline.costs import Cost, blocks_cost, grid_cost
from dmapdist.pipeline.job import Job

GRID_DIMENSIONS = 3


@dataclass(frozen=True)
class Plan:
    epsilon: float
    costs: list[Cost]
    """Of the methods that apply, the chosen one first."""
    resolution: Resolution | None
    reason: str

    @property
    def chosen(self) -> Cost:
        return self.costs[0]


def plan_epsilon(job: Job) -> float:
    if job.settings.epsilon == "auto":
        return choose_epsilon(job.profile)
    epsilon, survey = float(job.settings.epsilon), job.survey
    every_row_is_seen = len(survey.sample.rows) == survey.weighted_count <= 4096
    if every_row_is_seen and job.profile.neighbours(epsilon).max() < 1e-8:
        raise job.too_narrow(epsilon, "samples have no neighbours")
    return epsilon


def make_plan(job: Job, epsilon: float, grid_accuracy: float | None) -> Plan:
    """The fastest method that fits in memory. Without a ``grid_accuracy`` the grid is ruled out."""
    method, axes = job.settings.method, tuple(np.flatnonzero(job.survey.high > job.survey.low).tolist())
    if method == "grid" and len(axes) > GRID_DIMENSIONS:
        raise SettingsError(
            f"The grid method takes up to {GRID_DIMENSIONS} features that vary, and there are {len(axes)}."
        )
    costs, resolution = [], None
    if method in ("auto", "blocks"):
        costs.append(blocks_cost(job, epsilon))
    if method in ("auto", "grid") and len(axes) <= GRID_DIMENSIONS and grid_accuracy:
        resolution = Resolution(Gaussian(epsilon, job.period), axes, grid_accuracy)
        costs.append(grid_cost(job, resolution))
    costs.sort(key=lambda cost: (0, cost.seconds) if cost.fits(job.runner) else (1, cost.memory))
    costs[0].require(job.runner)
    if method != "auto":
        reason = "requested"
    elif len(costs) == 1:
        reason = "the only method that applies"
    else:
        estimates = (
            f"{cost.method} {f'{cost.seconds:.2g} s' if cost.fits(job.runner) else 'does not fit'}" for cost in costs
        )
        reason = f"the fastest by estimate: {', '.join(estimates)}"
    return Plan(epsilon, costs, resolution, reason)
