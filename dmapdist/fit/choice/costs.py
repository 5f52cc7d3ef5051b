"""What each method would cost, estimated from the survey's sample.

Times are for one core of about 100 GFLOPS in single precision. Only their ratios choose the method.
"""

import math
from typing import NamedTuple

import numpy as np
from dask.utils import format_bytes

from dmapdist.arrays import Array
from dmapdist.errors import ResourceError
from dmapdist.fit.fitting import Fitting
from dmapdist.native.distances import squared_distances
from dmapdist.native.lattice.bricks import ORDER
from dmapdist.native.periodic import wrap
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.pivots import choose_pivots
from dmapdist.native.tiles.tiling import TILE
from dmapdist.operators.grid import Resolution
from dmapdist.operators.landmarks import PATCH_RADIUS
from dmapdist.runtime.runner import Runner
from dmapdist.solvers.lanczos import block_width

PROCESS_BYTES = 3.5e8
"""A process before it holds any data."""
# Dask starts to spill at this share of a worker's limit.
_USABLE_SHARE = 0.7
_PARTITION_BYTES = 2**26
_TYPICAL_RANK = 70


class Cost(NamedTuple):
    method: str
    seconds: float
    memory: float
    """The least bytes of data on the fullest worker."""
    scratch: float
    partitions: int = 1
    basis_blocks: int = 4
    vector_entries: float = 0
    """Per worker, at the peak of Lanczos. ``memory`` counts them as float32."""
    optional_memory: float = 0
    """More that the method may use, to keep entries or for float64."""
    useful_memory: float = 0
    """The most that it could put to use."""
    work: float = 0
    """Seconds on one core."""

    def widening(self, dtype: type[np.floating]) -> float:
        """What vectors of this type add to ``memory``."""
        return self.vector_entries * (np.dtype(dtype).itemsize - 4)

    def spare_memory(self, dtype: type[np.floating]) -> float:
        """What is left for kept entries."""
        return min(self.optional_memory, self.useful_memory) - self.widening(dtype)

    def needed(self, runner: Runner) -> float:
        """Against the job's limit, which on threads leaves out the caller's own process."""
        return self.memory + (0 if runner.in_process else PROCESS_BYTES)

    def peak(self, runner: Runner) -> float:
        """The most that a worker's process should reach, with room for what the allocator holds back."""
        more = max(min(self.optional_memory, self.useful_memory), self.widening(np.float64))
        peak = PROCESS_BYTES + 1e8 + 1.3 * self.memory + more
        return peak if runner.in_process else min(peak, runner.memory)

    def fits(self, runner: Runner) -> bool:
        return self.needed(runner) <= runner.memory

    def require(self, runner: Runner) -> None:
        if self.fits(runner):
            return
        amount = format_bytes(int(self.needed(runner))) if self.memory < 1e18 else "more than any"
        remedy = "raise epsilon" if self.method == "grid" else "add workers"
        raise ResourceError(
            f"The {self.method} method needs about {amount} of memory per worker, and the limit is "
            f"{format_bytes(runner.memory)} (scratch {format_bytes(int(self.scratch))}, about {self.seconds:,.0f} s). "
            f"Raise memory_limit, {remedy}, or ask for fewer modes."
        )

    def require_float64(self, runner: Runner) -> None:
        """Only the spectrum shows whether float64 is needed, so the plan cannot refuse this."""
        if (needed := self.memory + self.widening(np.float64)) > runner.ceiling:
            raise ResourceError(
                f"These modes need double precision, and so about {format_bytes(int(needed))} of memory, and the "
                f"limit is {format_bytes(int(runner.ceiling))}. Raise memory_limit, use workers, or lower n_modes."
            )


def count_partitions(runner: Runner, seconds_per_product: float, block_bytes: float) -> int:
    """One per thread where a product outlasts the scheduling, and more only to keep each one small."""
    least = runner.threads if seconds_per_product > (0.03 if runner.in_process else 0.2) else 1
    return least * math.ceil(block_bytes / _PARTITION_BYTES / least)


def _gaussian_entries(fitting: Fitting, epsilon: float) -> float:
    """The pairs of samples, counted once, that share tiles within the kernel's reach."""
    count = fitting.survey.count
    reach = math.sqrt(2 * epsilon * math.log(1e3 * math.sqrt(count) / fitting.settings.tol))
    return (
        count
        * max(count * fitting.profile.share_within(reach + fitting.profile.distance_holding(TILE / count)), TILE)
        / 2
    )


def blocks_work(fitting: Fitting, epsilon: float, kept_bytes: float = 2e8) -> tuple[float, float]:
    """Seconds on one core: for a product, and for the whole fit. Any machine can keep the default."""
    count, features, tol = fitting.survey.count, fitting.points.features, fitting.settings.tol
    width, precision = block_width(fitting.settings.n_modes), 1 if tol >= 3e-5 else 2
    entries = _gaussian_entries(fitting, epsilon)
    kept = min(kept_bytes / (4 * precision), entries) if features > 8 or precision > 1 else 0
    making = (0.35 + features / 45) * 1e-9 * precision
    remaking, applying = (entries - kept) * making, entries * width * 0.06e-9 * precision + count * width * 3e-8
    solving = math.log10(10 / tol) * (1.5 * (remaking + entries * 0.25e-9) + 1.5 * (remaking + applying))
    return remaking + applying, solving + kept * (making + 2e-9) + count * (2e-6 + features * 3e-8)


