"""The functions that work on a result: their speed beside the fit and beside peers, and their answers on real data."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np

import dmapdist
from benchmarks.harness import fit, folder, peak_memory, real_data, report, sphere, store_points, timed
from benchmarks.spectra import round_torus

DATAFOLD = """
import sys, time, numpy as np
from datafold.dynfold import DiffusionMaps
from datafold.pcfold import GaussianKernel
points, new, epsilon = np.load(sys.argv[1]), np.load(sys.argv[2]), float(sys.argv[3])
kernel = GaussianKernel(epsilon, distance={"cut_off": np.sqrt(2 * epsilon * np.log(1e4))})
model = DiffusionMaps(kernel, n_eigenpairs=11).fit(points)
start = time.perf_counter()
for part in np.array_split(new, len(new) // 20_000):
    model.transform(part)
print(time.perf_counter() - start)
"""


def bench_transform() -> None:
    """a million new points on a fit of 10,000 from the sphere; the peers do a tenth of them, and are scaled up"""
    from pydiffmap.diffusion_map import DiffusionMap

    points, new, epsilon = sphere(10_000), sphere(10**6, 1), 0.01
    result = dmapdist.diffusion_map(points, epsilon=epsilon)
    ours = timed(lambda: dmapdist.transform(result, new), 3)[0]
    model = DiffusionMap.from_sklearn(n_evecs=10, epsilon=epsilon / 2, k=64, neighbor_params={"n_jobs": -1}).fit(points)
    theirs = 10 * timed(lambda: model.transform(new[::10]))[0]
    report(peer="pydiffmap", ours_s=ours, theirs_s=theirs, ratio=theirs / ours)
    if python := os.environ.get("DMAPDIST_DATAFOLD_PYTHON"):
        with folder() as place:
            np.save(place / "fit.npy", points)
            np.save(place / "new.npy", new[::10])
            command = [python, "-c", DATAFOLD, place / "fit.npy", place / "new.npy", str(epsilon)]
            theirs = 10 * float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])
        report(peer="datafold", ours_s=ours, theirs_s=theirs, ratio=theirs / ours)


def against_the_fit(source: Path, place: Path, repeats: int, **settings: object) -> None:
    """Each function on one column, from a stored result to Zarr."""
    fitting, result = timed(
        lambda: dmapdist.diffusion_map(source, output=place / "fit", overwrite=True, **settings), repeats
    )
    report(function="fit", seconds=fitting, method=result.method, epsilon=result.epsilon)
    x, one, out = result.points[:, 0].values, result.isel(mode=[0]), {"output": place / "out", "overwrite": True}
    low, high = x < np.quantile(x, 0.1), x > np.quantile(x, 0.9)
    calls: dict[str, Callable[[], object]] = {
        "transform": lambda: dmapdist.transform(one, source, **out),
        "gradient": lambda: dmapdist.gradient(one, source, **out),
        "extend": lambda: dmapdist.extend(result, x, source, **out),
        "inverse_transform": lambda: dmapdist.inverse_transform(result, one.eigenvector, **out),
        "embed": lambda: dmapdist.embed(result, 1.0, **out),
        "independent_modes": lambda: dmapdist.independent_modes(result, 2),
        "patterns": lambda: dmapdist.patterns(result, x),
        "cluster": lambda: dmapdist.cluster(result, **out),
        "pseudotime": lambda: dmapdist.pseudotime(result, 0, **out),
        "evolve": lambda: dmapdist.evolve(result, x, 1.0, **out),
        "apply_function": lambda: dmapdist.apply_function(result, lambda rate: 1 / (1 - rate), x, **out),
        "committor": lambda: dmapdist.committor(result, low, high, **out),
        "passage_time": lambda: dmapdist.passage_time(result, high, **out),
    }
    for name, call in calls.items():
        with peak_memory() as peaks:
            seconds = timed(call, repeats)[0]
        report(function=name, seconds=seconds, over_fit=seconds / fitting, peak_gb=peaks.total)


def bench_functions() -> None:
    """a million samples on the sphere, with the default settings"""
    with folder() as place:
        against_the_fit(store_points(place / "in", sphere, 10**6), place, 2)


def bench_tiles() -> None:
    """the same on a flat torus in four features, where there is no lattice; DMAPDIST_SAMPLES sets their number"""
    count = int(os.environ.get("DMAPDIST_SAMPLES", 10**6))
    with folder() as place:
        against_the_fit(store_points(place / "in", round_torus, count), place, 1, epsilon=600 / count, method="blocks")


def bench_many_modes() -> None:
    """500 modes of a million samples on a torus, Zarr to Zarr, then time scales and a forecast from 60 of them"""
    steps = np.random.default_rng(0).normal(size=(10**6, 2)) * 0.1**0.5
    walk = np.cumsum(steps, axis=0) % (2 * np.pi)
    with folder() as place, peak_memory() as peaks:
        source = store_points(place / "in", lambda rows, chunk: walk[chunk * rows : (chunk + 1) * rows], len(walk))
        series = dmapdist.open_points(source, time=0.1)
        seconds, result = fit(series, n_modes=500, epsilon=0.01, period=2 * np.pi, output=place / "fit")
        report(step="fit", seconds=seconds, method=result.method, last_rate=float(result.rate[-1]), peak_gb=peaks.total)
        result = result.isel(mode=slice(60))
        seconds, times = timed(lambda: dmapdist.timescales(result, 1))
        report(step="timescales", seconds=seconds, found=times.values[:6].round(2), known="2 2 2 2 1 1")
        seconds, found = timed(lambda: dmapdist.forecast(result, np.cos(walk[:, 0]), walk[:1000], 20))
        error = np.abs(found["mean"] - np.outer(np.cos(walk[:1000, 0]), np.exp(-found.lead_time / 2)))
        report(step="forecast", seconds=seconds, mean_error=float(error.mean()), peak_gb=peaks.total)


def bench_timescales() -> None:
    """alanine dipeptide: the ten runs' slowest relaxation times in ps, beside a Markov model on a 30 × 30 grid"""
    if data := real_data("ala2_dihedrals.npz"):
        runs = data["trajectory"]
        series = dmapdist.open_points(data["points"], trajectory=runs, time=data["time"])
        result = dmapdist.diffusion_map(series, n_modes=50, epsilon=0.02, period=2 * np.pi)
        cells = np.floor(data["points"] % (2 * np.pi) / (2 * np.pi / 30)) @ [30, 1]
        states = np.unique(cells, return_inverse=True)[1]
        for times in dmapdist.timescales(result, [1, 2, 5, 10, 20]):
            lag, counts = int(times.lag), np.zeros((states.max() + 1,) * 2)
            np.add.at(counts, (states[:-lag], states[lag:]), runs[:-lag] == runs[lag:])
            counts += counts.T
            roots = np.sort(np.abs(np.linalg.eigvals(counts / counts.sum(axis=1, keepdims=True))))[-2:-4:-1]
            report(
                lag=lag,
                ours=times.values[:2].round(2),
                stderr=times.stderr.values[:2].round(2),
                markov_model=(-lag / np.log(roots)).round(2),
            )


def bench_reweighting() -> None:
    """alanine dipeptide under an OPES bias: the free energy of the basin 0 < φ < 2, in kT, before and after"""
    if data := real_data("ala2_opes.npz"):
        for weights in (None, data["weights"]):
            result = dmapdist.diffusion_map(data["points"], n_modes=3, epsilon=0.05, period=2 * np.pi, weights=weights)
            shares = np.exp(-dmapdist.free_energy(result, data["points"][:, 0], np.arange(-4, 5, 2)).values)
            report(
                reweighted=weights is not None,
                basin_share=shares[2],
                basin_kt=np.log((1 - shares[2]) / shares[2]),
                effective_samples=round(result.effective_sample_size),
                rates=result.rate.values.round(4),
                clusters=dmapdist.cluster(result).cluster_weight.values.round(4),
            )


def bench_nino() -> None:
    """Niño 3.4: trained on 1870–1979 and tested on 1980–2019; RMS error in °C, and correlation"""
    if data := real_data("nino34.npz"):
        series, split, delays, leads = data["points"].astype(float), 12 * 110, 5, 12
        training = dmapdist.open_points(series[:split], delays=delays)
        result = dmapdist.diffusion_map(training, n_modes=80, kernel="gaussian")
        found = dmapdist.forecast(result, series[:split, 0], series[split - delays : -leads], leads)
        windows = np.lib.stride_tricks.sliding_window_view(series[:, 0], delays + 1)
        design = np.c_[np.ones(len(windows)), windows]
        for lead in (1, 3, 6, 9, 12):
            truth = series[split + lead : len(series) - leads + lead, 0]
            slopes = np.linalg.lstsq(design[: split - delays - lead], series[delays + lead : split, 0], rcond=None)[0]
            forecasts = {
                "diffusion": found["mean"].sel(lead=lead).values,
                "autoregression": design[split - delays : -leads] @ slopes,
                "persistence": series[split:-leads, 0],
            }
            skill = {
                name: f"{np.sqrt(np.mean((values - truth) ** 2)):.2f}/{np.corrcoef(values, truth)[0, 1]:.2f}"
                for name, values in forecasts.items()
            }
            report(lead=lead, **skill, stated_spread=float(np.sqrt((found["std"].sel(lead=lead) ** 2).mean())))
