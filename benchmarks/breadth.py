"""Every public function, command and interface at three sizes, beside a peer or the cost of reading and writing.

``DMAPDIST_SIZES=1e3,1e5`` chooses sizes, and ``DMAPDIST_JOBS`` is a pattern for the jobs' names.
"""

import os
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr

import dmapdist
from benchmarks.harness import Measured, folder, measure, report, sphere, timed, workers
from benchmarks.peers import run_tool
from benchmarks.untuned import CASES, Case, random_walk, swiss_roll
from dmapdist.jobs import Job, plan_job

SIZES = [int(float(size)) for size in os.environ.get("DMAPDIST_SIZES", "1e3,1e5,1e7").split(",")]
_WANTED = re.compile(os.environ.get("DMAPDIST_JOBS", ""))
_PEER_PATIENCE = 2.5
_COMMAND = [sys.executable, "-m", "dmapdist"]


class Row(NamedTuple):
    job: str
    samples: int
    ours: Measured
    beside: str
    theirs: Measured

    @property
    def gap(self) -> float:
        return self.ours.seconds / self.theirs.seconds

    def cell(self) -> str:
        over = ">" if self.theirs.stopped else ""
        ours, theirs = (float(f"{run.seconds:.2g}") for run in (self.ours, self.theirs))
        return f"{ours:g} s, {self.ours.gb:.1f} GB; {self.beside} {over}{theirs:g} s"


def tabulate(rows: Iterator[Row]) -> None:
    """Print each row when it comes, then a table with the widest gap first. The smallest size shows only overhead."""
    _warm_up()
    jobs: dict[str, list[Row]] = {}
    for row in rows:
        report(job=row.job, samples=row.samples, result=row.cell(), gap=row.gap)
        jobs.setdefault(row.job, []).append(row)
    print("\n| Job | " + " | ".join(f"{size:,}" for size in SIZES) + " | Gap |\n" + "| --- " * (len(SIZES) + 2) + "|")
    worst = {job: max(found[len(found) > 1 :], key=lambda row: row.gap) for job, found in jobs.items()}
    for job in sorted(jobs, key=lambda job: -worst[job].gap):
        cells = [row.cell() + f" ({row.samples:,})" * (row.samples not in SIZES) for row in jobs[job]]
        gap = f"{'<' * worst[job].theirs.stopped}{float(f'{worst[job].gap:.2g}'):g}"
        print(f"| {job} | " + " | ".join(cells + [""] * (len(SIZES) - len(cells))) + f" | {gap} |")


def bench_fits() -> None:
    """default settings, against the fastest peer; also the other methods' times, and the plan's memory"""
    tabulate(_fits())


def bench_interfaces() -> None:
    """a random walk in float64 by each interface, against reading it and writing a result"""
    tabulate(row for count in SIZES for row in _interfaces(count))


def bench_functions() -> None:
    """each function and command on a fit of that walk, against reading its input and writing its answer"""
    tabulate(row for count in SIZES for row in _functions(count))


def bench_small() -> None:
    """3,000 samples of the sphere: warm, against scikit-learn; and the first run, which compiles"""
    from sklearn.manifold import SpectralEmbedding

    points = sphere(3000)
    ours = timed(lambda: dmapdist.diffusion_map(points), 5)[0]
    for neighbors in (None, 15):
        theirs = timed(partial(SpectralEmbedding(10, n_neighbors=neighbors).fit, points), 3)[0]
        report(sklearn_neighbors=neighbors or "default", ours_s=ours, sklearn_s=theirs, ratio=theirs / ours)
    with folder() as place:
        np.save(place / "in.npy", points)
        command = [*_COMMAND, "run", place / "in.npy", place / "out"]
        cold = os.environ | {"NUMBA_CACHE_DIR": str(place / "cache")}
        report(first_run_s=timed(partial(subprocess.run, command, env=cold, check=True, capture_output=True))[0])


