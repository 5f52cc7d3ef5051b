"""What each method would cost, estimated from the survey's sample.

A function named ``*_work`` gives seconds on one core and never looks at the machine, so the kernel may be chosen
by it. One named ``*_cost`` adds the threads and the memory, and may choose only the method.
"""

import math
from typing import NamedTuple

import numpy as np
from dask.utils import format_bytes

from dmapdist.arrays import Array
from dmapdist.errors import ResourceError
from dmapdist.fit.choice.cost_constants import Adaptive, Blocks, Grid, Landmarks, Memory, Partitions, Sampled, Sparse
from dmapdist.fit.fitting import Fitting
from dmapdist.native.distances import squared_distances
from dmapdist.native.lattice.bricks import ORDER
from dmapdist.native.periodic import wrap
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.pivots import choose_pivots
from dmapdist.native.tiles.tiling import TILE
from dmapdist.operators.grid import GRID_DIMENSIONS, Resolution
from dmapdist.operators.landmarks import PATCH_RADIUS
from dmapdist.runtime.runner import Runner
from dmapdist.solvers.lanczos import block_width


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
        return self.memory + (0 if runner.in_process else Memory.PROCESS_BYTES)

    def peak(self, runner: Runner) -> float:
        """The most that a worker's process should hold, with room for what the allocator holds back."""
        more = max(min(self.optional_memory, self.useful_memory), self.widening(np.float64))
        peak = Memory.PROCESS_BYTES + Memory.ALLOCATOR_BYTES + Memory.ALLOCATOR_FACTOR * self.memory + more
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
    scheduling = Partitions.THREAD_SECONDS if runner.in_process else Partitions.WORKER_SECONDS
    least = runner.threads if seconds_per_product > scheduling else 1
    return least * math.ceil(block_bytes / Partitions.BLOCK_BYTES / least)


def _digits(fitting: Fitting) -> float:
    return math.log10(10 / fitting.settings.tol)


def _gaussian_entries(fitting: Fitting, epsilon: float) -> float:
    """The pairs of samples, counted once, that share tiles within the kernel's reach."""
    count, profile = fitting.survey.count, fitting.profile
    reach = math.sqrt(2 * epsilon * math.log(Blocks.CUT_MARGIN * math.sqrt(count) / fitting.settings.tol))
    return count * max(count * profile.share_within(reach + profile.distance_holding(TILE / count)), TILE) / 2


def blocks_work(fitting: Fitting, epsilon: float, kept_bytes: float = Blocks.ALWAYS_KEPT_BYTES) -> tuple[float, float]:
    """For a product, and for the whole fit."""
    count, features = fitting.survey.count, fitting.points.features
    width, precision = block_width(fitting.settings.n_modes), 1 if fitting.settings.tol >= Blocks.FLOAT32_TOL else 2
    entries = _gaussian_entries(fitting, epsilon)
    kept = min(kept_bytes / (4 * precision), entries) if features > Blocks.FEW_FEATURES or precision > 1 else 0
    making = (Blocks.ENTRY_SECONDS + features * Blocks.ENTRY_FEATURE_SECONDS) * precision
    remaking = (entries - kept) * making
    product = remaking + width * (entries * Blocks.ENTRY_COLUMN_SECONDS * precision + count * Blocks.ROW_COLUMN_SECONDS)
    sinkhorn = Blocks.SINKHORN_PRODUCTS_PER_DIGIT * (remaking + entries * Blocks.SINKHORN_ENTRY_SECONDS)
    solving = _digits(fitting) * (sinkhorn + Blocks.LANCZOS_PRODUCTS_PER_DIGIT * product)
    rows = count * (Blocks.ROW_SECONDS + features * Blocks.ROW_FEATURE_SECONDS)
    return product, solving + kept * (making + Blocks.KEEPING_SECONDS) + rows


