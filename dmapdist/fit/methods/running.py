"""Run the planned method. If its audit misses, refine it or change method, and never deliver the miss."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from dmapdist.errors import BandwidthError, ConvergenceError, ResourceError
from dmapdist.fit.choice.automatic import Choice, choose_again, choose_operator
from dmapdist.fit.choice.plan import Plan, first_accuracy, first_plan
from dmapdist.fit.fitting import Fit, Fitting, Unaffordable
from dmapdist.fit.methods.audit import AuditMiss
from dmapdist.fit.methods.blocks import BlockSolver
from dmapdist.fit.methods.grid import GridSolver
from dmapdist.fit.methods.grid_passes import Spreader
from dmapdist.fit.methods.landmarks import LandmarkSolver
from dmapdist.fit.methods.solver import Solver
from dmapdist.fit.methods.sparse import SparseSolver
from dmapdist.fit.settings import Settings
from dmapdist.inputs.points import Points
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.operators.grid import GRID_DIMENSIONS, Resolution
from dmapdist.progress import log
from dmapdist.solvers.sinkhorn import NotPositiveError

Delivered = TypeVar("Delivered")
_MOST_RETRIES = 5
_SOLVERS: dict[str, Callable[[Fitting, Plan], Solver]] = {
    "blocks": BlockSolver,
    "grid": GridSolver,
    "landmarks": LandmarkSolver,
    "sparse": SparseSolver,
}
_FEWEST_ROWS_FOR_A_RIDER = 50_000


def choose_rider(settings: Settings, points: Points, memory: float) -> Spreader | None:
    """When ε is given and the grid is likely, the survey's pass does the spreading too."""
    likely = settings.method == "grid" or (settings.method == "auto" and points.count >= _FEWEST_ROWS_FOR_A_RIDER)
    if (
        not (likely and "grid" in settings.kernel_object.methods)
        or settings.epsilon == "auto"
        or points.features > GRID_DIMENSIONS
    ):
        return None
    kernel = Gaussian(float(settings.epsilon), settings.periods(points.features))
    return Spreader(
        Resolution(
            kernel, tuple(range(points.features)), first_accuracy(settings.tol, points.count, points.features)
        ).lattice,
        memory,
    )


def fit_and_deliver(fitting: Fitting, deliver: Callable[[Fitting, Fit], Delivered]) -> Delivered:
    """``deliver`` makes the last pass, which completes the audit."""
    choice = choose_operator(fitting)
    for attempt in range(1, _MOST_RETRIES + 1):
        try:
            return _solve_and_deliver(fitting, choice, deliver)
        except (Unaffordable, BandwidthError) as error:
            choice = choose_again(fitting, choice, error, attempt)
    return _solve_and_deliver(fitting, choice, deliver)


def _solve_and_deliver(fitting: Fitting, choice: Choice, deliver: Callable[[Fitting, Fit], Delivered]) -> Delivered:
    log.info("kernel: %s (%s)", choice.kernel.name, choice.kernel_reason)
    if choice.epsilon:
        log.info("epsilon: %.4g (%s)", choice.epsilon, choice.epsilon_reason)
    alpha = choice.kernel.default_alpha if fitting.settings.alpha is None else fitting.settings.alpha
    fitting = replace(fitting, kernel=choice.kernel, settings=replace(fitting.settings, alpha=alpha))
    step: Plan | Solver = first_plan(fitting, choice)
    while True:
        solver = step if isinstance(step, Solver) else _open_solver(fitting, step)
        try:
            fit = solver.fit()
            return deliver(solver.fitting, fit)
        except (BandwidthError, ConvergenceError, ResourceError) as miss:
            if isinstance(miss, AuditMiss | NotPositiveError):
                log.info("audit: missed, as %s", miss)
            step = solver.refined(miss)


def _open_solver(fitting: Fitting, plan: Plan) -> Solver:
    log.info("method: %s (%s)", plan.chosen.method, plan.method_reason)
    fitting.runner.expect(plan.chosen.work)
    if not plan.resolution:
        fitting.survey.rider_totals.clear()
    return _SOLVERS[plan.chosen.method](fitting, plan)
