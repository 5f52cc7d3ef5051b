"""Every tuned number of the cost model. ``python -m benchmarks costs`` sets its predictions beside the clock.

Seconds are those of one core of about 100 GFLOPS in single precision. A *column* is one of a Lanczos block's
vectors, and a *digit* is one of log10(10 / tol).
"""


class Memory:
    PROCESS_BYTES = 3.5e8
    """Before it holds any data."""
    USABLE_SHARE = 0.7
    """Of a worker's limit. Beyond it, Dask starts to spill."""
    SPARE_SHARE = 0.9
    """Of what is left of the budget, for optional uses."""
    ALLOCATOR_BYTES, ALLOCATOR_FACTOR = 1e8, 1.3
    """What the allocator holds back."""


class Partitions:
    BLOCK_BYTES = 2**26
    THREAD_SECONDS, WORKER_SECONDS = 0.03, 0.2
    """A shorter product does not outlast its scheduling."""
    RUNNING_SHARE = 1 / 4
    """Of a worker's memory, for the partitions that its threads are working on."""
    MOST_SPLITS = 8
    UNSPILLED_PER_THREAD = 2
    COLUMN_BYTES = 56
    """Per row of a running partition."""


class Sampled:
    """Any method whose vectors have a row per sample."""

    START_SECONDS = 0.1
    ROW_BYTES, FEATURE_BYTES = 120, 12
    SCRATCH_ROW_BYTES = 56
    """Besides the point and its modes."""
    BASIS_BLOCKS = (6, 5, 4, 3)
    BASIS_SHARE = 1 / 2
    """Of the budget. The longest basis that stays within it in float64 is taken."""
    COPIES_PER_BASIS_BLOCK, WORKING_BLOCKS, BLOCKS_WITHOUT_BASIS = 3, 3, 6


class Blocks:
    CUT_MARGIN = 1e3
    """Entries count down to tol / (this × √samples)."""
    FLOAT32_TOL = 3e-5
    ENTRY_SECONDS, ENTRY_FEATURE_SECONDS = 0.35e-9, 1e-9 / 45
    """To make one, in float32."""
    ENTRY_COLUMN_SECONDS, ROW_COLUMN_SECONDS = 0.06e-9, 3e-8
    SINKHORN_ENTRY_SECONDS = 0.25e-9
    SINKHORN_PRODUCTS_PER_DIGIT, LANCZOS_PRODUCTS_PER_DIGIT = 1.5, 1.5
    ROW_SECONDS, ROW_FEATURE_SECONDS = 2e-6, 3e-8
    """To sort the samples and deliver their rows."""
    FEW_FEATURES = 8
    """With no more, making a float32 entry again is as quick as keeping it."""
    KEEPING_SECONDS, KEPT_ENTRY_BYTES = 2e-9, 12
    ALWAYS_KEPT_BYTES = 2e8
    """What any machine can spare."""


class Landmarks:
    START_SECONDS = 0.3
    RANKS_TRIED = 2.5
    """Their work, as a multiple of a typical rank's."""
    TYPICAL_RANK = 70
    FILLED_RADIUS, LEAST_PATCH_TILES = 0.8, 3
    """Of the largest radius of a patch; and its least size."""
    NEAR_PATCHES = 40
    ENTRY_SECONDS, ENTRY_FEATURE_SECONDS = 1.2e-9, 1e-9 / 22
    MAKINGS = 16
    """Of each entry, in the course of one rank."""
    ENTRY_COLUMN_SECONDS, ENTRY_RANK_SECONDS, CORE_COLUMN_SECONDS = 5e-10, 2e-10, 3e-9
    ROW_SECONDS = 2e-6
    PIVOT_FEATURE_SECONDS, LEAST_PIVOT_ENTRIES = 1e-9, 1e6
    CORE_ENTRY_BYTES, LEAST_KEPT_BYTES, KEPT_SHARE = 64, 1e8, 1 / 8
    PRODUCTS_IN_EXACT_FIT = 50
    SHARE_BEFORE_GIVING_UP = 1 / 2
    RESIDUAL_PER_SQUARED_TOL, FIRST_RESIDUALS = 100, (1e-10, 1e-2)
    """Rates err by about a fortieth of the square root of what the landmarks leave unexplained."""
    LEAST_TOL = 1e-6
    PILOT_PATCHES, PILOT_ROWS, PILOT_RANK_SHARE = 2, 1200, 0.6


class Adaptive:
    ROW_SECONDS, ROW_FEATURE_SECONDS, ROW_COLUMN_SECONDS = 2.5e-5, 3e-7, 1e-6
    PRODUCTS_IN_FIT = 20
    NEIGHBOR_BYTES = 24
    SEARCH_NEIGHBOR_BYTES, SEARCH_COPIES = 70, 2.5


class Sparse:
    ENTRY_SECONDS, ENTRY_COLUMN_SECONDS = 8e-8, 2e-10
    PRODUCTS = 50
    ENTRY_BYTES = 45


class Grid:
    START_SECONDS = 0.05
    SITE_FILLING = 0.6
    """Of a box that holds samples."""
    TAP_COLUMN_SECONDS, SITE_COLUMN_PAIR_SECONDS = 1.2e-9, 9e-9
    """Per digit."""
    BUILDING_SECONDS = 1e-6
    """Per node or site, and axis."""
    ROW_SECONDS, ROW_MODE_SECONDS = 6e-8, 1e-8
    ROW_NODE_SECONDS, ROW_NODE_MODE_SECONDS = 5e-10, 1e-10
    """For each of the nodes from which a sample is interpolated."""
    NODE_BYTES, NODE_MODE_BYTES = 500, 24
    SITE_BYTES, SITE_COLUMN_BYTES = 600, 128
    ROW_BYTES, ROW_FEATURE_BYTES, ROW_MODE_BYTES = 200, 40, 24
    """In a piece that is being passed over."""
    REFINED_NODES, REFINED_SITES = 2, 1.3
    """Growth along each axis, when an audit that misses halves the spacing."""
    SPREAD_RANGE = (1e-3, 10)
    """Of the scale of the boxes' rates, over the mean rate of a box that was hit once."""
