"""Save the solvers' iterates, and start from them after a client or a worker is lost.

A checkpoint is the latest u, the latest block of Ritz vectors and the strays found so far. The vectors are
filed by input row, so any number of workers can resume. They only ever serve as a solver's start.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.errors import ConvergenceError, WorkersChanged
from dmapdist.progress import log
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.reordering import Posted, load_rows, post_rows, record_type
from dmapdist.runtime.shuffle import Layout, Mailboxes
from dmapdist.storage.locations import Location
from dmapdist.storage.scratch import Scratch

SHARE_OF_RUN = 0.025
"""A checkpoint is skipped if it would take their total past this share of the time so far."""
_MANIFEST = "manifest.json"
_INTEGER = np.dtype(np.int64)
# What a first checkpoint is assumed to cost.
_LEAST_SECONDS, _SAMPLES_PER_SECOND = 0.03, 2e6
# Starting again on more workers repeats the set-up, so first spend as long on solving.
_SOLVING_PER_SETUP = 1.0

Offer = Callable[[Callable[[], Parts], bool], None]
"""Told after each step how to get the iterate, and whether the end is near."""


class Found(Protocol):
    """The strays found so far."""

    epsilon: float | None
    rows: Array
    weight: float
    size: int


class _Damaged(Exception):
    pass


class Checkpoints:
    """Those of one job, which ``key`` identifies by its settings and its input. No ``location``, no checkpoints."""

    def __init__(self, location: Location | None = None, key: str = "") -> None:
        self.location, self.key = location, key
        self.resumed_from: str | None = None
        self.layout: Layout | None = None
        self.seconds = 0.0
        """Spent on saving."""
        self._started = self._attempt_started = time.monotonic()
        self._inherited = False
        """What is stored comes from an earlier attempt. Using one's own would make the bits depend on timing."""
        self._first_step: float | None = None
        self._last_seconds: float | None = None
        self._starts: dict[str, Parts] = {}
        self._unsaved: dict[str, Callable[[], Parts]] = {}
        self._saved: dict[str, Any] = {}

    def begin_attempt(self) -> None:
        self._attempt_started, self._inherited = time.monotonic(), True

    def release(self) -> None:
        """The solves are over, for good or ill. Let go of the workers' memory."""
        self.layout, self._starts, self._unsaved = None, {}, {}

    def begin_round(self, scratch: Scratch, pieces: list[slice], layout: Layout, strays: Found) -> None:
        """Follow the solves on this layout. The first round at the saved ε gets the saved strays and iterates."""
        self._scratch, self._pieces, self._strays = scratch, pieces, strays
        if layout is not self.layout:
            self.layout, self._starts, self._unsaved, self._saved, self._first_step = layout, {}, {}, {}, None
            if self._inherited:
                self._restore()

    def take_start(self, stage: str) -> Parts | None:
        return self._starts.pop(stage, None)

    @contextmanager
    def solving(self, stage: str) -> Iterator[Offer]:
        try:
            yield partial(self._offer, stage)
        except BaseException as error:
            # Ctrl-C, SIGTERM and the signals of workflow engines, none of which is an Exception.
            resumable = isinstance(error, ConvergenceError) or not isinstance(error, Exception)
            if resumable and self.location and self.layout and self._unsaved:
                with suppress(Exception):
                    self._save()
            raise
        finally:
            if stage == "lanczos":
                self._unsaved.pop(stage, None)  # it holds the whole basis

    def _offer(self, stage: str, iterate: Callable[[], Parts], nearly_done: bool) -> None:
        if self.location is None or self.layout is None:
            return
        now, space = time.monotonic(), self.layout.space
        self._unsaved[stage] = iterate
        self._first_step = self._first_step or now
        earned = now - self._first_step >= _SOLVING_PER_SETUP * (self._first_step - self._attempt_started)
        if earned and not nearly_done and space.count >= space.runner.threads and space.runner.could_grow():
            self._save()
            raise WorkersChanged("More workers have joined.")
        guess = _LEAST_SECONDS + self._pieces[-1].stop / _SAMPLES_PER_SECOND / space.runner.threads
        if self.seconds + (self._last_seconds or guess) <= SHARE_OF_RUN * (now - self._started):
            self._save()

    def _save(self) -> None:
        """The manifest is replaced last and in one step, so a crash leaves the previous checkpoint whole."""
        assert self.location and self.layout
        began, files, strays = time.monotonic(), Scratch(self.location), self._strays
        self.location.make_folder()
        saved = self._saved | {stage: self._save_iterate(files, iterate()) for stage, iterate in self._unsaved.items()}
        stage = "lanczos" if "lanczos" in self._unsaved else "sinkhorn"
        manifest = {
            "key": self.key,
            "epsilon": strays.epsilon,
            "stage": stage,
            "iterates": saved,
            "strays": {"rows": strays.rows.tolist(), "weight": strays.weight, "size": strays.size},
        }
        (self.location / _MANIFEST).write(json.dumps(manifest).encode())
        self._saved, self._unsaved, self._inherited = saved, {}, False
        current = (_MANIFEST, *(entry["name"] for entry in saved.values()))
        self.location.remove_files([name for name in self.location.children() if not name.startswith(current)])
        self.layout.space.runner.note_progress()
        self._last_seconds = time.monotonic() - began
        self.seconds += self._last_seconds
        log.debug("checkpoint: saved in %s after %.3f s", stage, self._last_seconds)

    def _save_iterate(self, files: Scratch, values: Parts) -> dict[str, Any]:
        assert self.layout
        posted = post_rows(self.layout, files, self._pieces, _checked, self.layout.rows, values)
        name, row = posted[0].boxes.name, posted[0].boxes.dtype["values"]
        files.write(f"{name}-ranges", np.array([one.ranges for one in posted], _INTEGER))
        shape = {"columns": row.shape[0], "parts": self.layout.space.count, "piece": self._pieces[0].stop}
        return {"name": name, "type": row.base.str, **shape}

    def _restore(self) -> None:
        content = (self.location / _MANIFEST).read() if self.location else None
        if content is None:
            return
        try:
            manifest = json.loads(content)
            if manifest["key"] != self.key:
                log.info("checkpoint: not used, because the input or the settings have changed")
                return
            if manifest["epsilon"] != self._strays.epsilon:  # an automatic ε may be tried, and then replaced
                return
            self._starts = {stage: self._load_iterate(entry) for stage, entry in manifest["iterates"].items()}
        except (_Damaged, FileNotFoundError, ValueError, IndexError):
            log.warning("checkpoint: not used, because it is damaged")
            return
        strays, found = self._strays, manifest["strays"]
        strays.rows, strays.weight, strays.size = np.array(found["rows"], np.int64), found["weight"], found["size"]
        self._saved, self.resumed_from = manifest["iterates"], manifest["stage"]
        self._inherited = False
        log.info("checkpoint: resuming in %s", self.resumed_from)

    def _load_iterate(self, entry: dict[str, Any]) -> Parts:
        assert self.location and self.layout
        files, count, step = Scratch(self.location), self._pieces[-1].stop, entry["piece"]
        pieces = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        boxes = Mailboxes(
            files, entry["name"], record_type(_checked(np.empty(0), np.empty((0, entry["columns"]), entry["type"])))
        )
        ranges = files.read(f"{boxes.name}-ranges", _INTEGER, 0, len(pieces) * entry["parts"] * 2)
        ranges = ranges.reshape(len(pieces), entry["parts"], 2)
        readers: list[Callable[[], Array]] = [
            partial(_read, Posted(boxes, *call)) for call in zip(ranges, pieces, strict=True)
        ]
        return load_rows(self.layout, self._scratch, pieces, readers, boxes.dtype["values"])


def _checksums(rows: Array, values: Array) -> Array:
    return np.ascontiguousarray(values).view(np.uint32).sum(axis=1, dtype=np.uint64) + ~rows.astype(np.uint64)


def _checked(rows: Array, values: Array) -> Rows:
    return {"check": _checksums(rows, values), "values": values}


def _read(posted: Posted) -> Array:
    records, rows = posted.fetch(), np.arange(posted.piece.start, posted.piece.stop)
    if not np.array_equal(records["check"], _checksums(rows, records["values"])):
        raise _Damaged
    return records["values"]
