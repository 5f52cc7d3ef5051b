"""Run the planned method. If its audit misses, refine it or change method, and never deliver the miss."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from dmapdist.errors import BandwidthError, ConvergenceError, ResourceError
from dmapdist.fit.choice.plan import (
    GRID_DIMENSIONS,
    Choice,
    Plan,
    choose_operator,
    fair_work,
    first_accuracy,
    make_plan,
    may_change_kernel,
    spare_solves,
)
from dmapdist.fit.density import towards_target
from dmapdist.fit.fitting import Fit, Fitting, Unaffordable
from dmapdist.fit.methods.adaptive_fit import fit_adaptive
from dmapdist.fit.methods.audit import AuditMiss
from dmapdist.fit.methods.blocks import fit_blocks
from dmapdist.fit.methods.formula_fit import fit_radial, fit_variable
from dmapdist.fit.methods.grid import fit_grid
from dmapdist.fit.methods.grid_passes import Spreader
from dmapdist.fit.methods.landmarks import fit_landmarks
from dmapdist.fit.methods.precomputed_fit import fit_precomputed
from dmapdist.fit.settings import Settings
from dmapdist.inputs.points import Points
from dmapdist.kernels.catalogue import AdaptiveKernel, RadialKernel, VariableKernel
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.operators.grid import Resolution
from dmapdist.progress import log
from dmapdist.solvers.sinkhorn import NotPositiveError

Delivered = TypeVar("Delivered")
_MOST_RETRIES = 5
_FINEST_ACCURACY = 1e-17
_FEWEST_ROWS_FOR_A_RIDER = 50_000


def choose_rider(settings: Settings, points: Points, memory: float) -> Spreader | None:
    """When ε is given and the grid is likely, the survey's pass does the spreading too."""
    likely = settings.method == "grid" or (settings.method == "auto" and points.count >= _FEWEST_ROWS_FOR_A_RIDER)
    gaussian = settings.kernel_object.name in ("auto", "gaussian")
    if not (likely and gaussian) or settings.epsilon == "auto" or points.features > GRID_DIMENSIONS:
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
        except Unaffordable as error:
            choice = Choice(AdaptiveKernel(metric=choice.kernel.metric), str(error))
        except BandwidthError as error:
            if fitting.settings.epsilon != "auto" or not (error.suggested and choice.epsilon):
                raise
            too_narrow = error.suggested > choice.epsilon
            evidence = f"epsilon {choice.epsilon:.3g} " + (
                "left too many strays" if too_narrow else "lost modes in rounding"
            )
            if (
                too_narrow
                and may_change_kernel(fitting)
                and (attempt > 1 or len(fitting.survey.varying) > GRID_DIMENSIONS)
            ):
                choice = Choice(AdaptiveKernel(metric=choice.kernel.metric), evidence)
            else:
                choice = replace(choice, epsilon=error.suggested, epsilon_reason=evidence)
    return _solve_and_deliver(fitting, choice, deliver)


def _solve_and_deliver(fitting: Fitting, choice: Choice, deliver: Callable[[Fitting, Fit], Delivered]) -> Delivered:
    log.info("kernel: %s (%s)", choice.kernel.name, choice.kernel_reason)
    if choice.epsilon:
        log.info("epsilon: %.4g (%s)", choice.epsilon, choice.epsilon_reason)
    accuracy: float | None = first_accuracy(fitting.settings.tol, fitting.survey.count, len(fitting.survey.varying))
    while True:
        plan = make_plan(fitting, choice, accuracy)
        log.info("method: %s (%s)", plan.chosen.method, plan.method_reason)
        fitting.runner.expect(plan.chosen.work)
        try:
            weighted = fitting
            if choice.epsilon and may_change_kernel(fitting):
                weighted = replace(fitting, spare_solves=spare_solves(fitting, choice.epsilon))
            if fitting.target:
                assert choice.epsilon
                weighted = towards_target(fitting, choice.epsilon, plan.chosen, plan.resolution)
            fit = _fit(weighted, plan)
            return deliver(
                weighted, replace(fit, attributes=fit.attributes | plan.reasons | {"metric": choice.kernel.metric})
            )
        except (AuditMiss, NotPositiveError) as miss:
            if plan.chosen.method != "grid":
                raise
            log.info("audit: missed, as %s", miss)
            assert accuracy
            accuracy /= min(max(2 * getattr(miss, "excess", 100), 4), 1e3)
            if accuracy < max(_FINEST_ACCURACY, 1e-7 * fitting.settings.tol):
                if fitting.settings.method != "auto":
                    raise ConvergenceError(f"The finest grid missed its audit: {miss}. Use method='blocks'.") from miss
                accuracy = None
        except ResourceError:
            # The grid's true size is known only once the samples are spread.
            if fitting.settings.method != "auto" or plan.chosen.method != "grid":
                raise
            accuracy = None


def _fit(fitting: Fitting, plan: Plan) -> Fit:
    kernel, epsilon, cost = plan.choice.kernel, plan.choice.epsilon, plan.chosen
    if plan.resolution:
        return fit_grid(fitting, plan.resolution, cost)
    fitting.survey.rider_totals.clear()
    if isinstance(kernel, AdaptiveKernel):
        return fit_adaptive(fitting, kernel, cost)
    if fitting.affinities is not None:
        return fit_precomputed(fitting, fitting.affinities, cost)
    assert epsilon
    if isinstance(kernel, RadialKernel):
        return fit_radial(fitting, kernel, epsilon, cost)
    if isinstance(kernel, VariableKernel):
        return fit_variable(fitting, kernel, epsilon, cost)
    if cost.method == "landmarks":
        return fit_landmarks(fitting, epsilon, cost, 3 * fair_work(fitting) if may_change_kernel(fitting) else math.inf)
    return fit_blocks(fitting, epsilon, cost)
