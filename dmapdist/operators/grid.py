"""The Gaussian kernel on a sparse lattice: the *grid* method, for up to three dimensions.

Samples are spread onto fine *nodes*, whose signed weights then stand in for them. The kernel is the
half-width kernel convolved with itself, so G = A Aᵀ, where A evaluates that kernel between the nodes and
a coarser lattice of *sites*. Nothing here depends on the number of samples.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.blockwise import scale_rows
from dmapdist.native.lattice.bricks import (
    BEHIND,
    ORDER,
    Bricks,
    Field,
    Lattice,
    label_rows,
    lagrange_weights,
    make_field,
    touched_nodes,
)
from dmapdist.native.lattice.transfer import Transfer, build_transfer, by_panels, cover
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.operators.coarse import make_groups
from dmapdist.resources import Resources
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.runtime.threads import Threads
from dmapdist.solvers.accuracy import ROUNDING
from dmapdist.solvers.space import Product

GRID_DIMENSIONS = 3
# Node spacing in units of √ε at an accuracy of 1e-4. Few dimensions make nodes cheap, so they get more margin.
_SPACING = {1: 0.1, 2: 0.17, 3: 0.3}
_SITES_PER_GROUP = 3
# In units of √ε. An entry of 1e-13 passes through the sites midway, at 3.9, and through those 1.5 further on.
_FAINT_CUT = 5.4
FAINT_GAP = 1e-6
"""Below this, a gap needs ``keeps_faint``."""


@dataclass(frozen=True)
class Resolution:
    """How finely the kernel is discretised."""

    kernel: Gaussian
    axes: tuple[int, ...]
    """The features that vary."""
    accuracy: float
    """The relative error aimed at, for typical data."""
    keeps_faint: bool = False
    """Entries down to rounding are kept, because a slow rate may rest on them."""

    @property
    def width(self) -> float:
        return math.sqrt(self.kernel.epsilon)

    @property
    def lattice(self) -> Lattice:
        spacing = _SPACING[len(self.axes)] * min(self.accuracy / 1e-4, 5) ** (1 / ORDER) * self.width
        return Lattice(spacing, self.axes, tuple(self.kernel.period[list(self.axes)].tolist()))

    @property
    def site_spacing(self) -> float:
        """The trapezoid rule's relative error is 2 exp(−π²ε / 2H²) per axis."""
        return self.width * math.pi / math.sqrt(2 * math.log(20 * len(self.axes) / self.accuracy))

    @property
    def cut(self) -> float:
        """Where the half-width kernel exp(−r²/ε) ends."""
        return self.width * max(math.sqrt(math.log(1e4 / self.accuracy)), _FAINT_CUT * self.keeps_faint)

    def site_steps(self) -> Array:
        """Per lattice axis: a whole number of them must make up a period."""
        steps = [
            period / math.ceil(period / self.site_spacing) if period else self.site_spacing
            for period in self.lattice.period
        ]
        return np.array(steps)


class Factor(NamedTuple):
    """A, from sites to nodes."""

    transfer: Transfer
    slopes: list[Array]
    """For each step of the transfer, its taps' derivatives by the node's position."""

    def to_sites(self, on_nodes: Array) -> Array:
        return by_panels(self.transfer.forward, on_nodes)

    def to_nodes(self, on_sites: Array) -> Array:
        return by_panels(self.transfer.backward, on_sites)

    def slope_at_nodes(self, on_sites: Array, axis: int) -> Array:
        """The derivative of ``to_nodes`` along one of the lattice's axes."""
        steps, step = list(self.transfer.steps), len(self.slopes) - 1 - axis
        steps[step] = steps[step]._replace(taps=self.slopes[step])
        return by_panels(self.transfer._replace(steps=steps).backward, on_sites)

    def kernel(self, on_nodes: Array) -> Array:
        """G times a block."""
        return by_panels(lambda panel: self.transfer.backward(self.transfer.forward(panel)), on_nodes)

    def weighted_gram(self, diagonal: Array, on_sites: Array) -> Array:
        """Aᵀ diag(diagonal) A times a block."""

        def apply(panel: Array) -> Array:
            return self.transfer.forward(scale_rows(self.transfer.backward(panel), diagonal))

        return by_panels(apply, on_sites)

    def lift(self, on_sites: Array) -> Array:
        """A factor that passes through strays has further sites. This one has none."""
        return on_sites

    def precondition(self, on_sites: Product) -> Product:
        return on_sites


class Grid(NamedTuple):
    resolution: Resolution
    keys: Array
    slots: Array
    heaviest: Array
    coordinates: Array
    """Of the nodes, with wide empty stretches of open axes closed up."""
    weights: Array
    """One column, in the units of the samples' own weights."""
    factor: Factor

    def field(self, values: Array) -> Field:
        return make_field(self.resolution.lattice, self.keys, self.slots, values)

    def node_weights(self, bricks: Bricks | None) -> Array:
        """What some of the samples, or the same samples with other weights, put on the nodes."""
        assert bricks
        slots = self.slots[label_rows(bricks.keys, known=self.keys)[0]]
        return np.bincount(slots.ravel(), bricks.weights[:, : slots.shape[1]].ravel(), len(self.weights))[:, None]


def varying_axes(bounds: Array, epsilon: float) -> tuple[int, ...]:
    """The features between these bounds that the kernel can see, and at least the widest."""
    ranges = bounds[1] - bounds[0]
    return tuple(
        np.flatnonzero((ranges > unseen_range(epsilon)) | (np.arange(len(ranges)) == ranges.argmax())).tolist()
    )


