"""Progress by stage: a bar on a terminal, plain lines in the ``dmapdist`` log elsewhere."""

import logging
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

log = logging.getLogger("dmapdist")

_SECONDS_BETWEEN_LINES = 5.0


class Stage:
    """One stage of a job, which reports either parts done or a falling residual."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.started = self._last_line = time.monotonic()
        self.status = ""
        self._first_residual: float | None = None
        self.bar = tqdm(
            desc=name,
            total=1.0,
            bar_format="{desc:<12}{percentage:3.0f}% |{bar:30}| {elapsed}{postfix}",
            file=sys.stderr,
            disable=None,
            delay=0.3,
            leave=False,
        )

    def advance(self, fraction: float, status: str = "") -> None:
        self.status = status
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(min(max(fraction, 0.0), 1.0) - self.bar.n)
        now = time.monotonic()
        due = self.bar.disable and now - self._last_line >= _SECONDS_BETWEEN_LINES
        if due:
            self._last_line = now
        level = logging.INFO if due else logging.DEBUG
        log.log(level, "%s: %s", self.name, status or f"{fraction:.0%}", extra={"interim": True})

    def converge(self, products: int, residual: float, target: float) -> None:
        """Report a solver's step. The bar measures digits gained."""
        first = self._first_residual = self._first_residual or residual
        fraction = math.log(first / residual) / math.log(first / target) if min(first, residual) > target else 1
        self.advance(fraction, f"product {products}, residual {residual:.1e}, target {target:.1e}")


class _Tally:
    """Finished stages whose lines wait, in case they come again."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.waiting: dict[str, tuple[int, float, str]] = {}

    def begin(self, name: str) -> None:
        """A stage that has not run before ends any loop."""
        if name not in self.seen:
            self.seen.add(name)
            self.flush()

    def end(self, name: str, seconds: float, status: str) -> None:
        count, earlier, _ = self.waiting.get(name, (0, 0.0, ""))
        self.waiting[name] = count + 1, earlier + seconds, status

    def flush(self) -> None:
        waiting, self.waiting = self.waiting, {}
        for name, (count, seconds, status) in waiting.items():
            times = f" {count} times" if count > 1 else ""
            log.info("%s: done%s in %.2f s%s", name, times, seconds, f" ({status})" if status else "")


_tally: ContextVar[_Tally | None] = ContextVar("tally", default=None)


def _keep_order(record: logging.LogRecord) -> bool:
    if (tally := _tally.get()) and not hasattr(record, "interim"):
        tally.flush()
    return True


log.addFilter(_keep_order)


@contextmanager
def repeats_as_one() -> Iterator[None]:
    """Log the stages of a loop once each, with their total time and last status. ``DEBUG`` shows every turn."""
    tally = _Tally()
    token = _tally.set(None if log.isEnabledFor(logging.DEBUG) else _tally.get() or tally)
    try:
        yield
    finally:
        _tally.reset(token)
        tally.flush()


@contextmanager
def stage(name: str) -> Iterator[Stage]:
    tally = _tally.get() or _Tally()
    tally.begin(name)
    current = Stage(name)
    with current.bar:
        yield current
    tally.end(name, time.monotonic() - current.started, current.status)
    if tally is not _tally.get():
        tally.flush()
