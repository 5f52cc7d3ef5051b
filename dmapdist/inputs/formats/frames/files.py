"""Positions, boxes and times from DCD, XTC and TRR files, in nm and ps. MDTraj decodes them."""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.extras import require
from dmapdist.inputs.views import spool, steps
from dmapdist.progress import log
from dmapdist.storage.locations import Location

_ATOMS_AT_ONCE = 2**18
_ATOMS_WORTH_A_SEEK = 1000
_PROBED_TIMES = 17
_PICOSECONDS_PER_AKMA = 0.04888821
_TRR_SIZE = np.arange(52, 56)
"""The bytes of a frame's header that give the size of its positions."""
_OUTPUT = threading.Lock()


def mdtraj() -> Any:
    return require("mdtraj", "md", "Reading molecular trajectories")


def kind_of(start: bytes) -> str | None:
    """From a file's first bytes."""
    if start[4:8] == b"CORD":
        return "DCD"
    return {1993: "TRR", 1995: "XTC", 2023: "XTC"}.get(int.from_bytes(start[:4], "big"))


class Frames(NamedTuple):
    positions: Any
    boxes: Array | None
    times: Array | None = None


@dataclass(frozen=True)
class TrajectoryFile:
    location: Location
    kind: str
    count: int
    atoms: int
    records: "_Records | None" = None

    @classmethod
    def open(cls, location: Location, kind: str) -> "TrajectoryFile":
        if not location.is_local:
            raise InputError(f"MDTraj reads only local files, so {location} must first be copied to a disk.")
        with _opened(location, kind) as handle:
            count = len(handle if kind == "DCD" else handle.offsets)
            if (
                kind == "TRR"
                and not np.memmap(location.path, "u1", "r")[handle.offsets[:, None] + _TRR_SIZE].any(1).all()
            ):
                # MDTraj would give whatever was in memory.
                raise ValueError("some frames hold only velocities or forces. Extract the others with gmx trjconv.")
            file = cls(location, kind, count, _decode(handle, kind, 0, 1)[0].shape[1])
        try:
            last = next(file.read(range(count - 1, count)))
        except InputError:
            log.warning("The last frame of %s was cut short, and is left out.", location)
            return replace(file, count=count - 1)
        return replace(file, records=_Records.matching(file, last)) if kind == "DCD" else file

    def read(self, frames: range) -> Iterator[Frames]:
        """A few at a time."""
        seeking = (frames.step - 1) * self.atoms > _ATOMS_WORTH_A_SEEK
        batch = 1 if seeking else max(_ATOMS_AT_ONCE // (self.atoms * frames.step), 1)
        with nullcontext() if self.records else _opened(self.location, self.kind) as handle:
            decode = (
                partial(self.records.decode, self.location) if self.records else partial(_decode, handle, self.kind)
            )
            for start in range(0, len(frames), batch):
                some = frames[start : start + batch]
                found = decode(some[0], some[-1] + 1 - some[0])
                yield Frames(*(None if part is None else part[:: frames.step] for part in found))

    def times(self, start: bytes) -> Array | None:
        """None if the file has no clock. ``start`` is its first bytes."""
        clock = _dcd_clock(start) if self.kind == "DCD" else self._even_clock()
        if clock is None:
            return spool(np.asarray(times, np.float64) for _, _, times in self.read(range(self.count)))
        first, step = clock[0], float(f"{clock[1]:.6g}")
        return spool(first + step * np.arange(r.start, r.stop) for r in steps((self.count,))) if step > 0 else None

    def _even_clock(self) -> tuple[float, float] | None:
        """The first time and the step, if a few frames show that none is missing or repeated. That saves a pass."""
        probed = np.unique(np.linspace(0, self.count - 1, _PROBED_TIMES).astype(int))
        with _opened(self.location, self.kind) as handle:
            times = np.array([_decode(handle, self.kind, frame, 1)[2] for frame in probed], np.float64).ravel()
        step = (times[-1] - times[0]) / max(self.count - 1, 1)
        slack = max(step / 100, 2 * float(np.spacing(np.float32(np.abs(times).max()))))
        return (times[0], step) if (np.abs(times[0] + step * probed - times) <= slack).all() else None


@dataclass(frozen=True)
class _Records:
    """The frames of the usual DCD file are equal records of plain numbers.

    Taking many at once is ten times as fast as MDTraj's loop over them, and lets other threads run.
    """

    start: int
    layout: np.dtype

    @classmethod
    def matching(cls, file: TrajectoryFile, last: Frames) -> "_Records | None":
        """None unless they give the last frame as MDTraj does."""
        cell = [] if last.boxes is None else [("open", "i4"), ("cell", "f8", 6), ("close", "i4")]
        # Each axis lies between two marks of its length.
        layout = np.dtype([*cell, ("axes", "f4", (3, file.atoms + 2))])
        start = os.path.getsize(file.location.path) - file.count * layout.itemsize
        if start < 0:
            return None
        marks = np.fromfile(file.location.path, layout, 1, offset=start)["axes"][..., 0].view("i4")
        found = cls(start, layout).decode(file.location, file.count - 1, 1)
        same = all(
            ours is None or theirs is None or np.allclose(ours, theirs, atol=1e-5)
            for ours, theirs in zip(found, last, strict=True)
        )
        return cls(start, layout) if same and (marks == 4 * file.atoms).all() else None

    def decode(self, location: Location, start: int, count: int) -> Frames:
        records = np.fromfile(location.path, self.layout, count, offset=self.start + start * self.layout.itemsize)
        if len(records) != count:
            raise InputError(f"{location} has become shorter since it was opened.")
        positions = (records["axes"][..., 1:-1] / 10).transpose(0, 2, 1)
        if "cell" not in (self.layout.names or ()):
            return Frames(positions, None)
        lengths, angles = records["cell"][:, [0, 2, 5]], records["cell"][:, [4, 3, 1]]
        # Some programs write the angles' cosines.
        angles = np.degrees(np.arccos(angles)) if (np.abs(angles) <= 1).all() else angles
        return Frames(positions, box_vectors(lengths / 10, angles))


def box_vectors(lengths: Array, angles: Array) -> Array:
    """From each frame's three lengths, and its angles in degrees."""
    with np.errstate(all="ignore"):
        alpha, beta, gamma = np.cos(np.radians(angles, dtype=np.float64)).T
        sine, zero = np.sqrt(1 - gamma**2), np.zeros(len(lengths))
        across = (alpha - beta * gamma) / sine
        units = [[zero + 1, zero, zero], [gamma, sine, zero], [beta, across, np.sqrt(1 - beta**2 - across**2)]]
    return np.nan_to_num(np.transpose(units, (2, 0, 1)) * lengths[:, :, None])


def _dcd_clock(start: bytes) -> tuple[float, float]:
    """MDTraj ignores the header's. Converters write a step of 1 × 1 there, and LAMMPS one in units of its own."""
    order = "<" if start[0] else ">"
    first, stride = struct.unpack_from(order + "2i", start, 12)
    (delta,) = struct.unpack_from(order + ("f" if any(start[84:88]) else "d"), start, 44)
    if (delta, stride) == (1, 1) or b"LAMMPS" in start[:260]:
        return 0, 0
    delta = float(f"{delta * _PICOSECONDS_PER_AKMA:.6g}")
    return first * delta, stride * delta


def _decode(handle: Any, kind: str, start: int, count: int) -> Frames:
    if handle.tell() != start:
        handle.seek(start)
    found = handle.read(count)
    if len(found[0]) != count:
        raise OSError(f"frame {start + len(found[0]):,} is incomplete")
    if kind == "DCD":
        return Frames(found[0] / 10, None if found[1] is None else box_vectors(found[1] / 10, found[2]))
    return Frames(found[0], found[3], found[1])


@contextmanager
def _opened(location: Location, kind: str) -> Iterator[Any]:
    reader = getattr(mdtraj().formats, f"{kind}TrajectoryFile")
    try:
        if kind == "DCD":
            with _without_output():
                handle = reader(location.path)
        else:
            handle, status = reader(location.path), os.stat(location.path)
            handle.offsets = _offsets(reader, location.path, status.st_size, status.st_mtime_ns)
        with handle:
            yield handle
    except (OSError, RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise InputError(f"Cannot read {location} as {kind}: {error}") from error


@lru_cache(256)
def _offsets(reader: Any, path: str, *_version: int) -> Array:
    """Finding the frames takes a pass over the file, which each process makes once."""
    with reader(path) as handle:
        return handle.offsets


@contextmanager
def _without_output() -> Iterator[None]:
    """The C code that opens a DCD file prints two lines each time, which would spoil a command's output."""
    flush = ctypes.CDLL(None).fflush
    with _OUTPUT, open(os.devnull, "wb") as nowhere:
        sys.stdout.flush()
        flush(None)
        kept = os.dup(1)
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            flush(None)
            os.dup2(kept, 1)
            os.close(kept)
