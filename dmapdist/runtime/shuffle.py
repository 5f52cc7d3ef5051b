"""Sort samples into compact partitions, through scratch files.

It takes two passes and a number of tasks linear in the data: a writer sorts its rows by
destination into one file, and a reader collects its range of every file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.inputs.points import Points
from dmapdist.native.periodic import wrap
from dmapdist.native.tiles.tiling import sort_into_tiles
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.runtime.runner import Runner
from dmapdist.storage.scratch import Scratch

Arrange = Callable[[Array, Array], tuple[Array, Any]]
"""From a partition's points and weights to the order of its rows and the form in which it keeps them."""


class Split(NamedTuple):
    """A node of the tree that sends each point to a partition. A leaf is None."""

    direction: Array
    threshold: float
    below: "Split | None"
    above: "Split | None"


@dataclass(frozen=True)
class Mailboxes:
    """Files of records grouped by destination."""

    scratch: Scratch
    name: str
    dtype: np.dtype

    def post(self, sender: int, records: Array, destinations: Array, count: int) -> Array:
        """Returns where each destination's records start, and where the last end."""
        order = np.argsort(destinations.astype(np.min_scalar_type(count)), kind="stable")
        self.scratch.write(f"{self.name}-{sender}", records.take(order))
        return np.append(0, np.cumsum(np.bincount(destinations, minlength=count)))

    def fetch(self, ranges: Array) -> Array:
        """``ranges`` has one destination's (start, stop) for each sender."""
        files = [self.scratch.read(f"{self.name}-{sender}", self.dtype, *span) for sender, span in enumerate(ranges)]
        return np.concatenate(files)


@dataclass(frozen=True)
class Layout:
    """Samples in compact partitions and tiles."""

    space: Partitioned
    tiles: Parts
    rows: Parts
    """Each sample's row in the input."""
    weights: Parts
    """One column, as given."""


def plan_splits(sample: Array, counts: Array, partitions: int) -> Split | None:
    """A tree whose leaves hold equal shares of a sample, cut across its longest directions."""
    if partitions == 1 or len(sample) < 2:
        return None
    centred = sample[:: max(1, len(sample) // 2048)]
    centred = centred - np.median(centred, axis=0)
    # Unit rows, so that an outlier does not choose the direction.
    centred /= np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-300)
    direction = np.random.default_rng(0).normal(size=(sample.shape[1],))
    for _ in range(8):
        direction = centred.T @ (centred @ direction)
        direction /= np.linalg.norm(direction) or 1.0
    keys = sample @ direction
    threshold = float(np.quantile(keys, partitions // 2 / partitions, weights=counts, method="inverted_cdf"))
    below = keys <= threshold
    # Between two keys, so that rounding cannot send copies of a point different ways.
    threshold = (threshold + keys[~below].min()) / 2 if not below.all() else np.inf
    return Split(
        direction,
        threshold,
        plan_splits(sample[below], counts[below], partitions // 2),
        plan_splits(sample[~below], counts[~below], partitions - partitions // 2),
    )


def sort_samples(
    runner: Runner,
    scratch: Scratch,
    points: Points,
    period: Array,
    splits: Split | None,
    arrange: Arrange | None = None,
) -> Layout:
    """By default each partition is arranged in ``Tiles``."""
    dtype = np.dtype([("row", np.int64), ("weight", np.float64), ("point", points.dtype, (points.features,))])
    boxes = Mailboxes(scratch, "sorted", dtype)
    with stage("sort") as progress:
        pieces = points.pieces(runner.threads)
        calls = [(boxes, number, points, piece, period, splits) for number, piece in enumerate(pieces)]
        offsets = np.array(runner.run(_post_piece, calls, progress))
        ranges = [offsets[:, leaf : leaf + 2] for leaf in range(offsets.shape[1] - 1)]
        ranges = [spans for spans in ranges if np.diff(spans).any()]
        space = Partitioned(runner, len(ranges))
        loaded = space.map(_load_partition, boxes, Parts(ranges), period, arrange)
        layout = Layout(space, *(space.map(getitem, loaded, index) for index in range(3)))
        progress.status = f"{sum(space.collect(len, layout.rows)):,} samples in {space.count} partition(s)"
    return layout


def _route(split: Split | None, points: Array) -> tuple[Array, int]:
    """Each point's leaf, and the number of leaves."""
    leaves = np.zeros(len(points), np.int64)
    if split is None:
        return leaves, 1
    below = points @ split.direction <= split.threshold
    leaves[below], first = _route(split.below, points.compress(below, axis=0))
    above, second = _route(split.above, points.compress(~below, axis=0))
    leaves[~below] = first + above
    return leaves, first + second


def _post_piece(
    boxes: Mailboxes, number: int, points: Points, piece: slice, period: Array, splits: Split | None
) -> Array:
    records = np.empty(piece.stop - piece.start, boxes.dtype)
    records["point"], records["weight"] = points.read(piece)
    records["row"] = np.arange(piece.start, piece.stop)
    return boxes.post(number, records, *_route(splits, wrap(records["point"], period)))


def _load_partition(boxes: Mailboxes, ranges: Array, period: Array, arrange: Arrange | None) -> tuple:
    records = boxes.fetch(ranges)
    points, rows, weights = (records[name].copy() for name in ("point", "row", "weight"))
    del records
    order, tiles = arrange(points, weights) if arrange else sort_into_tiles(wrap(points, period))
    return tiles, rows[order], weights[order, None]
