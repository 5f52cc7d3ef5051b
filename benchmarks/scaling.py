"""How a job would speed up with a core for every worker.

The workers share this machine's cores, so times are modelled from processor time: the busiest worker's, plus that of
this process, which holds the client and the scheduler. ``staged`` takes the busiest worker in each stage, so that
workers that take turns do not count as parallel. SAMPLES, WORKERS (such as 1,4,16) and MEMORY change a case.
"""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
import zarr
from distributed import Client

import dmapdist
from benchmarks.harness import folder, peak_memory, report, sphere, timed, workers
from benchmarks.landmarks import curved_torus

# Idle bookkeeping would otherwise grow with the wall time, which sharing the cores stretches.
QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.worker.memory.monitor-interval": "5s",
}
WARM_UP_SAMPLES = 40_000
Job = Callable[[Path, Client], Any]


def bench_blocks() -> None:
    """The exact Gaussian kernel on a sphere."""
    _scale_fit(_blocks, 1e6, "1,16")


def bench_large() -> None:
    """The same with four times the samples."""
    _scale_fit(_blocks, 4e6, "1,32")


def bench_adaptive() -> None:
    """The adaptive kernel on 50 noisy features."""
    _scale_fit(_adaptive, 1e6, "1,16")


def bench_landmarks() -> None:
    """Landmarks on a torus in 24 dimensions, at the automatic ε."""
    _scale_fit(_landmarks, 1e6, "1,16")


def bench_analysis() -> None:
    """``committor`` and ``evolve`` on tiles: a sphere in four dimensions, so that no lattice applies."""
    count = int(float(os.environ.get("SAMPLES", 1e6)))
    with folder() as home:
        for name, size in ("few", WARM_UP_SAMPLES), ("all", count):
            points, settings = _blocks(size)
            points = points @ np.linalg.qr(np.random.default_rng(0).normal(size=(4, 3)))[0].T
            dmapdist.diffusion_map(points, **settings | {"n_modes": 3}, output=home / f"{name}.zarr")

        def committor(source: Path, client: Client) -> None:
            height = (result := dmapdist.open_result(source)).eigenvector[:, 0].values
            dmapdist.committor(result, height < -1.5, height > 1.5, client=client, **_output(source))

        def evolve(source: Path, client: Client) -> None:
            result = dmapdist.open_result(source)
            dmapdist.evolve(result, result.points, 30 * result.attrs["epsilon"], client=client, **_output(source))

        _scale({"committor": committor, "evolve": evolve}, home, "1,16")


def bench_wall() -> None:
    """Real time on one worker and on two, which is all that two cores allow."""
    count = int(float(os.environ.get("SAMPLES", 1e6)))
    with folder() as home:
        job, seconds = _prepare_fit(_blocks, count, home), []
        for size in 1, 2:
            with workers(size, "6GB") as client:
                job(home / "few.zarr", client)
                seconds.append(timed(partial(job, home / "all.zarr", client))[0])
    report(samples=count, one_worker=seconds[0], two_workers=seconds[1], speed_up=seconds[0] / seconds[1])


def bench_spilling() -> None:
    """The adaptive kernel on two workers of 4 GB, at a size that fits and at ten times that."""
    count = int(float(os.environ.get("SAMPLES", 1e7)))
    for size in count // 10, count:
        with folder() as home, workers(2, os.environ.get("MEMORY", "4GB")) as client:
            job = _prepare_fit(_adaptive, size, home)
            job(home / "few.zarr", client)
            with peak_memory() as peaks, _clocked(client) as stages:
                seconds, _ = timed(partial(job, home / "all.zarr", client))
            report(samples=size, seconds=seconds, largest_worker_gb=peaks.child, **_summarise(stages))


def _blocks(count: int) -> tuple[np.ndarray, dict]:
    return sphere(count), {"epsilon": 300 / count, "method": "blocks", "n_modes": 8}


def _landmarks(count: int) -> tuple[np.ndarray, dict]:
    return curved_torus(count, 0).astype("f4"), {"kernel": "gaussian", "method": "landmarks"}