def _warm_up() -> None:
    """Load the compiled code, which forked processes then share."""
    for dtype in (np.float32, np.float64):
        for settings in ({"method": "grid"}, {"method": "blocks"}, {"method": "landmarks"}, {"kernel": "adaptive"}):
            dmapdist.diffusion_map(swiss_roll(4000, 0).astype(dtype), **settings)


def _fit(source: Any, **settings: Any) -> dict[str, Any]:
    return dmapdist.diffusion_map(source, **settings).attrs


def _fits() -> Iterator[Row]:
    for name, case in CASES.items():
        earlier = None
        for count in sorted({min(size, case.most_samples) for size in SIZES}) if _WANTED.search(name) else ():
            with folder() as place:
                path, limit = place / "in.npy", {"memory_limit": case.memory_limit}
                settings = {"n_modes": case.n_modes, "resources": dmapdist.Resources(**limit)}
                measure(lambda path=path, case=case, count=count: np.save(path, case.make(count, 0)))
                stored = measure(partial(_fit, path, output=place / "out", overwrite=True, **settings))
                job = Job(str(path), "unused", settings={"n_modes": case.n_modes}, resources=limit)
                planned = measure(partial(plan_job, job)).value
                used, others = stored.value, _other_methods(path, stored, place / "out", **settings)
                report(
                    job=name, samples=count, how=f"{used['kernel']}/{used['method']}", stored_s=stored.seconds,
                    recall=used.get("neighbor_recall"), best_other_method_s=min(others, default=None),
                    peak_gb=stored.gb, planned_gb=planned["memory_bytes"] / 1e9,
                )  # fmt: skip
                # Peers work in memory, and at the largest size would take hours.
                ours = stored if count > 10**5 else measure(partial(_fit, np.load(path), **settings))
                if earlier and count > 10**5 and ours.seconds > 15:
                    seconds = earlier.theirs.seconds * count / earlier.samples
                    yield Row(name, count, ours, f"{earlier.beside}, scaled,", earlier.theirs._replace(seconds=seconds))
                else:
                    yield (earlier := Row(name, count, ours, *_fastest_peer(path, case, ours.seconds)))


def _other_methods(path: Path, automatic: Measured, output: Path, **settings: Any) -> Iterator[float]:
    """Each is stopped once it can no longer be 1.4 times as fast."""
    used = automatic.value
    for method in {"blocks", "grid", "landmarks"} - {used["method"]} if used["kernel"] == "gaussian" else ():
        with suppress(dmapdist.DmapError):
            fit = partial(_fit, path, method=method, output=output.with_name(method), overwrite=True, **settings)
            run = measure(fit, max(automatic.seconds / 1.4, 1))
            yield run.seconds


def _fastest_peer(path: Path, case: Case, ours: float) -> tuple[str, Measured]:
    def embed(solver: str, rows: int | None = None) -> bool:
        """Whether it converged."""
        from sklearn.manifold import SpectralEmbedding

        model = SpectralEmbedding(2 if rows else case.n_modes, n_neighbors=15, eigen_solver=solver, n_jobs=2)
        with warnings.catch_warnings(record=True) as caught:
            model.fit(np.load(path, "r")[:rows].copy())
        return not any("not reaching the requested tolerance" in str(warning.message) for warning in caught)

    shape, runs = np.load(path, "r").shape, {}
    limit = max(_PEER_PATIENCE * ours, 12 if shape[0] <= 10**5 else 0)
    for solver in ("amg", "arpack") if shape[0] <= 10**5 and (shape[1] <= 3 or shape[0] < 10**5) else ("amg",):
        with suppress(Exception):  # LOBPCG breaks down on some inputs
            run = measure(partial(embed, solver), limit, partial(embed, solver, 300))
            runs[solver.upper() + "*" * (run.value is False)], limit = run, min(limit, max(run.seconds, 2))
    if shape[0] == 10**5 and shape[1] > 3:
        run = run_tool("scanpy", np.load(path), limit, n_modes=case.n_modes)
        runs["scanpy"] = Measured(run["seconds"], run["gb"], stopped="timed_out" in run)
    return min(runs.items(), key=lambda entry: (entry[1].stopped, entry[1].seconds))


