"""Whole fits of inputs that nothing was tuned to, beside scikit-learn, and through each interface."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import zarr

import dmapdist
from benchmarks.harness import fit, folder, peak_memory, report, sphere, timed, workers


def inputs(count: int) -> dict[str, tuple[np.ndarray, int]]:
    """Points, and the modes to ask for."""
    generator = np.random.default_rng(count)
    sizes = generator.choice(6, count, p=np.array([900, 60, 25, 10, 4, 1]) / 1000)
    turn = generator.uniform(4, 14, count)
    roll = np.column_stack([turn * np.cos(turn), generator.uniform(0, 20, count), turn * np.sin(turn)])
    wide = generator.standard_normal((min(count, 20_000), 1000), np.float32)
    return {
        "heavy tails": (generator.standard_t(2.5, (count, 3)), 10),
        "unequal clusters": (generator.normal(size=(count, 8)) + 6 * np.eye(8)[sizes], 10),
        "time-ordered": (np.sin(np.cumsum(0.2 * generator.normal(size=(count, 2)), axis=0)), 10),
        "sorted": (roll[np.argsort(turn)], 10),
        "1 feature": (generator.lognormal(size=(count, 1)), 10),
        "1,000 features": (0.02 * wide + np.pad(sphere(len(wide)), [(0, 0), (0, 997)]).astype(np.float32), 10),
        "2 modes": (roll, 2),
        "300 modes": (generator.uniform(size=(count, 2)), 300),
    }


def bench_inputs() -> None:
    """default settings against SpectralEmbedding with 15 neighbours: by ARPACK at 1,000 samples, else by AMG"""
    from sklearn.manifold import SpectralEmbedding

    for count in (10**3, 10**5):
        for name, (points, n_modes) in inputs(count).items():
            with peak_memory() as peaks:
                ours, result = timed(partial(dmapdist.diffusion_map, points, n_modes=n_modes), 2)
            how = f"{result.attrs['kernel']}/{result.attrs['method']}"
            figures = {"input": name, "samples": len(points), "how": how, "ours_s": ours, "peak_gb": peaks.total}
            if not os.environ.get("DMAPDIST_NO_PEERS"):
                peer = SpectralEmbedding(
                    n_modes, n_neighbors=15, eigen_solver="amg" if count > 10**3 else None, n_jobs=2
                )
                figures["sklearn_s"] = timed(partial(peer.fit, points))[0]
                figures["ratio"] = figures["sklearn_s"] / ours
            report(**figures)


def bench_interfaces() -> None:
    """100,000 samples of a Swiss roll by each interface; commands include starting Python and any workers"""
    points = inputs(10**5)["2 modes"][0]
    report(interface="function", seconds=timed(lambda: dmapdist.diffusion_map(points), 2)[0])
    report(interface="estimator", seconds=timed(lambda: dmapdist.DiffusionMap(10).fit_transform(points))[0])
    with folder() as place:
        for rows in (100, len(points)):
            zarr.create_array(place / "in", data=points, chunks=(rows, 3), overwrite=True)
            report(
                interface=f"Zarr, {rows} rows a chunk",
                seconds=fit(place / "in", output=place / "out", overwrite=True)[0],
            )
        with workers(2, "2GB") as client:
            report(
                interface="cluster", seconds=timed(lambda: dmapdist.diffusion_map(place / "in", client=client), 2)[0]
            )
        for options in ([], ["--workers", "2"]):
            command = [sys.executable, "-m", "dmapdist", "run", place / "in", place / "out", "--overwrite", *options]
            seconds = timed(partial(subprocess.run, command, check=True, capture_output=True))[0]
            report(interface=" ".join(["command", *options]), seconds=seconds)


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
        command = [sys.executable, "-m", "dmapdist", "run", place / "in.npy", place / "out"]
        cold = os.environ | {"NUMBA_CACHE_DIR": str(place / "cache")}
        report(first_run_s=timed(partial(subprocess.run, command, env=cold, check=True, capture_output=True))[0])
