"""Run the planned method. If its audit misses, refine it or change method, and never deliver the miss."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from dmapdist.errors import ConvergenceError, ResourceError
from dmapdist.kernels.gaussian import Gaussian
from dmapdist.operators.grid import Resolution
from dmapdist.pipeline.audit import AuditMiss
from dmapdist.pipeline.blocks_fit import fit_blocks
from dmapdist.pipeline.grid_fit import fit_grid
from dmapdist.pipeline.grid_passes import Spreader
from dmapdist.pipeline.job import Fit, Job
from dmapdist.pipeline.plan import GRID_DIMENSIONS, Plan, make_plan, plan_epsilon
from dmapdist.pipeline.settings import Settings
from dmapdist.progress import log
from dmapdist.storage.points import Points

Delivered = TypeVar("Delivered")
_FINEST_ACCURACY = 1e-17
_FEWEST_ROWS_FOR_A_RIDER = 50_000


def choose_rider(settings: Settings, points: Points, memory: float) -> Spreader | None:
    """When ε is given and the grid is likely, the survey's pass does the spreading too."""
    likely = settings.method == "grid" or (settings.method == "auto" and points.count >= _FEWEST_ROWS_FOR_A_RIDER)
    if not likely or settings.epsilon == "auto" or points.features > GRID_DIMENSIONS:
        return None
    kernel = Gaussian(float(settings.epsilon), settings.periods(points.features))
    return Spreader(Resolution(kernel, tuple(range(points.features)), settings.tol).lattice, memory)


def fit_and_deliver(job: Job, deliver: Callable[[Fit], Delivered]) -> Delivered:
    """``deliver`` makes the last pass, which completes the audit."""
    epsilon = plan_epsilon(job)
    accuracy: float | None = job.settings.tol
    while True:
        plan = make_plan(job, epsilon, accuracy)
        log.info("plan: epsilon %.4g, method %s (%s)", epsilon, plan.chosen.method, plan.reason)
        try:
            fit = _fit(job, plan)
            return deliver(replace(fit, attributes=fit.attributes | {"method_reason": plan.reason}))
        except AuditMiss as miss:
            log.info("audit: missed, as %s", miss)
            assert accuracy
            accuracy /= min(max(2 * miss.excess, 4), 1e3)
            if accuracy < max(_FINEST_ACCURACY, 1e-7 * job.settings.tol):
                if job.settings.method != "auto":
                    raise ConvergenceError(f"The finest grid missed its audit: {miss}. Use method='blocks'.") from miss
                accuracy = None
        except ResourceError:
            # The grid's true size is known only once the samples are spread.
            if job.settings.method != "auto" or plan.chosen.method != "grid":
                raise
            accuracy = None


def _fit(job: Job, plan: Plan) -> Fit:
    if plan.chosen.method == "grid":
        assert plan.resolution
        return fit_grid(job, plan.resolution, plan.chosen)
    job.survey.rider_totals.clear()
    return fit_blocks(job, plan.epsilon, plan.chosen)