def _copy(place: Path, count: int, reads: tuple[str, ...], columns: int) -> None:
    """Read some arrays and write so many columns, a chunk at a time."""
    for array in (zarr.open_array(place / name) for name in reads):
        for start in range(0, count, 2**19):
            array[start : start + 2**19]
    rows = min(count, 2**19)
    target = zarr.create_array(
        place / "copy",
        shape=(count, max(columns, 1)),
        chunks=(rows, max(columns, 1)),
        dtype="f8",
        compressors=None,
        overwrite=True,
    )
    for start in range(0, count if columns else 0, rows):
        target[start : start + rows] = np.ones((min(rows, count - start), columns))


def _run(*arguments: Any) -> None:
    subprocess.run([*_COMMAND, *map(str, arguments)], check=True, capture_output=True)


def _with_start(io: Measured) -> Measured:
    """Add the time to start Python with the libraries that any such command would need."""
    command = [sys.executable, "-c", "import dask.array, xarray, zarr"]
    return io._replace(seconds=io.seconds + timed(partial(subprocess.run, command, check=True), 2)[0])


def _store_walk(place: Path, count: int, **chunk_rows: int) -> None:
    points = random_walk(count, 0)
    for name, rows in chunk_rows.items():
        zarr.create_array(place / name, data=points, chunks=(min(rows, count), 2), compressors=None, overwrite=True)


