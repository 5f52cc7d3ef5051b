"""What one call of an analysis function works with: workers, scratch space, and the result's rows."""

import math
import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import dask.array
import distributed
import numpy as np
import scipy.sparse
import xarray as xr

from dmapdist.arrays import Array, Rows
from dmapdist.errors import InputError
from dmapdist.fit.choice import costs
from dmapdist.inputs.points import Points
from dmapdist.operators.samples import Samples
from dmapdist.reopened.answers import Answer, Destination, Spec, check_replaceable
from dmapdist.reopened.fitted import Fitted, Frame
from dmapdist.resources import Resources
from dmapdist.results.ownership import refuse_own_input
from dmapdist.results.publish import claim_output, publish
from dmapdist.runtime.run import open_run
from dmapdist.runtime.runner import Runner
from dmapdist.runtime.staging import StagedArray
from dmapdist.runtime.tables import Derived, Stored, Table, runs_of, split_rows
from dmapdist.storage.locations import Location
from dmapdist.storage.scratch import Scratch

Output = str | os.PathLike[str] | None
Client = distributed.Client | None
Outcome = TypeVar("Outcome")
_SECONDS_PER_SAMPLE, _BYTES_PER_SAMPLE = 2e-6, 250
_GUIDE_ROWS = 2**14
# Below the weight of one sample in any fit, and above the rounding of their sum.
_WHOLE_WEIGHT = 1e-10


