"""Choose the kernel, ε and the method, and refuse a job that cannot fit."""

import math
from dataclasses import dataclass

from dmapdist.errors import SettingsError
from dmapdist.fit.choice import costs
from dmapdist.fit.choice.bandwidth import leaves_bulk_apart, lonely_share
from dmapdist.fit.choice.costs import Cost
from dmapdist.fit.fitting import Fitting
from dmapdist.fit.methods.formula_fit import PILOT_WIDENING, gaussian_cutoff
from dmapdist.fit.strays import THIN_TAIL
from dmapdist.kernels.catalogue import (
    WITHOUT_EPSILON,
    AdaptiveKernel,
    GaussianKernel,
    Kernel,
    RadialKernel,
    VariableKernel,
)
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.operators.grid import Resolution

GRID_DIMENSIONS = 3
# Past this, a fixed width leaves too many samples without neighbours for any affordable number of them.
_MOST_GAUSSIAN_DIMENSIONS = 4.5
# The Gaussian's cost is fair up to this many seconds on one core, plus this multiple of the adaptive kernel's.
_FAIR_SECONDS, _FAIR_MULTIPLE = 10.0, 5.0
# A grid lives on one worker, so it must not be much larger than the adaptive kernel's solve.
_FAIR_BYTES, _FAIR_BYTES_PER_SAMPLE = 4e9, 500


@dataclass(frozen=True)
class Choice:
    """The operator to solve. It depends on the data and the settings, never on the machine."""

    kernel: Kernel
    kernel_reason: str
    epsilon: float | None = None
    epsilon_reason: str = "the kernel has none, so rates are per step"


@dataclass(frozen=True)
class Plan:
    choice: Choice
    costs: list[Cost]
    """Of the methods that apply, the chosen one first."""
    resolution: Resolution | None
    method_reason: str

    @property
    def chosen(self) -> Cost:
        return self.costs[0]

    @property
    def reasons(self) -> dict[str, str]:
        choice = self.choice
        return {
            "kernel_reason": choice.kernel_reason,
            "epsilon_reason": choice.epsilon_reason,
            "method_reason": self.method_reason,
        }


def may_change_kernel(fitting: Fitting) -> bool:
    settings = fitting.settings
    return settings.kernel_object.name == settings.epsilon == settings.method == "auto" and not settings.target


def first_accuracy(tol: float, count: int, dimensions: int) -> float:
    """For the first grid. Its errors average out over many samples, and in three dimensions nodes are dear."""
    return 4 * tol if dimensions == GRID_DIMENSIONS and count >= 300_000 else tol


def fair_work(fitting: Fitting) -> float:
    return _FAIR_SECONDS + _FAIR_MULTIPLE * costs.adaptive_work(fitting)


def gaussian_work(fitting: Fitting, epsilon: float) -> float:
    """Seconds on one core, by the grid or blocks or, if those are dear, by landmarks."""
    work, axes = costs.blocks_work(fitting, epsilon)[1], fitting.survey.varying
    if len(axes) <= GRID_DIMENSIONS:
        grid = costs.grid_cost(fitting, Resolution(Gaussian(epsilon, fitting.period), axes, fitting.settings.tol))
        return (
            min(work, grid.work) if grid.memory <= _FAIR_BYTES + _FAIR_BYTES_PER_SAMPLE * fitting.survey.count else work
        )
    return min(work, costs.landmarks_cost(fitting, epsilon).work) if work > fair_work(fitting) / 3 else work


def spare_solves(fitting: Fitting, epsilon: float) -> float:
    """How often strays may force a new solve before the adaptive kernel is the better buy."""
    return fair_work(fitting) / gaussian_work(fitting, epsilon) - 2


def choose_operator(fitting: Fitting) -> Choice:
    kernel, reason = fitting.settings.kernel_object, "requested"
    if kernel.name in WITHOUT_EPSILON:
        return Choice(kernel, reason)
    if kernel.name == "auto":
        reason = "the settings call for a fixed width"
        if may_change_kernel(fitting):
            if objection := _objection_to_gaussian(fitting, fitting.automatic_epsilon):
                return Choice(AdaptiveKernel(metric=kernel.metric), objection)
            reason = "one width connects the samples at a fair cost"
        kernel = GaussianKernel(metric=kernel.metric)
    if fitting.settings.epsilon != "auto":
        return Choice(kernel, reason, _checked_epsilon(fitting, float(fitting.settings.epsilon)), "requested")
    epsilon = fitting.automatic_epsilon / (3 * PILOT_WIDENING if kernel.name == "variable" else 1)
    return Choice(
        kernel, reason, epsilon, f"balances bias against noise in {fitting.profile.dimension(epsilon):.1f} dimensions"
    )


