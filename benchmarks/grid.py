"""The grid method against a specialist's FINUFFT solve, against peers, and against the cost of I/O."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr
from scipy.sparse.linalg import LinearOperator, eigsh

from benchmarks.harness import CORES, fit, folder, peak_memory, real_data, report, sphere, store_points, timed
from benchmarks.peers import outcome, run_tool, subspace_error
from benchmarks.spectra import PROBLEMS, harmonics, uneven_torus, uniform
from dmapdist import Resources

EPSILON, MODES = 0.02, 8


class Fourier:
    """Kernel products by two non-uniform FFTs, no more exact than rates good to 1e-4 need."""

    def __init__(self, points: np.ndarray, length: float) -> None:
        import finufft

        modes = 2 * int(np.sqrt(2 * np.log(1e6) / EPSILON) * length / (2 * np.pi)) + 2
        along = np.exp(-EPSILON / 2 * (2 * np.pi / length * (np.arange(modes) - modes // 2)) ** 2)
        self.symbol, self.products = np.prod(np.meshgrid(*[along] * points.shape[1]), axis=0), 0
        self.plans = [finufft.Plan(kind, self.symbol.shape, eps=1e-5, nthreads=CORES) for kind in (1, 2)]
        for plan in self.plans:
            plan.setpts(*np.ascontiguousarray(points.T * (2 * np.pi / length), float))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        self.products += 1
        return self.plans[1].execute(self.symbol * self.plans[0].execute(values.astype(complex))).real

    def rates(self, count: int) -> np.ndarray:
        u = self(np.ones(count)) ** -0.5
        while np.abs(u * (ku := self(u)) - 1).max() > 1e-4:
            u = np.sqrt(1 / ku / self(1 / ku))
        side = np.sqrt(u / ku)
        operator = LinearOperator((count, count), lambda x: side * self(side * x), dtype=float)
        return -np.log(eigsh(operator, MODES + 1, which="LA", tol=1e-4)[0][-2::-1]) / EPSILON


def bench_expert() -> None:
    """against FINUFFT, ASSA and eigsh; at ten million the baseline is a timed product × its earlier count"""
    for name, make, period, length in (("torus", uneven_torus, 2 * np.pi, 2 * np.pi), ("sphere", sphere, None, 2.8)):
        for count in (10**6, 10**7):
            with folder() as place:
                source = store_points(place / "in", make, count)
                settings = {"epsilon": EPSILON, "n_modes": MODES, "period": period, "overwrite": True}
                ours, result = min(
                    (fit(source, output=place / "out", **settings) for _ in range(2)), key=lambda run: run[0]
                )
                baseline = Fourier(zarr.open_array(source)[:], length)
            if count == 10**6:
                theirs, rates = timed(lambda: baseline.rates(count))  # noqa: B023
                products, extra = (
                    baseline.products,
                    {"difference": float(np.abs(rates - result.rate.values).max() / rates.max())},
                )
            else:
                theirs, extra = products * timed(lambda: baseline(np.ones(count)), 2)[0], {}  # noqa: B023
            report(data=name, samples=count, ours_s=ours, expert_s=theirs, ratio=theirs / ours, **extra)


def bench_peers() -> None:
    """default settings on the sphere, with the error in eight harmonics; peers stop at 12 times our time"""
    for count, peers in ((10**5, ("sklearn", "scanpy", "pydiffmap", "datafold")), (10**6, ("sklearn",))):
        points = sphere(count)
        exact = harmonics(points)
        ours = run_tool("dmapdist", points, n_modes=MODES, warm_up={"method": "grid"})
        runs = {name: run_tool(name, points, 12 * ours["seconds"], n_modes=MODES) for name in ("sklearn_amg", *peers)}
        for name, run in ({"dmapdist": ours} | runs).items():
            error = {"error": subspace_error(run["vectors"], exact)} if "vectors" in run else {}
            report(samples=count, tool=name, **outcome(run), **error, time_ratio=run["seconds"] / ours["seconds"])


def read_twice_and_write(source: Path, like: Path, target: Path) -> float:
    """Seconds, for the same chunks and codecs as the result ``like``, filled from its first chunk."""
    points, pairs = zarr.open_array(source), []
    for name, array in zarr.open_group(like, mode="r").arrays():
        if array.shape[:1] == points.shape[:1]:
            pairs.append(
                (
                    zarr.from_array(target / name, data=array, write_data=False, config={"write_empty_chunks": True}),
                    array[: array.chunks[0]],
                )
            )
    shutil.rmtree(like)
    step = len(pairs[0][1])

    def copy(start: int) -> None:
        points[start : start + step]
        for array, chunk in pairs:
            array[start : start + step] = chunk

    def job() -> None:
        with ThreadPoolExecutor(CORES) as pool:
            for task in (lambda start: len(points[start : start + step]), copy):
                list(pool.map(task, range(0, points.shape[0], step)))
        os.sync()  # a result is flushed to disk before it is published

    os.sync()
    return timed(job)[0]


def bench_scaling() -> None:
    """the uneven torus from a million to a hundred million samples, Zarr to Zarr, beside its I/O alone"""
    for count in (10**6, 10**6, 10**7, 10**8):
        with folder() as place:
            source = store_points(place / "in", uneven_torus, count)
            with peak_memory() as peaks:
                ours, result = fit(source, output=place / "out", epsilon=EPSILON, n_modes=MODES, period=2 * np.pi)
            error = PROBLEMS["uneven torus"].error(result.rate.values)
            io = read_twice_and_write(source, place / "out", place / "copy")
            report(samples=count, ours_s=ours, io_s=io, ratio=ours / io, peak_gb=peaks.total, rate_error=error)


def bench_fine_cube() -> None:
    """a million samples that fill a cube a hundred kernel widths across, within 4 GB"""
    with folder() as place, peak_memory() as peaks:
        source = store_points(place / "in", uniform(1.0, 1.0, 1.0), 10**6)
        settings = {"epsilon": 1e-4, "n_modes": MODES, "resources": Resources(memory_limit="4GB")}
        seconds, result = fit(source, output=place / "out", **settings)
    report(
        method=result.attrs["method"],
        seconds=seconds,
        peak_gb=peaks.total,
        first_rate=float(result.rate[0]),
        known=np.pi**2 / 2,
    )


def bench_audit() -> None:
    """the weighted OPES frames, whole and thinned: the audit's figures beside the true error from the blocks method"""
    if data := real_data("ala2_opes.npz"):
        for step in (1, 12):
            settings = {"weights": data["weights"][::step], "epsilon": 0.05, "period": 2 * np.pi, "min_cluster_size": 1}
            grid, exact = (
                fit(data["points"][::step], method=name, tol=tol, **settings)[1]
                for name, tol in (("grid", 1e-4), ("blocks", 1e-6 if step > 1 else 3e-5))
            )
            audit = {name: value for name, value in grid.attrs.items() if name.startswith("audit")}
            error = float(np.abs(grid.rate - exact.rate).max() / exact.rate.max())
            report(every=step, spacing=grid.attrs["grid_spacing"] / np.sqrt(0.05), true_error=error, **audit)
