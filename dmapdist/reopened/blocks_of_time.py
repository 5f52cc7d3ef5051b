"""Standard errors without refitting: leave out one block of consecutive rows at a time.

Blocks ignore where trajectories end. One that holds many short trajectories, or independent samples, is
independent of the next. Where a trajectory remembers more than a block, the covariances of neighbours are added.
Umbrella windows are not a series: there a block is the same part of every window, and leaving it out also changes
the windows' weights.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.inputs.biases.umbrella import BLOCK_LABEL, BLOCKS
from dmapdist.reopened.session import Session
from dmapdist.runtime.tables import Derived, Table, runs_of

_LONGEST_MEMORY = BLOCKS // 4


class Estimate(NamedTuple):
    value: Array
    stderr: Array


class BlockSums(NamedTuple):
    whole: Array
    without: Array
    """(block, ...): the sums over all other blocks, scaled up to as many rows as the whole has."""

    def jackknife(self, estimate: Callable[[Array], Array]) -> Estimate:
        """A smooth function of the sums. Its error is NaN where it is not finite without some block."""
        value = np.asarray(estimate(self.whole))
        with np.errstate(all="ignore"):
            return Estimate(value, standard_error(np.array([estimate(sums) for sums in self.without])))


@dataclass(frozen=True)
class Ahead:
    """A table's rows ``lag`` later, for sums over pairs. Past the last of ``count`` rows it holds ``fill``."""

    table: Table
    lag: int
    count: int
    fill: float = 0.0

    def __getitem__(self, rows: slice) -> Array:
        start, stop = (min(row + self.lag, self.count) for row in (rows.start, rows.stop))
        found = self.table[start:stop]
        missing = rows.stop - rows.start - len(found)
        return np.pad(found, ((0, missing), (0, 0)), constant_values=self.fill) if missing else found


def block_sums(session: Session, terms: Callable[..., Array], *tables: Table, width: int = 1) -> BlockSums:
    """``session.total``, with and without each block. ``terms`` sums over the rows that it is given."""
    result, count = session.fitted.result, session.fitted.count
    if BLOCK_LABEL in result.coords:
        factors = np.exp(-np.array(json.loads(result[BLOCK_LABEL].attrs["shifts"])))
        return _labelled_sums(session, terms, tables, width, session.table(BLOCK_LABEL), factors)
    if "fit_row" in result and session.total(_count_reversals, rows := session.table("fit_row")):
        labels = Derived(partial(_block_of, max(session.each(np.max, rows)) + 1), rows)
        return _labelled_sums(session, terms, tables, width, labels, np.ones((1, BLOCKS)))
    blocks = min(BLOCKS, count)
    edges = np.arange(blocks + 1) * count // blocks
    calls = [(terms, tables, edges, run) for run in runs_of(session.pieces(width), session.runner.threads)]
    found = session.runner.run(_sum_by_block, calls)
    sums = np.zeros((blocks, *next(iter(found[0].values())).shape))
    for part in found:
        for block, total in part.items():
            sums[block] += total
    whole = sums.sum(axis=0)
    return BlockSums(whole, (whole - sums) * (blocks / max(blocks - 1, 1)))


def standard_error(replicates: Array) -> Array:
    """From an estimate without each block in turn, along the first axis."""
    blocks = len(replicates)
    deviations = replicates - replicates.mean(axis=0)
    squares = np.square(deviations).sum(axis=0)
    total, lags, correlated = squares, np.ones(squares.shape), np.ones(squares.shape, bool)
    for lag in range(1, min(_LONGEST_MEMORY, blocks // 4) + 1):
        products = (deviations[lag:] * deviations[:-lag]).sum(axis=0)
        # Covariances count until the first that chance explains.
        correlated &= products > squares / (2 * np.sqrt(blocks))
        total, lags = total + 2 * products * correlated, lags + 2 * correlated
    # Deviations from the blocks' own mean lack the share lags / blocks of their variance.
    return np.sqrt(total / (1 - lags / blocks)) * (blocks - 1) / blocks


def _sum_by_block(
    terms: Callable[..., Array], tables: tuple[Table, ...], edges: Array, pieces: list[slice]
) -> dict[int, Array]:
    sums: dict[int, Array] = {}
    for piece in pieces:
        columns = [table[piece] for table in tables]
        for block, (start, stop) in enumerate(pairwise(np.clip(edges, piece.start, piece.stop) - piece.start)):
            if start < stop:
                total = np.asarray(terms(*(column[start:stop] for column in columns)))
                sums[block] = sums[block] + total if block in sums else total
    return sums


def _count_reversals(rows: Array) -> Array:
    return np.array(np.count_nonzero(rows[1:] < rows[:-1]))


def _block_of(count: float, rows: Array) -> Array:
    return rows * BLOCKS // count


def _labelled_sums(
    session: Session, terms: Callable[..., Array], tables: tuple[Table, ...], width: int, labels: Table, factors: Array
) -> BlockSums:
    """For rows in any order, labelled window × BLOCKS + block. ``factors`` reweigh each window without each block."""
    sums = session.total(partial(_sum_by_window, terms, factors), labels, *tables, width=width)
    return BlockSums(sums[0], sums[1:] * (BLOCKS / (BLOCKS - 1)))


def _sum_by_window(terms: Callable[..., Array], factors: Array, labels: Array, *columns: Array) -> Array:
    """The sums, and then those without each block."""
    order, total = np.argsort(labels[:, 0], kind="stable"), np.zeros(())
    for rows in np.split(order, 1 + np.flatnonzero(np.diff(labels[order, 0]))):
        window, block = divmod(int(labels[rows[0], 0]), BLOCKS)
        kept = np.append(1, factors[window] * (np.arange(BLOCKS) != block))
        total = total + np.multiply.outer(kept, terms(*(column[rows] for column in columns)))
    return total