def blocks_cost(fitting: Fitting, epsilon: float) -> Cost:
    cost = sampled_cost(fitting, blocks_work(fitting, epsilon, 0)[0], Sampled.FEATURE_BYTES * fitting.points.features)
    kept = Blocks.KEPT_ENTRY_BYTES * _gaussian_entries(fitting, epsilon) / min(cost.partitions, fitting.runner.workers)
    cost = cost._replace(useful_memory=cost.useful_memory + kept)
    return _timed(fitting, cost, blocks_work(fitting, epsilon, cost.optional_memory * fitting.runner.workers)[1])


def first_residual(tol: float) -> float:
    """What the landmarks of the first rank may leave unexplained."""
    return float(np.clip(Landmarks.RESIDUAL_PER_SQUARED_TOL * tol**2, *Landmarks.FIRST_RESIDUALS))


def rank_work(fitting: Fitting, entries: float, core_entries: float) -> float:
    """For one rank of landmarks, given the entries of E and of the kernel among the landmarks."""
    count, width = fitting.survey.count, block_width(fitting.settings.n_modes)
    making = Landmarks.MAKINGS * (Landmarks.ENTRY_SECONDS + fitting.points.features * Landmarks.ENTRY_FEATURE_SECONDS)
    per_entry = making + width * Landmarks.ENTRY_COLUMN_SECONDS + entries / count * Landmarks.ENTRY_RANK_SECONDS
    return entries * per_entry + core_entries * width * Landmarks.CORE_COLUMN_SECONDS + count * Landmarks.ROW_SECONDS


def _landmark_entries(fitting: Fitting, epsilon: float) -> tuple[float, float]:
    """As ``rank_work`` takes them, at a typical rank."""
    count, radius = fitting.survey.count, Landmarks.FILLED_RADIUS * PATCH_RADIUS * math.sqrt(epsilon)
    patch = max(count * fitting.profile.share_within(radius), Landmarks.LEAST_PATCH_TILES * TILE)
    rank = min(Landmarks.TYPICAL_RANK, patch)
    nodes = count * rank / patch
    return count * rank, min(nodes / 2, Landmarks.NEAR_PATCHES * rank) * nodes


def landmarks_work(fitting: Fitting, epsilon: float) -> tuple[float, bool]:
    """Also whether it includes an exact finish, for samples too far from a manifold for landmarks to meet ``tol``."""
    (entries, core_entries), exact = _landmark_entries(fitting, epsilon), blocks_work(fitting, epsilon)[1]
    pivoting = (entries + Landmarks.LEAST_PIVOT_ENTRIES) * fitting.points.features * Landmarks.PIVOT_FEATURE_SECONDS
    work = Landmarks.START_SECONDS + Landmarks.RANKS_TRIED * (pivoting + rank_work(fitting, entries, core_entries))
    # The pilot is not worth running where even its best case would lose, nor where the grid applies.
    if work < exact and (
        len(fitting.survey.axes(epsilon)) <= GRID_DIMENSIONS
        or not fitting.survey.once(epsilon, lambda: _suits_landmarks(fitting, epsilon))
    ):
        return Landmarks.SHARE_BEFORE_GIVING_UP * work + exact, True
    return work, False


def landmarks_cost(fitting: Fitting, epsilon: float) -> Cost:
    work, exact_finish = landmarks_work(fitting, epsilon)
    if exact_finish:
        cost = blocks_cost(fitting, epsilon)
    else:
        product = blocks_work(fitting, epsilon)[1] / Landmarks.PRODUCTS_IN_EXACT_FIT
        cost = sampled_cost(fitting, product, Sampled.FEATURE_BYTES * fitting.points.features, basis=False)
        kept = Landmarks.CORE_ENTRY_BYTES * _landmark_entries(fitting, epsilon)[1] + Landmarks.LEAST_KEPT_BYTES
        cost = cost._replace(useful_memory=cost.useful_memory + min(kept, Landmarks.KEPT_SHARE * fitting.runner.memory))
    return _timed(fitting, cost._replace(method="landmarks"), work)


