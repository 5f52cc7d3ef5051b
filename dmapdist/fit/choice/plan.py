"""Choose the method, and refuse a job that cannot fit."""

import math
from dataclasses import dataclass
from typing import Any

from dmapdist.errors import SettingsError
from dmapdist.fit.choice import costs
from dmapdist.fit.choice.automatic import Choice
from dmapdist.fit.choice.costs import Cost
from dmapdist.fit.fitting import Fitting
from dmapdist.operators.grid import GRID_DIMENSIONS, Resolution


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

    @property
    def attributes(self) -> dict[str, Any]:
        return self.choice.kernel.attributes | self.reasons


def first_plan(fitting: Fitting, choice: Choice) -> Plan:
    axes = fitting.survey.axes(choice.epsilon or 0)
    return make_plan(fitting, choice, first_accuracy(fitting.settings.tol, fitting.survey.count, len(axes)))


def first_accuracy(tol: float, count: int, dimensions: int) -> float:
    """For the first grid. Its errors average out over many samples, and in three dimensions nodes are dear."""
    return 4 * tol if dimensions == GRID_DIMENSIONS and count >= 300_000 else tol


def make_plan(fitting: Fitting, choice: Choice, grid_accuracy: float | None) -> Plan:
    """The fastest method that fits in memory. Without a ``grid_accuracy`` the grid is ruled out."""
    method, epsilon, resolution = fitting.settings.method, choice.epsilon or 1.0, None
    if (gaussian := choice.kernel.gaussian(epsilon, fitting.period)) is None:
        options = [_sparse_cost(fitting, choice)._replace(method="sparse")]
    else:
        axes = fitting.survey.axes(epsilon)
        if method == "grid" and len(axes) > GRID_DIMENSIONS:
            raise SettingsError(
                f"The grid method takes up to {GRID_DIMENSIONS} features that vary, and there are {len(axes)}."
            )
        options = [costs.blocks_cost(fitting, epsilon)] if method in ("auto", "blocks") else []
        if method in ("auto", "grid") and len(axes) <= GRID_DIMENSIONS and grid_accuracy:
            resolution = Resolution(gaussian, axes, grid_accuracy)
            options.append(costs.grid_cost(fitting, resolution))
        if method in ("auto", "landmarks"):
            options.append(costs.landmarks_cost(fitting, epsilon))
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
        "requested" if method == options[0].method else reason,
    )


def _sparse_cost(fitting: Fitting, choice: Choice) -> Cost:
    count = fitting.survey.count

    def within(widths: float) -> float:
        return count * fitting.profile.share_within(widths * math.sqrt(choice.epsilon or 0))

    entries = choice.kernel.entries_per_sample(within, fitting.settings.tol)
    return (
        costs.adaptive_cost(fitting, int(entries))
        if choice.kernel.searches
        else costs.sparse_cost(fitting, count * entries)
    )
