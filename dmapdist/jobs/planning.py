"""Say what a job would choose and need."""

from dataclasses import fields, replace
from typing import Any

from dmapdist.fit.choice.automatic import choose_operator
from dmapdist.fit.choice.costs import Cost
from dmapdist.fit.choice.plan import first_plan
from dmapdist.fit.fitting import Fitting
from dmapdist.fit.opening import open_fitting, resolve_input
from dmapdist.fit.passes import held_memory, pass_memory
from dmapdist.fit.settings import Settings
from dmapdist.fit.wide import distances_memory
from dmapdist.inputs.points import Points
from dmapdist.inputs.sources import open_points
from dmapdist.jobs.cluster import open_client
from dmapdist.jobs.definition import Job
from dmapdist.resources import Resources


def plan_job(job: Job) -> dict[str, Any]:
    """Survey the input and plan the fit. A job that cannot fit raises the error that running it would."""
    resources = Resources(**job.resources)
    if job.cluster.get("scheduler") and resources.scratch is None:
        # As in a run, remote workers are sure to share only the output's neighbourhood.
        resources = replace(resources, scratch=str(job.output).rstrip("/").rpartition("/")[0] or ".")
    settings = Settings(
        **{entry.name: job.settings[entry.name] for entry in fields(Settings) if entry.name in job.settings}
    )
    source, weights, like = open_points(job.input, **job.points), job.settings.get("weights"), job.settings.get("like")
    points, settings, _ = resolve_input(source, weights, settings, like, resources)
    with open_client(resources, **job.cluster) as client, open_fitting(points, settings, client, resources) as surveyed:
        plan = first_plan(surveyed, choose_operator(surveyed))
        cost, runner = plan.chosen, surveyed.runner
        return {
            "status": "planned",
            "exit_code": 0,
            "samples": surveyed.points.count,
            "features": surveyed.points.features,
            "kernel": plan.choice.kernel.name,
            "epsilon": plan.choice.epsilon or 1.0,
            "method": cost.method,
            **plan.reasons,
            "workers": runner.workers,
            "memory_bytes": int(_peak(surveyed, points, cost)),
            "scratch_bytes": int(cost.scratch),
            "seconds": round(cost.seconds, 2),
        }


def _peak(surveyed: Fitting, opened: Points, cost: Cost) -> float:
    """A worker's whole process. The passes add to the solve, since an allocator keeps much of what it has had."""
    runner = surveyed.runner
    last = pass_memory(surveyed.points, runner, surveyed.pieces, surveyed.settings.n_modes)
    first = pass_memory(opened, runner)
    if surveyed.labelled.recipe.reduced:
        first += distances_memory(surveyed.points.count, runner)
    peak = cost.peak(runner) + max(first, last)
    if not runner.in_process:
        return min(peak, runner.memory)
    return peak + held_memory(opened) + cost.scratch * (surveyed.scratch.location.protocol == "memory")
