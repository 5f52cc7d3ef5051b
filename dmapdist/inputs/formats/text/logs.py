"""What simulation programs write as they run: rows of numbers, under headers that come again and may change."""

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.formats.request import Opened, Request
from dmapdist.inputs.formats.tables import HEAD_ROWS, read_table
from dmapdist.inputs.formats.text.lines import text_blocks
from dmapdist.inputs.matching import listed
from dmapdist.inputs.views import keep_ranges
from dmapdist.progress import log
from dmapdist.storage.locations import Location

_COMPARED_LINES = 20


class Log:
    """One file. A subclass reads its program's headers."""

    HEADER: ClassVar[str]
    """A pattern for one line of a header. A run that is killed in mid-line leaves its restart's on the same line."""

    def __init__(self, location: Location, request: Request) -> None:
        self.location, self.request = location, request
        self.fields: list[str] = []
        self.clock, self.time_units = "time", ""
        self._restarts: list[int] = []

    def read_header(self, line: str) -> None:
        raise NotImplementedError

    def name_fields(self, first_row: str) -> list[str]:
        """Of the rows that follow the latest header."""
        raise NotImplementedError

    def as_numbers(self, text: str) -> str:
        return text

    def column(self, table: Array, name: str) -> Array:
        if name not in self.fields:
            raise InputError(f"After a later header, {self.request.name} no longer has the field {name!r}.")
        return table[:, self.fields.index(name)].copy()

    def derived(self) -> list[str]:
        """Fields that ``column`` works out from others."""
        return []

    def biases(self) -> list[str]:
        return []

    def coordinates(self, free: list[str]) -> list[str] | None:
        """The default features among the fields that have no other use. None chooses as in any table."""
        return None

    def period(self, name: str) -> float | None:
        return None

    def restarts(self, time: Array) -> Array:
        """The rows at which the run may have been started again."""
        return np.array(self._restarts, int)

    def read(self) -> Opened:
        request, first = self.request, next(self._tables(), None)
        if first is None:
            raise InputError(f"There are no rows in {request.name}.")
        head = pd.DataFrame(first[:HEAD_ROWS], columns=self.fields)
        head = head.assign(**{name: self.column(first[:HEAD_ROWS], name) for name in self.derived()})
        if not request.weights and (biases := self.biases()):
            if request.biased:
                request = replace(request, weights=tuple(biases))
            elif not request.like:
                log.warning(
                    "%s has the bias %s, which is not used. To undo it, give kt= (--kt).", request.name, listed(biases)
                )
        request = replace(request, labels=(*request.labels, *[self.clock] * (self.clock in self.fields)))
        free = [name for name in self.fields if name not in (*request.labels, *request.weights)]
        columns = (
            [part for name in request.columns for part in self._parts(name)]
            if request.columns
            else self.coordinates(free)
        )
        if columns == []:
            raise InputError(f"{request.name} has no collective variables, only {listed(self.fields)}.")
        opened = self._in_order(read_table(head, self._batches, replace(request, columns=tuple(columns or ()) or None)))
        period = tuple(self.period(name) for name in opened.points.feature_labels["feature"].values)
        return replace(
            opened, points=replace(opened.points, period=period if any(period) else None), biases=request.weights
        )

    def _parts(self, name: str) -> list[str]:
        """A vector's name stands for its elements."""
        elements = [field for field in self.fields if re.fullmatch(rf"{re.escape(name)}(\.\d+)+", field)]
        return [name] if name in self.fields else elements or [name]

    def _in_order(self, opened: Opened) -> Opened:
        points, named = opened.points, dict(opened.named)
        if self.clock not in named:
            return opened
        starts, stops = _not_superseded(named[self.clock], self.restarts(named[self.clock]))
        if superseded := points.count - int(np.sum(stops - starts)):
            log.info("Dropping %d rows of %s that a restart wrote again.", superseded, self.request.name)
            named = {name: keep_ranges(column, starts, stops) for name, column in named.items()}
            points = replace(points, values=keep_ranges(points.values, starts, stops))
        labels = {name: xr.Variable("sample", named[name]) for name in points.sample_labels}
        labels[self.clock].attrs = {"units": self.time_units} if self.time_units else {}
        labels.setdefault("time", labels[self.clock])
        return Opened(replace(points, sample_labels=labels), named)

    def _batches(self, columns: list[str]) -> Iterator[Mapping[str, Array]]:
        return ({name: self.column(table, name) for name in columns} for table in self._tables())

    def _tables(self) -> Iterator[Array]:
        """Blocks of rows. ``fields`` names the columns of the latest."""
        self._restarts, count, number, fresh = [], 0, 1, True
        for block in text_blocks(self.location, self.request):
            parts = re.split(rf"({self.HEADER}[^\n]*\n?)", block) if any(mark in block for mark in "#@&") else [block]
            for header, part in zip(itertools.cycle([False, True]), parts):
                if header:
                    self.read_header(part.strip())
                    fresh = True
                elif row := re.search(r"^[ \t]*[^#\s].*", part, re.MULTILINE):
                    if fresh:
                        self.fields, fresh = self.name_fields(row[0]), False
                        self._restarts.append(count)
                    if len(table := self._parse(part, number)):
                        count += len(table)
                        yield table
                number += part.count("\n")

    def _parse(self, text: str, number: int) -> Array:
        lines, width = self.as_numbers(text).split("\n"), len(self.fields)
        if _words(lines[-1]) and not _is_whole(lines, width):
            log.warning("Line %d of %s was cut short, and is left out.", number + len(lines) - 1, self.request.name)
            lines.pop()
        if not any(map(_words, lines)):
            return np.empty((0, width))
        with suppress(ValueError):
            table = np.loadtxt(lines, ndmin=2)
            if table.shape[1] == width:
                return table
        offset = next(i for i, line in enumerate(lines) if not _is_row(line, width))
        raise InputError(
            f"Line {number + offset:,} of {self.request.name} is not {width} numbers: {lines[offset][:80]!r}."
        )


def is_plain_text(request: Request) -> bool:
    """Whoever describes a file's layout wants it read as a table."""
    return request.is_file and not {"delimiter", "header"} & set(request.options)


def _words(line: str) -> list[str]:
    return line.partition("#")[0].split()


def _is_row(line: str, width: int) -> bool:
    try:
        return not _words(line) or np.loadtxt([line], ndmin=1).size == width
    except ValueError:
        return False


def _is_whole(lines: list[str], width: int) -> bool:
    """A last line without its end is whole only if its last number is as long after the point as all before it."""
    rows = [words for words in map(_words, lines[-_COMPARED_LINES:]) if words]
    endings = {len(words[-1].partition(".")[2]) for words in rows}
    return len(rows) > 1 and len(rows[-1]) == width and len(endings) == 1 and endings != {0}


def _not_superseded(time: Array, restarts: Array) -> tuple[Array, Array]:
    """A run that resumes from a checkpoint writes again what came after it. One that starts over is a new run."""
    edges = [0, *(int(row) for row in np.unique(restarts) if 0 < row < len(time) and time[row] <= time[row - 1])]
    kept: list[list[int]] = []
    run_start = 0
    for start, stop in itertools.pairwise([*edges, len(time)]):
        if time[start] <= time[run_start]:
            run_start = start
        for earlier in reversed(kept):
            if earlier[0] < run_start:
                break
            earlier[1] = earlier[0] + int(np.searchsorted(time[earlier[0] : earlier[1]], time[start]))
            if earlier[0] < earlier[1]:
                break
        kept.append([start, stop])
    starts, stops = np.array([pair for pair in kept if pair[0] < pair[1]]).T
    return starts, stops
