"""Progress by stage: a bar on a terminal, plain lines in the ``dmapdist`` log elsewhere."""

import logging
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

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
        log.log(logging.INFO if due else logging.DEBUG, "%s: %s", self.name, status or f"{fraction:.0%}")

    def converge(self, products: int, residual: float, target: float) -> None:
        """Report a solver's step. The bar measures digits gained."""
        first = self._first_residual = self._first_residual or residual
        fraction = math.log(first / residual) / math.log(first / target) if min(first, residual) > target else 1
        self.advance(fraction, f"product {products}, residual {residual:.1e}, target {target:.1e}")


@contextmanager
def stage(name: str) -> Iterator[Stage]:
    current = Stage(name)
    with current.bar:
        yield current
    status = f" ({current.status})" if current.status else ""
    log.info("%s: done in %.2f s%s", name, time.monotonic() - current.started, status)
