"""What the benchmarks share: clocks, memory, data and clusters."""

import itertools
import multiprocessing
import os
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import zarr
from distributed import Client

import dmapdist
from dmapdist.jobs.cluster import local_cluster

CORES = 2


def report(**figures: Any) -> None:
    def show(value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    print("  ".join(f"{name}={show(value)}" for name, value in figures.items()), flush=True)


def timed(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The best time, and the last result."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        best = min(best, time.perf_counter() - start)
    return best, result


@dataclass
class Peaks:
    """Resident memory in GB: of this process and its children together, of those alone, and of the largest."""

    total: float = 0.0
    children: float = 0.0
    child: float = 0.0


@contextmanager
def peak_memory() -> Iterator[Peaks]:
    peaks, done, own = Peaks(), threading.Event(), psutil.Process()

    def watch() -> None:
        found: list[psutil.Process] = []
        for tick in itertools.count():
            if done.wait(0.1):
                return
            with suppress(psutil.Error):
                # Listing the children is slow enough to disturb a timing.
                found = found if tick % 10 else own.children(recursive=True)
                children = [child.memory_info().rss / 1e9 for child in found if child.is_running()]
                peaks.total = max(peaks.total, own.memory_info().rss / 1e9 + sum(children))
                peaks.children = max(peaks.children, sum(children))
                peaks.child = max([peaks.child, *children])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


class Measured(NamedTuple):
    seconds: float
    gb: float
    """The peak of the process or, if larger, of it and its children together."""
    value: Any = None
    stopped: bool = False
    """At the time limit, so both figures are lower bounds."""


def measure(function: Callable[[], Any], limit: float = 1800, warm_up: Callable[[], Any] = int) -> Measured:
    """In a forked process, which gives it a peak of its own and lets it be stopped. Quick calls are repeated."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run() -> None:
        try:
            warm_up()
            sender.send(None)
            seconds, value = timed(function)
            sender.send(None)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
            seconds = min(seconds, timed(function, 3 if seconds < 0.5 else 1)[0]) if seconds < 3 else seconds
            sender.send(Measured(seconds, peak, value))
        except Exception as error:
            sender.send(error)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    sender.close()
    answer = receiver.recv()
    with peak_memory() as peaks:
        finished = receiver.poll(limit)
    while finished and answer is None:
        answer = receiver.recv()
    child.kill()
    child.join()
    if isinstance(answer, Exception):
        raise answer
    return (
        answer._replace(gb=max(answer.gb, peaks.children))
        if finished
        else Measured(limit, peaks.children, stopped=True)
    )


@contextmanager
def folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="dmapdist-bench-") as name:
        yield Path(name)


@contextmanager
def workers(count: int, memory: str) -> Iterator[Client]:
    """A local cluster whose workers have imported the package and started numba."""
    with local_cluster(count, memory) as cluster, Client(cluster, set_as_default=False) as client:
        client.run(_warm_up)
        yield client


def _warm_up() -> None:
    from dmapdist.native.tiles.tiling import sort_into_tiles

    sort_into_tiles(sphere(9))


def real_data(name: str) -> Any:
    """An ``.npz`` from the folder in ``DMAPDIST_DATA``, or None. docs/performance.md lists the sources."""
    path = Path(os.environ.get("DMAPDIST_DATA", "data"), name)
    if not path.exists():
        print(f"skipped: {path} is absent; set DMAPDIST_DATA")
        return None
    return np.load(path)


def sphere(count: int, seed: int = 0) -> np.ndarray:
    points = np.random.default_rng(seed).normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def store_points(path: Path, make: Callable[[int, int], np.ndarray], count: int) -> Path:
    """Write ``make(rows, seed)`` to Zarr as float32, a chunk at a time."""
    features = make(2, 0).shape[1]
    step = min(count, 500_000, 5_000_000 // features)
    array = zarr.create_array(path, shape=(count, features), chunks=(step, features), dtype="f4", compressors=None)
    for seed, start in enumerate(range(0, count, step)):
        array[start : start + step] = make(min(step, count - start), seed)
    return path


def fit(points: Any, **settings: Any) -> tuple[float, Any]:
    seconds, result = timed(lambda: dmapdist.diffusion_map(points, **settings))
    result["rate"].load()  # a stored result is soon deleted
    return seconds, result