def _adaptive(count: int) -> tuple[np.ndarray, dict]:
    random = np.random.default_rng(0)
    latent = random.normal(size=(count, 6)) * [2, 1.5, 1, 1, 0.7, 0.5]
    mixing, points = 0.3 * random.normal(size=(9, 50)), np.empty((count, 50), "f4")
    for start in range(0, count, 10**6):
        some = latent[start : start + 10**6]
        points[start : start + 10**6] = np.c_[some, np.sin(some[:, :3])] @ mixing
        points[start : start + 10**6] += 0.2 * random.normal(size=(len(some), 50))
    return points, {"kernel": "adaptive"}


def _output(source: Path) -> dict:
    return {"output": source.with_name("out.zarr"), "overwrite": True}


def _prepare_fit(problem: Callable[[int], tuple[np.ndarray, dict]], count: int, home: Path) -> Job:
    settings = {}
    for name, size in ("few.zarr", WARM_UP_SAMPLES), ("all.zarr", count):
        points, settings[name] = problem(size)
        zarr.create_array(home / name, data=points, chunks=(size // 32, points.shape[1]))
    return lambda source, client: dmapdist.diffusion_map(
        source, client=client, **settings[source.name], **_output(source)
    )


def _scale_fit(problem: Callable[[int], tuple[np.ndarray, dict]], count: float, sizes: str) -> None:
    with folder() as home:
        _scale({"fit": _prepare_fit(problem, int(float(os.environ.get("SAMPLES", count))), home)}, home, sizes)


def _scale(jobs: dict[str, Job], home: Path, sizes: str) -> None:
    """The first number of workers is the baseline."""
    first: dict[str, dict[str, float]] = {}
    for size in map(int, os.environ.get("WORKERS", sizes).split(",")):
        with dask.config.set(QUIET), workers(size, os.environ.get("MEMORY", "12GB" if size == 1 else "3GB")) as client:
            for name, job in jobs.items():
                with _on_every_thread():
                    job(home / "few.zarr", client)
                tasks = client.cluster.scheduler.n_tasks
                with _clocked(client) as stages:
                    job(home / "all.zarr", client)
                figures = _summarise(stages)
                base = first.setdefault(name, figures)
                speed_ups = {f"{kind}_speed_up": base[kind] / figures[kind] for kind in ("modelled", "staged")}
                report(job=name, workers=size, tasks=client.cluster.scheduler.n_tasks - tasks, **figures, **speed_ups)
                for stage, spans in stages.items():
                    report(**{"    stage": stage}, **_summarise({stage: spans}))


@contextmanager
def _on_every_thread() -> Iterator[None]:
    """So that a small job loads the compiled code on all the workers."""
    from dmapdist.fit.choice import costs

    original, costs.count_partitions = costs.count_partitions, lambda runner, *_: runner.threads
    try:
        yield
    finally:
        costs.count_partitions = original


@contextmanager
def _clocked(client: Client) -> Iterator[dict[str, list[np.ndarray]]]:
    """Processor seconds of this process and then of each worker, for each stage with what led up to it."""
    # Linux names the processor clock of another process thus.
    clocks = [time.CLOCK_PROCESS_CPUTIME_ID, *(~pid << 3 | 2 for pid in client.run(os.getpid).values())]
    stages: dict[str, list[np.ndarray]] = defaultdict(list)
    last = np.array([time.clock_gettime(clock) for clock in clocks])

    def end(stage: str) -> None:
        now = np.array([time.clock_gettime(clock) for clock in clocks])
        stages[stage].append(now - last)
        last[:] = now

    class Ends(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            stage, done, _ = record.getMessage().partition(": done")
            if done:
                end(stage.replace(" ", "_"))

    log, handler = logging.getLogger("dmapdist"), Ends()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)  # each stage's line then comes as it ends
    try:
        yield stages
        end("rest")
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _summarise(stages: dict[str, list[np.ndarray]]) -> dict[str, float]:
    spans = np.array([span for spans in stages.values() for span in spans])
    head, used = spans[:, 0].sum(), spans[:, 1:].sum(axis=0)
    return {
        "head": head,
        "busiest": used.max(),
        "mean": used.mean(),
        "modelled": head + used.max(),
        "staged": head + spans[:, 1:].max(axis=1).sum(),
    }