def _suits_landmarks(fitting: Fitting, epsilon: float) -> bool:
    """Whether the kernel on a typical patch of the survey's sample has a rank well below its size."""
    points, probes = (
        wrap(sample.points, fitting.period) for sample in (fitting.survey.sample, fitting.survey.probes())
    )
    kernel, residual = Gaussian(epsilon, fitting.period), first_residual(fitting.settings.tol)
    for distances in squared_distances(probes[:: -(-len(probes) // Landmarks.PILOT_PATCHES)], points, fitting.period):
        patch = points[np.argsort(distances)[: Landmarks.PILOT_ROWS]]
        if choose_pivots(kernel, patch, residual, int(Landmarks.PILOT_RANK_SHARE * len(patch)))[1] > residual:
            return False
    return fitting.settings.tol >= Landmarks.LEAST_TOL


def adaptive_work(fitting: Fitting) -> float:
    features, width = fitting.points.features, block_width(fitting.settings.n_modes)
    return fitting.survey.count * (
        Adaptive.ROW_SECONDS + features * Adaptive.ROW_FEATURE_SECONDS + width * Adaptive.ROW_COLUMN_SECONDS
    )


def adaptive_cost(fitting: Fitting, neighbors: int) -> Cost:
    work, point_bytes = adaptive_work(fitting), fitting.points.features * fitting.points.dtype.itemsize
    searching = Adaptive.SEARCH_COPIES * point_bytes + Adaptive.SEARCH_NEIGHBOR_BYTES * neighbors
    cost = sampled_cost(fitting, work / Adaptive.PRODUCTS_IN_FIT, Adaptive.NEIGHBOR_BYTES * neighbors, searching)
    return _timed(fitting, cost, work)


def sparse_cost(fitting: Fitting, entries: float) -> Cost:
    """For a kernel with this many stored entries."""
    product = entries * block_width(fitting.settings.n_modes) * Sparse.ENTRY_COLUMN_SECONDS
    row_bytes = Sampled.FEATURE_BYTES * fitting.points.features + Sparse.ENTRY_BYTES * entries / fitting.survey.count
    cost = sampled_cost(fitting, product, row_bytes)
    return _timed(fitting, cost, Sparse.PRODUCTS * product + entries * Sparse.ENTRY_SECONDS)


def sampled_cost(
    fitting: Fitting,
    seconds_per_product: float,
    bytes_per_row: float,
    search_bytes_per_row: float = 0,
    basis: bool = True,
) -> Cost:
    """The memory and layout of a method whose vectors have a row per sample."""
    runner, count, features = fitting.runner, fitting.survey.count, fitting.points.features
    width, row_bytes = block_width(fitting.settings.n_modes), bytes_per_row + Sampled.ROW_BYTES
    # Partitions of a neighbour graph all exchange rows, so they are kept few.
    block_bytes = count * (max(features, width) if search_bytes_per_row else 8 * max(features, width))
    partitions = count_partitions(runner, seconds_per_product, block_bytes)
    if not runner.in_process:
        # Dask spills whole partitions, so each must be small beside a worker's memory.
        per_row = max(row_bytes + Partitions.COLUMN_BYTES * width, search_bytes_per_row)
        running = count * per_row * runner.threads / runner.workers / partitions
        partitions *= min(math.ceil(running / (Partitions.RUNNING_SHARE * runner.memory)), Partitions.MOST_SPLITS)
    rows = count / min(partitions, runner.workers)
    budget = runner.memory if runner.in_process else Memory.USABLE_SHARE * runner.memory - Memory.PROCESS_BYTES
    fixed = rows * row_bytes
    # Where products are cheap, a long basis costs more in orthogonalisation than it saves in steps.
    for basis_blocks in Sampled.BASIS_BLOCKS[-1:] if search_bytes_per_row else Sampled.BASIS_BLOCKS:
        held = Sampled.COPIES_PER_BASIS_BLOCK * basis_blocks + Sampled.WORKING_BLOCKS
        vector_entries = rows * width * (held if basis else Sampled.BLOCKS_WITHOUT_BASIS)
        if fixed + 8 * vector_entries < Sampled.BASIS_SHARE * budget:
            break
    memory = max(fixed + 4 * vector_entries, rows * search_bytes_per_row)
    if not runner.in_process and memory > budget:
        # Dask spills idle partitions to disk, so a few at a time must fit.
        memory = max(budget, memory * min(Partitions.UNSPILLED_PER_THREAD * runner.threads / partitions, 1))
    stored = Sampled.SCRATCH_ROW_BYTES + fitting.points.dtype.itemsize * features + 8 * fitting.settings.n_modes
    spare = max(Memory.SPARE_SHARE * (budget - memory), 0)
    return Cost(
        "blocks", 0, memory, count * stored, partitions, basis_blocks, vector_entries, spare, 4 * vector_entries
    )


def _timed(fitting: Fitting, cost: Cost, work: float) -> Cost:
    return cost._replace(work=work, seconds=Sampled.START_SECONDS + work / min(cost.partitions, fitting.runner.threads))


def grid_size(fitting: Fitting, resolution: Resolution) -> tuple[float, float]:
    """Its nodes and its sites."""
    points = wrap(fitting.survey.sample.points, fitting.period)[:, resolution.axes]
    axes, taps = len(resolution.axes), 2 * resolution.cut / resolution.site_spacing
    nodes = ORDER**axes * _occupied_boxes(fitting, points, ORDER * resolution.lattice.spacing)
    return nodes, Grid.SITE_FILLING * taps**axes * _occupied_boxes(fitting, points, 2 * resolution.cut)


def grid_work(fitting: Fitting, resolution: Resolution, nodes: float, sites: float) -> tuple[float, float]:
    """For the solve, and for the passes over the samples."""
    n_modes, axes, taps = fitting.settings.n_modes, len(resolution.axes), 2 * resolution.cut / resolution.site_spacing
    width, lines = block_width(n_modes), axes * (nodes + sites)
    digit = lines * taps * width * Grid.TAP_COLUMN_SECONDS + sites * width**2 * Grid.SITE_COLUMN_PAIR_SECONDS
    interpolating = ORDER**axes * (Grid.ROW_NODE_SECONDS + n_modes * Grid.ROW_NODE_MODE_SECONDS)
    passes = fitting.survey.count * (Grid.ROW_SECONDS + n_modes * Grid.ROW_MODE_SECONDS + interpolating)
    return _digits(fitting) * digit + lines * Grid.BUILDING_SECONDS, passes


def grid_cost(fitting: Fitting, resolution: Resolution) -> Cost:
    runner, pieces, n_modes, axes = fitting.runner, fitting.pieces, fitting.settings.n_modes, len(resolution.axes)
    nodes, sites = grid_size(fitting, resolution)
    solve, passes = grid_work(fitting, resolution, nodes, sites)
    row = Grid.ROW_BYTES + fitting.points.features * Grid.ROW_FEATURE_BYTES + n_modes * Grid.ROW_MODE_BYTES
    passing = pieces[0].stop * row * min(runner.threads / runner.workers, len(pieces))
    memory = grid_memory(nodes, sites, n_modes) + passing
    refined = grid_memory(Grid.REFINED_NODES**axes * nodes, Grid.REFINED_SITES**axes * sites, n_modes)
    refined, seconds = (
        min(refined, runner.memory),
        Grid.START_SECONDS + solve + passes / min(runner.threads, len(pieces)),
    )
    return Cost("grid", seconds, memory, 0, optional_memory=refined, useful_memory=refined, work=solve + passes)


def grid_memory(nodes: float, sites: float, n_modes: int) -> float:
    site_bytes = Grid.SITE_BYTES + Grid.SITE_COLUMN_BYTES * block_width(n_modes)
    return nodes * (Grid.NODE_BYTES + Grid.NODE_MODE_BYTES * n_modes) + sites * site_bytes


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
    least, most = (first * bound for bound in Grid.SPREAD_RANGE)
    spread = float(np.clip(second - first - second / math.sqrt(thrice + 1), least, min(max(1, least), most)))
    shape, unseen = first / spread - 1 or 1e-6, 1 / fitting.survey.sampled_share - 1
    return len(hits) + once / (shape * spread) * -math.expm1(-shape * math.log1p(spread * unseen))