def _interfaces(count: int) -> Iterator[Row]:
    with folder() as place:
        measure(partial(_store_walk, place, count, walk=2**19, tiny=max(count // 10**4, 100), huge=count))
        source, out = place / "walk", {"output": place / "out", "overwrite": True}
        io = measure(partial(_copy, place, count, ("walk",), 15))

        def on_cluster() -> float:
            with workers(2, "4GB") as client:
                return timed(lambda: _fit(source, client=client, **out), 2)[0]

        def estimate() -> None:
            dmapdist.DiffusionMap(10).fit_transform(zarr.open_array(source)[:])

        command = partial(_run, "run", source, place / "out", "--overwrite")
        jobs: dict[str, Callable[[], Any]] = {
            "function, in memory": lambda: _fit(zarr.open_array(source)[:]),
            "estimator": estimate,
            "function, Zarr to Zarr": partial(_fit, source, **out),
            "the same, tiny chunks": partial(_fit, place / "tiny", **out),
            "the same, one chunk": partial(_fit, place / "huge", **out),
            "the same, on a running cluster": on_cluster,
            "`dmapdist run`": command,
            "`dmapdist run --workers 2`": partial(command, "--workers", 2),
        }
        for name, job in jobs.items():
            if _WANTED.search(name):
                ours = measure(job, warm_up=lambda job=job: job is estimate and dmapdist.DiffusionMap)
                ours = ours._replace(seconds=ours.value) if job is on_cluster else ours
                floor = measure(partial(_copy, place, count, ("tiny",), 15)) if "tiny" in name else io
                yield Row(name, count, ours, "I/O", _with_start(floor) if "`" in name else floor)


def _functions(count: int) -> Iterator[Row]:
    with folder() as place:
        measure(partial(_store_walk, place, count, walk=2**19))
        source, fit, out = place / "walk", place / "fit", {"output": place / "out", "overwrite": True}
        measure(partial(_fit, dmapdist.open_points(source, time=1.0), n_modes=20, output=fit, overwrite=True))
        _run("refresh", source, place / "series")
        result = dmapdist.open_result(fit)
        x, widths = result.points[:, 0], [result.epsilon, 2 * result.epsilon]
        modes, points = ("fit/eigenvector",), ("fit/points", "fit/weight", "fit/scaling")
        few = random_walk(1000, 1)

        def to_anndata() -> None:
            import anndata

            dmapdist.to_anndata(result, anndata.AnnData(shape=(count, 0)))

        def ingest() -> None:
            shutil.rmtree(place / "ingested", ignore_errors=True)
            _run("ingest", source, place / "ingested")

        # The call, the arrays that it must read, and the columns that it must write.
        jobs: dict[str, tuple[Callable[[], Any], tuple[str, ...], int]] = {
            "open_points": (lambda: dmapdist.open_points(source, standardize=True, pca=2).resolved(), ("walk",), 0),
            "open_result": (lambda: dmapdist.open_result(fit), (), 0),
            "transform": (lambda: dmapdist.transform(result, source, **out), (*modes, *points, "walk"), 20),
            "gradient": (lambda: dmapdist.gradient(result, source, **out), (*modes, *points, "walk"), 40),
            "extend": (lambda: dmapdist.extend(result, x, source, **out), (*points, "walk"), 1),
            "inverse_transform": (
                lambda: dmapdist.inverse_transform(result, result.eigenvector[:, :2], **out), modes + points, 2,
            ),
            "embed": (lambda: dmapdist.embed(result, 1.0, **out), modes, 20),
            "independent_modes": (lambda: dmapdist.independent_modes(result, 2), modes, 0),
            "cluster": (lambda: dmapdist.cluster(result, 4, **out), modes, 5),
            "pseudotime": (lambda: dmapdist.pseudotime(result, 0, **out), modes, 1),
            "evolve": (lambda: dmapdist.evolve(result, x, 0.1, **out), points, 1),
            "apply_function": (lambda: dmapdist.apply_function(result, lambda L: 1 / (1 - L), x, **out), points, 1),
            "committor": (lambda: dmapdist.committor(result, x < -0.9, x > 0.9, **out), points, 1),
            "passage_time": (lambda: dmapdist.passage_time(result, x > 0.9, **out), points, 1),
            "forecast": (lambda: dmapdist.forecast(result, x, few, 10), modes + points, 0),
            "timescales": (lambda: dmapdist.timescales(result, 1), modes, 0),
            "free_energy": (lambda: dmapdist.free_energy(result), points, 0),
            "patterns": (lambda: dmapdist.patterns(result), modes + points, 0),
            "hodge_spectrum": (lambda: dmapdist.hodge_spectrum(result, 2), modes, 0),
            "hodge_fields": (lambda: dmapdist.hodge_fields(result, 2, few), modes + points, 0),
            "sweep": (partial(dmapdist.sweep, source, widths, output=place / "swept", overwrite=True), ("walk",), 30),
            "to_anndata": (to_anndata, modes, 0),
            "`dmapdist plan`": (partial(_run, "plan", source), ("walk",), 0),
            "`dmapdist info`": (partial(_run, "info", fit), (), 0),
            "`dmapdist report`": (partial(_run, "report", fit), modes + points, 0),
            "`dmapdist ingest`": (ingest, ("walk",), 2),
            "`dmapdist transform`": (
                partial(_run, "transform", fit, source, place / "out", "--overwrite"), (*modes, *points, "walk"), 20,
            ),
            "`dmapdist refresh`, unchanged": (partial(_run, "refresh", source, place / "series"), ("walk",), 0),
            "`dmapdist clean`": (partial(_run, "clean", place), (), 0),
        }  # fmt: skip
        for name, (job, reads, columns) in jobs.items():
            if _WANTED.search(name) and not (job is to_anndata and count > 10**6):
                ours, io = measure(lambda job=job: bool([job()])), measure(partial(_copy, place, count, reads, columns))
                yield Row(
                    name if "`" in name else f"`{name}`", count, ours, "I/O", _with_start(io) if "`" in name else io
                )
