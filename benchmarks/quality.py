"""A scorecard of the default settings, against true answers and peers. Nothing here is timed."""

import logging
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.signal import lfilter
from scipy.stats import spearmanr
from sklearn import datasets
from sklearn.cluster import SpectralClustering
from sklearn.manifold import SpectralEmbedding
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

import dmapdist
from benchmarks.harness import report
from benchmarks.spectra import PROBLEMS, line_rates

logging.getLogger("dmapdist").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "Graph is not fully connected")

MARGIN = 0.03
SEEDS = {300: 20, 1500: 20, 10_000: 3}


def spirals(count: int, noise: float, random_state: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(random_state)
    turn, arm = np.sqrt(generator.uniform(4, 60, count)), np.arange(count) % 2
    points = (turn * (1 - 2 * arm))[:, None] * np.c_[np.cos(turn), np.sin(turn)]
    return points + noise * generator.normal(size=points.shape), arm


def blobs(count: int, noise: float, random_state: int) -> Any:
    return datasets.make_blobs(count, cluster_std=noise, random_state=random_state)


SHAPES: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "circles": (partial(datasets.make_circles, factor=0.5), (0.02, 0.05, 0.07)),
    "moons": (datasets.make_moons, (0.03, 0.06, 0.1)),
    "blobs": (blobs, (0.5, 1.0, 1.5)),
    "spirals": (spirals, (0.2,)),
    "S-curve": (datasets.make_s_curve, (0.0, 0.1)),
    "Swiss roll": (datasets.make_swiss_roll, (0.0, 0.3, 0.6)),
}


def scores(points: np.ndarray, truth: np.ndarray) -> list[float]:
    """Ours and scikit-learn's with ten neighbours: the ARI for classes, or else the first mode's rank correlation."""
    result = dmapdist.diffusion_map(points)
    if truth.dtype.kind == "f":
        peer = SpectralEmbedding(1, n_neighbors=10, random_state=0).fit_transform(points)
        return [abs(spearmanr(modes[:, 0], truth).statistic) for modes in (result.eigenvector, peer)]
    classes = len(set(truth))
    peer = SpectralClustering(classes, affinity="nearest_neighbors", random_state=0).fit_predict(points)
    return [adjusted_rand_score(truth, labels) for labels in (dmapdist.cluster(result, classes).label, peer)]


def bench_shapes() -> None:
    """mean scores beside scikit-learn's, and the seeds on which ours is no more than 0.03 below"""
    for count, seeds in SEEDS.items():
        for name, (make, noises) in SHAPES.items():
            for noise in noises:
                ours, peer = np.transpose([scores(*make(count, noise=noise, random_state=s)) for s in range(seeds)])
                level = f"{np.sum(ours >= peer - MARGIN)}/{seeds}"
                report(samples=count, data=name, noise=noise, ours=ours.mean(), peer=peer.mean(), level=level)


def bench_real() -> None:
    """digits, and the types and the order of a worm's cells"""
    ours, peer = scores(*datasets.load_digits(return_X_y=True))
    report(data="digits", ari=ours, peer=peer)
    path = Path(os.environ.get("DMAPDIST_DATA", "data"), "worm_counts.h5ad")
    if not path.exists():
        print(f"skipped: {path} is absent; set DMAPDIST_DATA")
        return
    import scanpy

    cells = scanpy.read_h5ad(path)
    scanpy.pp.normalize_total(cells)
    scanpy.pp.log1p(cells)
    scanpy.pp.highly_variable_genes(cells, n_top_genes=2000, subset=True)
    scanpy.pp.pca(cells, 30)
    types, hours = cells.obs["cell.type"].cat.codes.to_numpy(), cells.obs["embryo.time"].to_numpy(float)
    for kernel in ("auto", "adaptive"):
        result = dmapdist.diffusion_map(cells.obsm["X_pca"], kernel=kernel)
        known = types[types >= 0]
        nearest = NearestNeighbors(n_neighbors=15).fit(result.eigenvector[types >= 0]).kneighbors()[1]
        right = np.mean([np.bincount(votes).argmax() for votes in known[nearest]] == known)
        order = spearmanr(dmapdist.pseudotime(result, int(hours.argmin())), hours, nan_policy="omit").statistic
        report(data="worm", kernel=result.attrs["kernel"], types_right=right, order=order)


def bench_spectra() -> None:
    """root mean square relative error of four known rates, averaged over five seeds"""
    for name, problem in PROBLEMS.items():
        errors = {}
        for count in (1000, 10_000):
            fits = [dmapdist.diffusion_map(**problem.arguments(count, seed), n_modes=4) for seed in range(5)]
            errors[f"at_{count}"] = float(np.mean([problem.error(fit.rate.values) for fit in fits]))
        report(problem=name, **errors)


def bench_barriers() -> None:
    """the slowest rate of a double well, over the true one and over that with every sample kept; ten seeds"""
    for height in (3, 5):

        def density(x: np.ndarray, height: int = height) -> np.ndarray:
            return np.exp(-height * (x**2 - 1) ** 2)

        x, true = np.linspace(-2, 2, 20_001), line_rates(density, -2, 2, False)[1]
        cumulative, ratios = np.cumsum(density(x)) / density(x).sum(), []
        for seed in range(10):
            points = np.interp(np.random.default_rng(seed).random((10_000, 1)), cumulative, x)
            default, whole = (dmapdist.diffusion_map(points, min_cluster_size=size).rate.item(0) for size in (None, 1))
            ratios.append([default / true, default / whole])
        (low, least), (high, most) = np.min(ratios, axis=0), np.max(ratios, axis=0)
        report(barrier=height, over_true=f"{low:.2f} to {high:.2f}", over_all_kept=f"{least:.3f} to {most:.3f}")


def bench_error_bars() -> None:
    """the share of 200 Ornstein-Uhlenbeck runs in which two errors cover each rate's mean, and its limit"""
    for count, memory in ((2000, 0.0), (10_000, 0.9), (50_000, 0.9)):
        noises = (np.random.default_rng(1000 + seed).normal(size=count + 1000) for seed in range(200))
        series = (lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise)[1000:, None] for noise in noises)
        fits = (dmapdist.diffusion_map(points, n_modes=3, epsilon=0.1) for points in series)
        rates, errors = np.array([[fit.rate, fit.rate_stderr] for fit in fits]).transpose(1, 0, 2)
        mean, limit = ((np.abs(rates - centre) < 2 * errors).mean(axis=0) for centre in (rates.mean(0), [0.5, 1, 1.5]))
        report(samples=count, correlation=memory, given=float(np.isfinite(errors).mean()), mean=mean, limit=limit)