def unseen_range(epsilon: float) -> float:
    """A feature that varies by less than this changes no entry beyond rounding."""
    return math.sqrt(2 * ROUNDING * epsilon)


def build_grid(resolution: Resolution, bricks: Bricks) -> Grid:
    lattice = resolution.lattice
    touched = touched_nodes(lattice, bricks.occupied)
    origins = _close_gaps(resolution, bricks.keys) << lattice.bits
    brick, *local = np.nonzero(touched)
    coordinates = origins[brick] + np.stack(local, axis=1) - BEHIND * (lattice.bits > 0)
    nodes, coordinates = cover(coordinates, 2, coordinates[:, 2], 1)
    touched = touched.reshape(len(touched), -1)
    slots = np.zeros(touched.shape, np.int32)
    slots[touched] = nodes
    weights = np.bincount(nodes, bricks.weights[:, : touched.shape[1]][touched])[:, None]
    factor = _build_factor(resolution, coordinates, lattice.spacing, resolution.cut)
    return Grid(resolution, bricks.keys, slots, bricks.heaviest, coordinates, weights, factor)


def coarsen(grid: Grid, weights: Array, ratio: float) -> tuple[Factor, Array]:
    """The same measure on nodes ``ratio`` times as far apart, with a shorter kernel: a second opinion."""

    def stencil(coordinates: Array) -> tuple[Array, Array]:
        cells = np.floor(coordinates / ratio)
        return cells.astype(np.int64) - BEHIND, lagrange_weights(coordinates / ratio - cells)

    resolution = grid.resolution
    transfer = build_transfer(grid.coordinates, dict.fromkeys(range(3 - len(resolution.axes), 3), stencil))
    cut = math.sqrt(resolution.cut**2 - resolution.kernel.epsilon)
    factor = _build_factor(resolution, transfer.coordinates, ratio * resolution.lattice.spacing, cut)
    return factor, by_panels(transfer.forward, weights)


def group_sites(resolution: Resolution, factor: Factor, stationary: Array) -> tuple[Partitioned, Parts, Gaussian]:
    """For a coarse model: the sites as samples with this law, grouped in one partition here, and their kernel."""
    sites = factor.transfer.coordinates
    positions = sites[:, 3 - len(resolution.axes) :] * resolution.site_steps()
    weights, labels = np.where(stationary > 1e-30, stationary, 0), label_rows(sites // _SITES_PER_GROUP)[0]
    groups = make_groups(positions, weights, labels, 2 * resolution.width)
    kernel = resolution.kernel._replace(period=np.array(resolution.lattice.period))
    return Partitioned(_Here(), 1), Parts([groups]), kernel


class _Here(Threads):
    """Runs tasks inside the calling one. It holds nothing, so what refers to it can move between workers."""

    def __init__(self) -> None:
        super().__init__(Resources(max_workers=1))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Here, ()


def site_taps(resolution: Resolution, step: float, places: Array, cut: float) -> tuple[Array, Array, Array]:
    """Along one axis: the first site near each place, the half-width kernel at it and the next, and their offsets."""
    kernel, length = resolution.kernel, math.ceil(2 * cut / step)
    starts = np.ceil(places / step - length / 2)
    offsets = (starts[:, None] + np.arange(length)) * step - places[:, None]
    # A constant periodic feature still multiplies the kernel by the sum over its images.
    constant = kernel._replace(period=np.delete(kernel.period, resolution.axes)).diagonal
    scale = math.sqrt(step / math.sqrt(math.pi * kernel.epsilon / 2) * constant ** (1 / len(resolution.axes)))
    return starts.astype(np.int64), scale * np.exp(-(offsets**2) / kernel.epsilon), offsets


def _close_gaps(resolution: Resolution, keys: Array) -> Array:
    """Brick coordinates made small, by shrinking gaps that no kernel can cross."""
    lattice, keys = resolution.lattice, keys.copy()
    for axis, period in enumerate(lattice.period, 3 - len(lattice.axes)):
        if not period:
            widest = (
                math.ceil(
                    (2 * (resolution.cut + resolution.width) / lattice.spacing + 3 * ORDER) / 2 ** lattice.bits[axis]
                )
                + 1
            )
            values, index = np.unique(keys[:, axis], return_inverse=True)
            keys[:, axis] = np.append(0, np.cumsum(np.minimum(np.diff(values), widest)))[index]
    return keys


def _build_factor(resolution: Resolution, coordinates: Array, spacing: float, cut: float) -> Factor:
    kernel, steps, first_axis = resolution.kernel, resolution.site_steps(), 3 - len(resolution.axes)
    slopes = []

    def stencil(step: float, nodes: Array) -> tuple[Array, Array]:
        starts, taps, offsets = site_taps(resolution, step, nodes * spacing, cut)
        slopes.append(2 * offsets / kernel.epsilon * taps)
        return starts, taps

    transfer = build_transfer(
        coordinates, {axis: partial(stencil, step) for axis, step in enumerate(steps, first_axis)}
    )
    # Both ends of an entry pass through a site, so one this weakly tied to every node is negligible.
    needed = transfer.forward(np.ones((len(coordinates), 1)))[:, 0] > math.exp(-0.6 * cut**2 / kernel.epsilon)
    sites = transfer.coordinates[needed]
    for axis, (period, step) in enumerate(zip(resolution.lattice.period, steps, strict=True), first_axis):
        if period:
            sites[:, axis] %= round(period / step)
    labels = np.full(len(needed), -1)
    labels[needed], sites = label_rows(sites)
    return Factor(transfer.onto(labels, sites), slopes)