@dataclass(frozen=True)
class Session:
    fitted: Fitted
    runner: Runner
    scratch: Scratch
    destination: Destination | None
    _tables: dict[str, Stored] = field(default_factory=dict)

    @property
    def spare_values(self) -> float:
        """How many float64 values one task may hold at a time, its working copies aside."""
        return self.runner.memory * self.runner.workers / self.runner.threads / 8 / 16

    def pieces(self, width: int = 1, at_least: int | None = None) -> list[slice]:
        """Of the samples, for tasks that hold this many values of each besides its point."""
        chunks = self.fitted.result["weight"].chunks
        # Values may be made from the modes, whose rows are then read whole.
        width = max(width, self.fitted.features, self.fitted.n_modes)
        return split_rows(self.fitted.count, width, at_least or self.runner.threads, chunks[0][0] if chunks else 1)

    def table(self, name: str) -> Stored:
        """One of the result's variables."""
        if name not in self._tables:
            if name not in self.fitted.result:
                raise InputError(f"This needs the variable {name!r}, and the result has none.")
            self._tables[name] = self.share(self.fitted.result[name].data)
        return self._tables[name]

    @property
    def mass(self) -> Table:
        """w u, by which P weighs its columns."""
        return Derived(np.multiply, self.table("weight"), self.table("scaling"))

    @property
    def slowness(self) -> Table | None:
        """How many times ε each sample's step takes, where the kernel's bandwidth varies."""
        return self.fitted.kernel.slowness(self.table, self.fitted.epsilon)

    @property
    def held_bytes(self) -> float:
        """Per worker, for the sorted points and a few columns."""
        return self.fitted.count * (12 * self.fitted.features + _BYTES_PER_SAMPLE) / self.runner.workers

    @cached_property
    def samples(self) -> Samples:
        """From which the kernel builds the fit's operator again."""
        fitted, runner = self.fitted, self.runner
        costs.Cost("blocks", 0, self.held_bytes, 0).require(runner)
        partitions = costs.count_partitions(
            runner, fitted.count * _SECONDS_PER_SAMPLE, 8 * fitted.count * fitted.features
        )
        step = max(fitted.count * max(fitted.features // 256, 1) // _GUIDE_ROWS, 1)
        guide = np.vstack(self.each(partial(_every, step), self.table("points")))
        points = Points(self.table("points"), _Column(self.table("weight")), self.pieces()[0].stop)
        shared = runner, self.scratch, points, fitted.period, fitted.tol
        return Samples(*shared, partitions, guide, np.ones(len(guide)), self.pieces, self.table)

    def require_whole(self, in_order: bool = False) -> None:
        """Refuse a result that has lost samples with weight or, if their order matters, that order."""
        if not math.isclose(total := float(self.total(np.sum, self.table("weight"))), 1, abs_tol=_WHOLE_WEIGHT):
            raise InputError(
                f"These samples hold {total:.6g} of the fit's weight, so they do not make up its operator. "
                "Use the whole result, and select samples from the answer."
            )
        if in_order and "fit_row" in self.fitted.result:
            pieces, rows = self.pieces(), self.table("fit_row")
            if not all(self.runner.run(_is_in_place, [(rows, piece) for piece in pieces])):
                raise InputError(
                    "The result's rows were reordered or selected. Put them back: result.sortby('fit_row')."
                )

    def share(self, array: Any, name: str | None = None) -> Stored:
        """A table that is small to send. What workers cannot read for themselves goes to scratch space."""
        lazy = isinstance(array, dask.array.Array)
        in_memory = isinstance(array, np.ndarray) or scipy.sparse.issparse(array)
        if self.runner.in_process or not (in_memory or (lazy and not array.name.startswith("open_dataset"))):
            return Stored(array, name)
        table = Stored(array)
        pieces = split_rows(*table.shape, self.runner.threads)
        staged = self.new_array(*table.shape, pieces)
        if lazy and not scipy.sparse.issparse(array._meta):
            flat = array.rechunk((staged.step, *array.shape[1:])).reshape(table.shape)
            self.runner.compute(dask.array.store(flat, staged, lock=False, compute=False))  # type: ignore[arg-type]
        else:
            for piece in pieces:
                staged[piece,] = table[piece]
        return Stored(staged, name)

    def new_array(self, count: int, width: int, pieces: list[slice]) -> StagedArray:
        """In scratch space, to be written a piece at a time."""
        return StagedArray(self.scratch, uuid.uuid4().hex[:12], (count, width), np.dtype(np.float64), pieces[0].stop)

    def discard(self, table: Stored) -> None:
        """Free the scratch space of a ``new_array``."""
        for number in range(-(-table.shape[0] // table.array.step)):
            (self.scratch.location / f"{table.array.name}-{number}").remove()

    def each(self, function: Callable[..., Any], *tables: Table, width: int = 1) -> list[Any]:
        """Fetch a small function of each piece of some tables."""
        return self.runner.run(Derived(function, *tables).__getitem__, [(piece,) for piece in self.pieces(width)])

    def total(self, function: Callable[..., Any], *tables: Table, width: int = 1) -> Array:
        """The sum of ``each``, of which only one term per thread is in memory at a time."""
        runs = runs_of(self.pieces(width), self.runner.threads)
        return np.sum(self.runner.run(_add_up, [(Derived(function, *tables), run) for run in runs]), axis=0)

    def answer(self, frame: Frame, pieces: list[slice], specs: dict[str, Spec], batch: int | None = None) -> Answer:
        return Answer(self.runner, self.destination, frame, pieces, specs, batch)

    def deliver(self, name: str, spec: Spec, table: Table, labels: dict[str, xr.Variable]) -> xr.DataArray:
        """An answer of one variable, with a row per sample."""
        pieces = self.pieces()
        answer = self.answer(self.fitted.samples, pieces, {name: spec})
        answer.put(partial(_named_rows, name, table), [(piece, piece) for piece in pieces])
        return answer.finish(labels, {})[name]


def in_session(
    work: Callable[[Session], Outcome],
    fitted: Fitted,
    client: Client,
    resources: Resources | None,
    output: Output = None,
    overwrite: bool = False,
    width: int = 1,
) -> Outcome:
    """Run ``work``, and again from its start if a worker is lost.

    ``width`` is the number of values per sample that may pass through scratch space.
    """
    resources, workspace = resources or Resources(), None
    with ExitStack() as stack:
        if output is not None:
            target = Location.of(output, resources.storage_options)
            workspace = stack.enter_context(claim_output(target))
            check_replaceable(target, overwrite)
            refuse_own_input(target, work)
        size = 8 * fitted.count * (fitted.features + 8 + 4 * min(width, 256))
        run = stack.enter_context(open_run(client, resources, workspace, size))

        def attempt(scratch: Scratch) -> Outcome:
            destination = None
            if workspace:
                draft = workspace.new_draft()
                destination = Destination(target, draft, partial(publish, workspace, draft, target, overwrite))
            return work(Session(fitted, run.runner, scratch, destination))

        return run.execute(attempt)


def _named_rows(name: str, table: Table, piece: slice) -> Rows:
    return {name: table[piece]}


@dataclass(frozen=True)
class _Column:
    """A table of one column, as an array of one dimension."""

    table: Stored
    dtype = np.dtype(np.float64)

    @property
    def shape(self) -> tuple[int]:
        return self.table.shape[:1]

    def __getitem__(self, rows: slice) -> Array:
        return self.table[rows][:, 0]


def _every(step: int, rows: Array) -> Array:
    return rows[::step].copy()


def _is_in_place(rows: Table, piece: slice) -> bool:
    return np.array_equal(rows[piece][:, 0], np.arange(piece.start, piece.stop))


def _add_up(table: Table, pieces: list[slice]) -> Array:
    total = table[pieces[0]]
    for piece in pieces[1:]:
        total = total + table[piece]
    return total
