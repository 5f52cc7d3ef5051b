"""PLUMED's COLVAR files, with their periods, repeated headers and restarts."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.formats.request import TEXT, Format, Opened, Request
from dmapdist.inputs.formats.tables import read_table
from dmapdist.inputs.formats.text.lines import ENCODING, read_head, text_blocks
from dmapdist.inputs.matching import listed
from dmapdist.inputs.views import keep_ranges
from dmapdist.progress import log
from dmapdist.storage.locations import Location

BIAS = re.compile(r"(.*\.)?r?bias")
_BOOKKEEPING = re.compile(r"time|(.*\.)?r?bias|.*\.(rct|zed|neff|nker|work|force2|acc|deltaf.*)", re.IGNORECASE)
_LIMIT = re.compile(r"([+-]?)([\d.]*)\*?pi")


def read_colvar(location: Location, request: Request) -> Opened:
    file = _File(location, request)
    first = next(file.tables(), None)
    if first is None:
        raise InputError(f"There are no rows in {request.name}.")
    head = pd.DataFrame(first[:1], columns=file.fields)
    biases = [name for name in file.fields if BIAS.fullmatch(name)]
    if request.biased and not request.weights:
        request = replace(request, weights=tuple(biases))
    if biases and not request.weights and not request.like:
        log.warning("%s has the bias %s, which is not used. To undo it, give kt= (--kt).", request.name, listed(biases))
    if request.columns is None:
        request = replace(request, columns=tuple(file.default_columns()))

    opened = read_table(head, file.batches, request)
    points, named = opened.points, dict(opened.named)
    starts, stops = _not_superseded(named["time"], file.restarts) if "time" in named else ([0], [points.count])
    if (superseded := points.count - int(np.sum(np.subtract(stops, starts)))) > 0:
        log.info("Dropping %d rows of %s that a restart wrote again.", superseded, request.name)
        ranges = np.array(starts), np.array(stops)
        named = {name: keep_ranges(column, *ranges) for name, column in named.items()}
        labels = {name: xr.Variable("sample", named[name]) for name in points.sample_labels}
        points = replace(points, values=keep_ranges(points.values, *ranges), sample_labels=labels)
    period = tuple(file.period(name) for name in points.feature_labels["feature"].values)
    return Opened(replace(points, period=period if any(period) else None), named, biases=request.weights)


class _File:
    def __init__(self, location: Location, request: Request) -> None:
        self.location, self.request = location, request
        self.fields: list[str] = []
        self.settings: dict[str, str] = {}
        self.restarts: list[int] = []

    def tables(self) -> Iterator[Array]:
        """Blocks of rows. ``fields`` names the columns of the latest."""
        self.restarts, self.fields, count, number = [], [], 0, 1
        for block in text_blocks(self.location, self.request):
            # A run that is killed in mid-line leaves its restart's header on the same line.
            parts = re.split(r"(#![^\n]*\n?)", block) if "#!" in block else [block]
            for header, part in zip(itertools.cycle([False, True]), parts):
                if header:
                    self._read_header(part.split(), count)
                elif self.fields and len(table := self._parse(part, number)):
                    count += len(table)
                    yield table
                number += part.count("\n")

    def batches(self, columns: list[str]) -> Iterator[Mapping[str, Array]]:
        for table in self.tables():
            for name in set(columns) - set(self.fields):
                raise InputError(f"After a restart, {self.request.name} no longer has the field {name!r}.")
            yield {name: table[:, self.fields.index(name)].copy() for name in columns}

    def period(self, name: str) -> float | None:
        limits = [self.settings.get(f"{end}_{name}") for end in ("min", "max")]
        if limits == [None, None]:
            return None
        try:
            low, high = (_limit(str(text)) for text in limits)
        except ValueError as error:
            raise InputError(f"The limits of {name!r} in {self.request.name} are {limits}, not numbers.") from error
        return high - low

    def default_columns(self) -> list[str]:
        request = self.request
        taken = (*request.labels, *request.weights)
        columns = [name for name in self.fields if name not in taken and not _BOOKKEEPING.fullmatch(name)]
        angles = [name for name in columns if self.period(name)]
        if not columns:
            raise InputError(f"{request.name} has no collective variables, only {listed(self.fields)}.")
        if 0 < len(angles) < len(columns) and not request.like:
            raise InputError(
                f"{request.name} has periodic fields and others ({listed(c for c in columns if c not in angles)}), "
                f"in unrelated units. Name the coordinates with columns=, for instance: --columns {' '.join(angles)}"
            )
        return columns

    def _read_header(self, words: list[str], count: int) -> None:
        if words[1:2] == ["FIELDS"]:
            self.fields = words[2:]
            self.restarts.append(count)
        elif words[1:2] == ["SET"] and len(words) > 3:
            self.settings[words[2]] = words[3]

    def _parse(self, text: str, number: int) -> Array:
        lines, width = text.split("\n"), len(self.fields)
        if 0 < len(lines[-1].partition("#")[0].split()) < width:
            log.warning("Line %d of %s was cut short, and is left out.", number + len(lines) - 1, self.request.name)
            lines.pop()
        if not any(line.partition("#")[0].strip() for line in lines):
            return np.empty((0, width))
        with suppress(ValueError):
            table = np.loadtxt(lines, ndmin=2)
            if table.shape[1] == width:
                return table
        offset = next(i for i, line in enumerate(lines) if not _is_row(line, width))
        raise InputError(
            f"Line {number + offset:,} of {self.request.name} is not {width} numbers: {lines[offset][:80]!r}."
        )


def _is_row(line: str, width: int) -> bool:
    try:
        return not line.partition("#")[0].strip() or np.loadtxt([line], ndmin=1).size == width
    except ValueError:
        return False


def _limit(text: str) -> float:
    multiple = _LIMIT.fullmatch(text.lower())
    return float(multiple[1] + (multiple[2] or "1")) * math.pi if multiple else float(text)


def _not_superseded(time: Array, restarts: list[int]) -> tuple[list[int], list[int]]:
    """A run that resumes from a checkpoint writes again what came after it. One that starts over is a new run."""
    edges = sorted({*restarts, len(time)})
    kept: list[list[int]] = []
    run_start = 0
    for start, stop in itertools.pairwise(edges):
        if time[start] <= time[run_start]:
            run_start = start
        for earlier in kept:
            if earlier[0] >= run_start:
                earlier[1] = earlier[0] + int(np.searchsorted(time[earlier[0] : earlier[1]], time[start]))
        kept.append([start, stop])
    return [start for start, stop in kept if start < stop], [stop for start, stop in kept if start < stop]


def _is_colvar(source: Any, request: Request) -> bool:
    return request.is_file and any(line.split()[:2] == ["#!", "FIELDS"] for line in read_head(source, request))


COLVAR = Format("PLUMED", _is_colvar, read_colvar, (ENCODING,), TEXT)
