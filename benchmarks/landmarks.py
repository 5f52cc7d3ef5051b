"""The landmarks method against blocks, scanpy and other low-rank methods."""

import itertools
from functools import partial

import numpy as np
import zarr
from threadpoolctl import threadpool_limits

import dmapdist
from benchmarks.harness import CORES, fit, folder, peak_memory, real_data, report, sphere, store_points, timed, workers
from benchmarks.peers import outcome, run_tool, subspace_error
from benchmarks.spectra import harmonics, uniform
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.products import apply_strips
from dmapdist.native.tiles.strips import find_strips
from dmapdist.native.tiles.tiling import sort_into_tiles

_WAVES = np.random.default_rng(5).integers(-2, 3, (2, 20)), np.random.default_rng(6).uniform(0, 2 * np.pi, 20)


def curved_torus(count: int, seed: int) -> np.ndarray:
    """In 24 dimensions: the flat torus, and twenty more coordinates that wave over it."""
    angles = uniform(2 * np.pi, 2 * np.pi)(count, seed)
    return np.hstack([np.cos(angles), np.sin(angles), 0.2 * np.cos(angles @ _WAVES[0] + _WAVES[1])])


def lorenz(count: int, seed: int) -> np.ndarray:
    """Ten delays of x in Lorenz-63, 0.02 apart, from a thousand trajectories."""

    def velocity(state: np.ndarray) -> np.ndarray:
        x, y, z = state
        return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    state, series, step = np.random.default_rng(seed).normal([1, 1, 25], size=(1000, 3)).T, [], 0.02
    for _ in range(1500 + -(-count // 1000) + 9):
        first = velocity(state)
        second = velocity(state + step / 2 * first)
        third = velocity(state + step / 2 * second)
        state = state + step / 6 * (first + 2 * second + 2 * third + velocity(state + step * third))
        series.append(state[0])
    return np.lib.stride_tricks.sliding_window_view(np.array(series[1500:]).T, 10, axis=1).reshape(-1, 10)[:count]


def blocks_estimate(points: np.ndarray, epsilon: float) -> float:
    """Seconds for 7 products of one vector and 8 of sixteen, from timing every fiftieth strip, over two cores."""
    tiles = sort_into_tiles(points.astype(float))[1]
    kernel = Gaussian(epsilon, np.zeros(points.shape[1]), 1e-11, 1e-5)
    strips = find_strips(kernel, tiles, None, tiles=np.arange(25, len(tiles.radii), 50))
    blocks = (np.ones((len(points), width), np.float32) for width in (1, 16))
    one, sixteen = (timed(partial(apply_strips, kernel, tiles, tiles.points, strips, x, x), 2)[0] for x in blocks)
    return 50 * (7 * one + 8 * sixteen) / CORES


def bench_million() -> None:
    """a million samples, default settings; blocks is extrapolated, and scanpy stopped at 10.5 times our time"""
    for make in (curved_torus, lorenz):
        points = make(10**6, 0).astype(np.float32)
        ours, result = min((fit(points) for _ in range(2)), key=lambda run: run[0])
        blocks, scanpy = (
            blocks_estimate(points, result.attrs["epsilon"]),
            run_tool("scanpy", points, 10.5 * ours, n_modes=10),
        )
        report(data=make.__name__, method=result.attrs["method"], ours_s=ours, blocks_s=blocks, ratio=blocks / ours)
        report(tool="scanpy", **outcome(scanpy), ratio=scanpy["seconds"] / ours)


def bench_ten_million() -> None:
    """one and ten million samples, Zarr to Zarr, on two workers of 2 GB"""
    for make, count in itertools.product((curved_torus, lorenz), (10**6, 10**7)):
        with folder() as place:
            source = store_points(place / "in", make, count)
            with workers(2, "2GB") as client, peak_memory() as peaks:
                seconds, result = fit(source, output=place / "out", client=client)
            report(
                data=make.__name__,
                samples=count,
                method=result.attrs["method"],
                seconds=seconds,
                worker_peak_gb=peaks.child,
            )


def bench_alanine() -> None:
    """all alanine distances at ε = 0.03, by each method; best of two, as a virtual machine's fresh memory is slow"""
    if data := real_data("ala2_distances45.npz"):
        for method in ("auto", "landmarks", "blocks"):
            seconds, result = timed(partial(dmapdist.diffusion_map, data["points"], epsilon=0.03, method=method), 2)
            report(asked=method, used=result.attrs["method"], seconds=seconds, rates=result.rate.values[:3].round(4))


def bench_equal_time() -> None:
    """50,000 samples of the sphere, turned into 24 dimensions; the error is in its first eight harmonics"""
    flat, epsilon = sphere(50_000), 0.02
    points = flat @ np.linalg.qr(np.random.default_rng(1).normal(size=(24, 3)))[0].T
    ours = run_tool("dmapdist", points, n_modes=8, epsilon=epsilon, method="landmarks")
    report(tool="dmapdist", **outcome(ours), error=subspace_error(ours["vectors"], harmonics(flat)))
    for name in ("nystrom", "roseland"):
        # More landmarks until the peer has had at least our time.
        for landmarks in (100, 300, 1000, 3000):
            run = run_tool(name, points, 60, n_modes=8, epsilon=epsilon, landmarks=landmarks)
            error = {"error": subspace_error(run["vectors"], harmonics(flat))} if "vectors" in run else {}
            report(tool=name, landmarks=landmarks, **outcome(run), **error)
            if not run["seconds"] < ours["seconds"]:
                break


def travelling_wave(count: int, seed: int, cells: int = 100_000) -> np.ndarray:
    generator = np.random.default_rng(seed)
    phase = (0.05 * (seed * count + np.arange(count)))[:, None].astype(np.float32)
    noise = generator.standard_normal((count, cells), np.float32)
    return 280 + np.sin(phase + np.linspace(0, 60, cells, dtype=np.float32)) + 0.3 * noise


def bench_wide() -> None:
    """5,000 × 100,000 in Zarr on two workers of 1 GB, against one symmetric BLAS product in memory"""
    with folder() as place:
        source = store_points(place / "rows", travelling_wave, 5000)
        field = zarr.open_array(source)[:]
        zarr.create_array(place / "columns", data=field, chunks=(500, 2000), compressors=None)
        with threadpool_limits(CORES):
            blas = timed(partial(np.matmul, field, field.T))[0]
        del field
        for chunking, delays in (("columns", 0), ("columns", 50), ("rows", 0)):
            with workers(2, "1GB") as client, peak_memory() as peaks:
                points = dmapdist.open_points(place / chunking, delays=delays)
                seconds, _ = fit(points, output=place / "out", overwrite=True, client=client)
            report(
                chunks=chunking,
                delays=delays,
                ours_s=seconds,
                blas_s=blas,
                ratio=seconds / blas,
                worker_peak_gb=peaks.child,
            )
