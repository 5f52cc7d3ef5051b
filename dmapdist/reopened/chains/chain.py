"""The Markov chain of a result, in whichever form is cheapest to apply."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.operators.blocks import build_blocks
from dmapdist.operators.bypass import gaussian_border, graph_border
from dmapdist.reopened.answers import Answer
from dmapdist.reopened.chains.on_samples import SampleChain
from dmapdist.reopened.chains.on_sites import LatticeChain
from dmapdist.reopened.chains.spectral import Spectral
from dmapdist.reopened.on_lattice import open_lattice
from dmapdist.reopened.session import Session
from dmapdist.reopened.smoothing import Smoothed, tile_kernel
from dmapdist.reopened.stepping import Stepper
from dmapdist.runtime.tables import Derived, Stored, Table

_SMALLEST_GAP_FOR_FLOAT32 = 1e-5


class Chain(Protocol):
    """Its answers are NaN at samples without weight that it does not reach. ``deliver`` fills those in."""

    most_columns: float

    def apply(self, spectral: Spectral, values: Table, width: int) -> Stored:
        """f(P) times ``values``."""

    def absorb(self, free: Table, source: Table, gap: float) -> Stored:
        """The z that solves z = P(free × z + source), for a column ``free`` of zeros and ones.

        The free strays are eliminated first: an iteration would not see the error at those that are seldom left.
        """


def open_chain(session: Session, exact: bool = False) -> Chain:
    """``exact`` is for functions that magnify the finest modes, which a lattice and float32 blur."""
    fitted = session.fitted
    session.require_whole()
    if fitted.gaussian is None:
        built = fitted.kernel.build(session.samples, fitted.epsilon)
        return SampleChain(session, built.layout, built.graph, partial(graph_border, built.graph))
    if not exact and (lattice := open_lattice(session)):
        return LatticeChain(lattice)
    gap = max(1 - fitted.eigenvalues.max(), 1e-12)
    kernel = tile_kernel(session, fitted.tol / 10)
    if exact or gap < _SMALLEST_GAP_FOR_FLOAT32:
        kernel = kernel._replace(precision=1e-13)
    kernel = kernel._replace(floor=kernel.floor * (1e-8 if exact else 10 * min(gap, 0.1)))
    layout, spare = session.samples.sort(), max(session.runner.memory / 3 - session.held_bytes, 0)
    product, border = (
        build_blocks(layout.space, layout.tiles, kernel, spare),
        partial(gaussian_border, layout.space, layout.tiles, kernel),
    )
    return SampleChain(session, layout, product, border, kernel)


def deliver(
    session: Session,
    answer: Answer,
    pieces: list[slice],
    values: Table,
    columns: slice,
    make: Callable[[slice, Array, Array], Rows],
    before: Callable[[], Table] | None = None,
) -> None:
    """Replace NaN rows by one step of the chain, on the values or on those that ``before`` gives.

    ``make`` gets a piece, its values, and which rows were replaced.
    """
    width = columns.stop - columns.start
    if not session.fitted.kernel.has_points or not session.total(_count_missing, values, width=width):
        answer.put(partial(_patched, make, values), [(piece, piece, None) for piece in pieces], columns)
        return
    missing = Derived(_missing_points, values, session.table("points"))
    for wave in Stepper(session, 0).step(before() if before else values, width, missing, pieces):
        answer.put(partial(_patched, make, values), [(piece, piece, state) for piece, state in wave], columns)


def _count_missing(values: Array) -> Array:
    return np.isnan(values[:, 0]).sum()


def _missing_points(values: Array, points: Array) -> Array:
    return points[np.isnan(values[:, 0])]


def _patched(make: Callable[[slice, Array, Array], Rows], values: Table, piece: slice, patch: Smoothed | None) -> Rows:
    block = values[piece]
    missing = np.isnan(block[:, 0])
    if patch is not None:
        block = block.copy()
        block[missing] = patch.values
    return make(piece, block, missing)