def make_plan(fitting: Fitting, choice: Choice, grid_accuracy: float | None) -> Plan:
    """The fastest method that fits in memory. Without a ``grid_accuracy`` the grid is ruled out."""
    method, axes, resolution = fitting.settings.method, fitting.survey.varying, None
    if method == "grid" and len(axes) > GRID_DIMENSIONS:
        raise SettingsError(
            f"The grid method takes up to {GRID_DIMENSIONS} features that vary, and there are {len(axes)}."
        )
    options = [_blocks_cost(fitting, choice)] if method in ("auto", "blocks") else []
    if (
        choice.kernel.name == "gaussian"
        and method in ("auto", "grid")
        and len(axes) <= GRID_DIMENSIONS
        and grid_accuracy
    ):
        assert choice.epsilon
        resolution = Resolution(Gaussian(choice.epsilon, fitting.period), axes, grid_accuracy)
        options.append(costs.grid_cost(fitting, resolution))
    if choice.kernel.name == "gaussian" and method in ("auto", "landmarks"):
        assert choice.epsilon
        options.append(costs.landmarks_cost(fitting, choice.epsilon))
    options.sort(key=lambda cost: (0, cost.seconds) if cost.fits(fitting.runner) else (1, cost.memory))
    options[0].require(fitting.runner)
    estimates = (
        f"{cost.method} {f'{cost.seconds:.2g} s' if cost.fits(fitting.runner) else 'does not fit'}" for cost in options
    )
    reason = f"the fastest by estimate: {', '.join(estimates)}" if len(options) > 1 else "the only one that applies"
    return Plan(
        choice,
        options,
        resolution if options[0].method == "grid" else None,
        reason if method == "auto" else "requested",
    )


def _blocks_cost(fitting: Fitting, choice: Choice) -> Cost:
    kernel = choice.kernel
    if isinstance(kernel, AdaptiveKernel):
        return costs.adaptive_cost(fitting, kernel.neighbors)
    if fitting.affinities is not None:
        return costs.sparse_cost(fitting, fitting.affinities.nnz)
    assert choice.epsilon
    if isinstance(kernel, RadialKernel | VariableKernel):
        cutoff = kernel.cutoff if isinstance(kernel, RadialKernel) else 2 * gaussian_cutoff(fitting.settings.tol)
        share = fitting.profile.share_within(cutoff * math.sqrt(choice.epsilon))
        return costs.sparse_cost(fitting, fitting.survey.count * (1 + fitting.survey.count * share))
    return costs.blocks_cost(fitting, choice.epsilon)


def _objection_to_gaussian(fitting: Fitting, epsilon: float) -> str | None:
    if leaves_bulk_apart(fitting.profile, epsilon):
        return "the density varies too much for one width to connect the samples"
    if (dimension := fitting.profile.dimension(epsilon)) > _MOST_GAUSSIAN_DIMENSIONS:
        return f"the samples fill about {dimension:.0f} dimensions, too many for one width"
    if (gaussian := gaussian_work(fitting, epsilon)) > fair_work(fitting):
        return f"a fixed width would cost about {gaussian / costs.adaptive_work(fitting):.0f} times as much"
    # Tails shed their strays over several solves.
    if (
        spare_solves(fitting, epsilon) < 3
        and lonely_share(fitting.survey, fitting.period, epsilon, max(dimension, 1)) > THIN_TAIL
    ):
        return "thin tails would take too many solves with one width"
    return None


def _checked_epsilon(fitting: Fitting, epsilon: float) -> float:
    every_row_is_seen = len(fitting.survey.sample.rows) == fitting.survey.weighted_count <= 4096
    if every_row_is_seen and fitting.profile.neighbours(epsilon).max() < 1e-8:
        raise fitting.too_narrow(epsilon, "samples have no neighbours")
    return epsilon