def blocks_cost(fitting: Fitting, epsilon: float) -> Cost:
    cost = sampled_cost(fitting, blocks_work(fitting, epsilon, 0)[0], 12 * fitting.points.features)
    kept = 12 * _gaussian_entries(fitting, epsilon) / min(cost.partitions, fitting.runner.workers)
    cost = cost._replace(useful_memory=cost.useful_memory + kept)
    return _timed(fitting, cost, blocks_work(fitting, epsilon, cost.optional_memory * fitting.runner.workers)[1])


def first_residual(tol: float) -> float:
    """Rates err by about a fortieth of the square root of what the landmarks leave unexplained."""
    return float(np.clip(100 * tol**2, 1e-10, 1e-2))


def landmark_work(fitting: Fitting, entries: float, core_entries: float) -> float:
    """Seconds on one core for one rank, given the entries of E and of the kernel among the landmarks."""
    count, width = fitting.survey.count, block_width(fitting.settings.n_modes)
    making = (1.2 + fitting.points.features / 22) * 1e-9
    return (
        entries * (16 * making + width * 5e-10 + entries / count * 2e-10) + core_entries * width * 3e-9 + count * 2e-6
    )


def landmarks_cost(fitting: Fitting, epsilon: float) -> Cost:
    """If the samples lie too far from a manifold for landmarks to meet ``tol``, the exact finish is counted too."""
    count, exact = fitting.survey.count, blocks_work(fitting, epsilon)[1]
    cost = sampled_cost(fitting, exact / 50, 12 * fitting.points.features, basis=False)
    patch = max(count * fitting.profile.share_within(0.8 * PATCH_RADIUS * math.sqrt(epsilon)), 3 * TILE)
    rank = min(_TYPICAL_RANK, patch)
    nodes = count * rank / patch
    core_entries = min(nodes / 2, 40 * rank) * nodes
    cost = cost._replace(useful_memory=cost.useful_memory + min(64 * core_entries + 1e8, fitting.runner.memory / 8))
    pivoting = (count * rank + 1e6) * fitting.points.features * 1e-9
    work = 0.3 + 2.5 * pivoting + 2.5 * landmark_work(fitting, count * rank, core_entries)
    # The pilot is not worth running where even its best case would lose, nor where the grid applies.
    if work < exact and (
        len(fitting.survey.axes(epsilon)) <= 3
        or not fitting.survey.once(epsilon, lambda: _suits_landmarks(fitting, epsilon))
    ):
        cost, work = blocks_cost(fitting, epsilon), work / 2 + exact
    return _timed(fitting, cost._replace(method="landmarks"), work)


