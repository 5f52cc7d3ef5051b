"""Choose ε, the method and the partitions, and refuse a job that cannot fit."""

import math
from dataclasses import dataclass

import numpy as np
from dask.utils import format_bytes

from dmapdist.errors import ResourceError
from dmapdist.operators.runner import Runner
from dmapdist.pipeline.bandwidth import choose_epsilon
from dmapdist.pipeline.job import Job
from dmapdist.solvers.lanczos import block_width

# A worker process before it holds any data, and the share of its limit at which Dask starts to spill.
_WORKER_BYTES = 3e8
_USABLE_SHARE = 0.7
_PARTITION_BYTES = 2**26


@dataclass(frozen=True)
class Plan:
    epsilon: float
    method: str
    partitions: int
    basis_blocks: int
    budget: float
    """Bytes of data per worker."""
    fixed_bytes: float
    vector_entries: float
    """Per worker, at the peak of Lanczos."""

    def spare_memory(self, dtype: type[np.floating]) -> float:
        return 0.9 * (self.budget - self.fixed_bytes - self.vector_entries * np.dtype(dtype).itemsize)


def count_partitions(runner: Runner, seconds_per_product: float, block_bytes: float) -> int:
    """One per thread where a product outlasts the scheduling, and more only to keep each one small."""
    least = runner.threads if seconds_per_product > (0.004 if runner.in_process else 0.2) else 1
    return least * math.ceil(block_bytes / _PARTITION_BYTES / least)


def make_plan(job: Job) -> Plan:
    settings, runner, count, features = job.settings, job.runner, job.survey.count, job.points.features
    epsilon = choose_epsilon(job.profile) if settings.epsilon == "auto" else float(settings.epsilon)
    seen = job.profile.neighbours(epsilon).max() + (job.survey.sample.counts.max() - 1)
    if seen < 1e-8 and len(job.survey.sample.rows) == job.survey.weighted_count <= 4096:
        raise job.too_narrow(epsilon, "samples have no neighbours")

    width = block_width(settings.n_modes)
    budget = runner.memory if runner.in_process else _USABLE_SHARE * runner.memory - _WORKER_BYTES
    entries = count**2 * job.profile.share_within(8 * math.sqrt(epsilon)) / 2
    seconds = entries * (1.2 + features / 40) * 1e-9 + count * width * 3e-8
    partitions = count_partitions(runner, seconds, count * 8 * max(features, width))
    rows = count / min(partitions, runner.workers)
    fixed = rows * (8 * features * 1.5 + 120)
    for basis_blocks in (6, 5, 4, 3):
        plan = Plan(epsilon, "blocks", partitions, basis_blocks, budget, fixed, rows * width * (4 * basis_blocks + 2))
        if plan.spare_memory(np.float64) > budget / 2:
            break
    needed = fixed + 4 * plan.vector_entries + (0 if runner.in_process else _WORKER_BYTES)
    if needed > runner.memory:
        raise ResourceError(
            f"This fit needs about {format_bytes(int(needed))} on each of {runner.workers} worker(s), and the limit "
            f"is {format_bytes(runner.memory)}. Raise memory_limit, add workers, or ask for fewer modes."
        )
    return plan
