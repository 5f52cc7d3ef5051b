"""Positions, boxes and times from DCD, XTC and TRR files, in nm and ps. MDTraj decodes them."""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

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
_OUTPUT = threading.Lock()


def mdtraj() -> Any:
    return require("mdtraj", "md", "Reading molecular trajectories")


def kind_of(start: bytes) -> str | None:
    """From a file's first bytes."""
    if start[4:8] == b"CORD":
        return "DCD"
    return {1993: "TRR", 1995: "XTC", 2023: "XTC"}.get(int.from_bytes(start[:4], "big"))


@dataclass(frozen=True)
class TrajectoryFile:
    location: Location
    kind: str
    count: int
    atoms: int

    @classmethod
    def open(cls, location: Location, kind: str) -> "TrajectoryFile":
        if not location.is_local:
            raise InputError(f"MDTraj reads only local files, so {location} must first be copied to a disk.")
        with _opened(location, kind) as handle:
            count = len(handle if kind == "DCD" else handle.offsets)
            atoms = _decode(handle, kind, 0, 1)[0].shape[1]
        file = cls(location, kind, count, atoms)
        try:
            next(file.read(range(count - 1, count)))
        except InputError:
            log.warning("The last frame of %s was cut short, and is left out.", location)
            return cls(location, kind, count - 1, atoms)
        return file

    def read(self, frames: range) -> Iterator[tuple[Array, Array | None, Array | None]]:
        """Positions, boxes and times, a few frames at a time."""
        seeking = (frames.step - 1) * self.atoms > _ATOMS_WORTH_A_SEEK
        batch = 1 if seeking else max(_ATOMS_AT_ONCE // (self.atoms * frames.step), 1)
        with _opened(self.location, self.kind) as handle:
            for start in range(0, len(frames), batch):
                some = frames[start : start + batch]
                found = _decode(handle, self.kind, some[0], some[-1] + 1 - some[0])
                yield tuple(None if part is None else part[:: frames.step] for part in found)  # type: ignore[misc]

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
            times = np.array([_decode(handle, self.kind, frame, 1)[2][0] for frame in probed], np.float64)
        step = (times[-1] - times[0]) / max(self.count - 1, 1)
        slack = max(step / 100, 2 * float(np.spacing(np.float32(np.abs(times).max()))))
        return (times[0], step) if (np.abs(times[0] + step * probed - times) <= slack).all() else None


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


def _decode(handle: Any, kind: str, start: int, count: int) -> tuple[Array, Any, Any]:
    if handle.tell() != start:
        handle.seek(start)
    found = handle.read(count)
    if len(found[0]) != count:
        raise OSError(f"frame {start + len(found[0]):,} is incomplete")
    if kind == "DCD":
        return found[0] / 10, None if found[1] is None else box_vectors(found[1] / 10, found[2]), None
    return found[0], found[3], found[1]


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