def _suits_landmarks(fitting: Fitting, epsilon: float) -> bool:
    """Whether the kernel on a typical patch of the survey's sample has a rank well below its size."""
    points, probes = (
        wrap(sample.points, fitting.period) for sample in (fitting.survey.sample, fitting.survey.probes())
    )
    residual = first_residual(fitting.settings.tol)
    for distances in squared_distances(probes[:: -(-len(probes) // 2)], points, fitting.period):
        patch = points[np.argsort(distances)[:1200]]
        if choose_pivots(Gaussian(epsilon, fitting.period), patch, residual, int(0.6 * len(patch)))[1] > residual:
            return False
    return fitting.settings.tol >= 1e-6


def adaptive_work(fitting: Fitting) -> float:
    return fitting.survey.count * (
        2.5e-5 + 3e-7 * fitting.points.features + 1e-6 * block_width(fitting.settings.n_modes)
    )


def adaptive_cost(fitting: Fitting, neighbors: int) -> Cost:
    points = 2.5 * fitting.points.features * fitting.points.dtype.itemsize
    cost = sampled_cost(
        fitting, adaptive_work(fitting) / 20, 24 * neighbors, search_bytes_per_row=points + 70 * neighbors
    )
    return _timed(fitting, cost, adaptive_work(fitting))


def sparse_cost(fitting: Fitting, entries: float) -> Cost:
    """For a kernel with this many stored entries."""
    product = entries * block_width(fitting.settings.n_modes) * 2e-10
    cost = sampled_cost(fitting, product, 12 * fitting.points.features + 45 * entries / fitting.survey.count)
    return _timed(fitting, cost, 50 * product + entries * 8e-8)


def sampled_cost(
    fitting: Fitting,
    seconds_per_product: float,
    bytes_per_row: float,
    search_bytes_per_row: float = 0,
    basis: bool = True,
) -> Cost:
    """The memory and layout of a method whose vectors have a row per sample."""
    runner, count, features, n_modes = (
        fitting.runner,
        fitting.survey.count,
        fitting.points.features,
        fitting.settings.n_modes,
    )
    width = block_width(n_modes)
    # Partitions of a neighbour graph all exchange rows, so they are kept few.
    block_bytes = count * (max(features, width) if search_bytes_per_row else 8 * max(features, width))
    partitions = count_partitions(runner, seconds_per_product, block_bytes)
    if not runner.in_process:
        # Dask spills whole partitions, so each must be small beside a worker's memory.
        per_row = max(bytes_per_row + 120 + 56 * width, search_bytes_per_row)
        partitions *= min(
            math.ceil(count * per_row * runner.threads / runner.workers / (runner.memory / 4) / partitions), 8
        )
    rows = count / min(partitions, runner.workers)
    budget = runner.memory if runner.in_process else _USABLE_SHARE * runner.memory - PROCESS_BYTES
    fixed = rows * (bytes_per_row + 120)
    # Where products are cheap, a long basis costs more in orthogonalisation than it saves in steps.
    for basis_blocks in (3,) if search_bytes_per_row else (6, 5, 4, 3):
        vector_entries = rows * width * (3 * basis_blocks + 3 if basis else 6)
        if fixed + 8 * vector_entries < budget / 2:
            break
    memory = max(fixed + 4 * vector_entries, rows * search_bytes_per_row)
    if not runner.in_process and memory > budget:
        # Dask spills idle partitions to disk, so a few at a time must fit.
        memory = max(budget, memory * min(2 * runner.threads / partitions, 1))
    scratch = count * (16 + fitting.points.dtype.itemsize * features + 40 + 8 * n_modes)
    return Cost(
        "blocks",
        0,
        memory,
        scratch,
        partitions,
        basis_blocks,
        vector_entries,
        max(0.9 * (budget - memory), 0),
        4 * vector_entries,
    )


def _timed(fitting: Fitting, cost: Cost, work: float) -> Cost:
    return cost._replace(work=work, seconds=0.1 + work / min(cost.partitions, fitting.runner.threads))


def grid_cost(fitting: Fitting, resolution: Resolution) -> Cost:
    runner, count, n_modes, axes = fitting.runner, fitting.survey.count, fitting.settings.n_modes, len(resolution.axes)
    points = wrap(fitting.survey.sample.points, fitting.period)[:, resolution.axes]
    taps = 2 * resolution.cut / resolution.site_spacing
    nodes = ORDER**axes * _occupied_boxes(fitting, points, ORDER * resolution.lattice.spacing)
    sites = 0.6 * taps**axes * _occupied_boxes(fitting, points, 2 * resolution.cut)
    width, digits = block_width(n_modes), math.log10(10 / fitting.settings.tol)
    solve = (
        digits * (axes * (nodes + sites) * taps * width * 1.2e-9 + sites * width**2 * 9e-9)
        + (nodes + sites) * axes * 1e-6
    )
    passes = count * (60 + 10 * n_modes + ORDER**axes * (0.5 + n_modes / 10)) * 1e-9
    piece = fitting.pieces[0].stop * (40 * fitting.points.features + 24 * n_modes + 200)
    memory = grid_memory(nodes, sites, n_modes) + piece * min(runner.threads / runner.workers, len(fitting.pieces))
    # An audit that misses may halve the spacing.
    refined = min(grid_memory(2**axes * nodes, 1.3**axes * sites, n_modes), runner.memory)
    seconds = 0.05 + solve + passes / min(runner.threads, len(fitting.pieces))
    return Cost("grid", seconds, memory, 0, optional_memory=refined, useful_memory=refined, work=solve + passes)


def grid_memory(nodes: float, sites: float, n_modes: int) -> float:
    return nodes * (500 + 24 * n_modes) + sites * (600 + 8 * 16 * block_width(n_modes))


def _occupied_boxes(fitting: Fitting, points: Array, side: float) -> float:
    """Among all samples, from the boxes that the sample hit once, twice and three times."""
    cells = (
        np.clip(np.floor(points / side), -1e15, 1e15) @ np.array([1.0, math.pi * 1e3, math.e * 1e6])[: points.shape[1]]
    )
    hits = np.unique(cells, return_counts=True)[1]
    once, twice, thrice = np.bincount(hits, minlength=4)[1:4]
    if not once or fitting.survey.sampled_share == 1:
        return len(hits)
    # The boxes' rates are taken as gamma-distributed, which spans even filling (no spread) and power-law tails.
    first, second = 2 * max(twice, 0.5) / once, 3 * thrice / max(twice, 1)
    spread = float(
        np.clip(second - first - second / math.sqrt(thrice + 1), 1e-3 * first, min(max(1, 1e-3 * first), 10 * first))
    )
    shape, unseen = first / spread - 1 or 1e-6, 1 / fitting.survey.sampled_share - 1
    return len(hits) + once / (shape * spread) * -math.expm1(-shape * math.log1p(spread * unseen))
