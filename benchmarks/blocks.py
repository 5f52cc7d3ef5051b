"""The blocks method against PyKeOps, ASSA and a dense NumPy solve, and on two workers."""

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

import dmapdist
from benchmarks.harness import CORES, fit, folder, real_data, report, sphere, store_points, timed, workers
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.tiling import sort_into_tiles
from dmapdist.operators.blocks import build_blocks
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.runtime.threads import Threads
from dmapdist.solvers.sinkhorn import normalise
from dmapdist.solvers.space import InMemory


def bench_product() -> None:
    """one product, nothing stored and nothing skipped, both on two threads"""
    from pykeops.numpy import LazyTensor

    count, generator = 20_000, np.random.default_rng(0)
    space = Partitioned(Threads(dmapdist.Resources(max_workers=CORES)), CORES)
    for features in (3, 50):
        points, epsilon = generator.normal(size=(count, features)), float(features)
        tiles = [sort_into_tiles(part)[1] for part in np.split(points, CORES)]
        ours = build_blocks(space, Parts(tiles), Gaussian(epsilon, np.zeros(features), 1e-20, 1e-5), spare_memory=0)
        scaled = (np.concatenate([part.points for part in tiles]) / np.sqrt(2 * epsilon)).astype(np.float32)
        theirs = (-LazyTensor(scaled[:, None]).sqdist(LazyTensor(scaled[None]))).exp()
        for width in (1, 16):
            block = generator.random((count, width), dtype=np.float32)
            our_time, our_sums = timed(lambda: ours(Parts(np.split(block, CORES))), 5)  # noqa: B023
            their_time, their_sums = timed(lambda: theirs @ block, 2)  # noqa: B023
            difference = float(np.abs(np.concatenate(our_sums.handles) / their_sums - 1).max())
            report(
                d=features,
                vectors=width,
                ours_s=our_time,
                keops_s=their_time,
                ratio=their_time / our_time,
                difference=difference,
            )


def assa_products(gram: np.ndarray, target: float) -> int:
    """Products until the residual is known to be below the target."""
    u, products = gram.mean(axis=1) ** -0.5, 2
    while np.abs(np.log(u * (ku := gram @ u / len(u)))).max() > target:
        u, products = np.sqrt(1 / ku / (gram @ (1 / ku) / len(u))), products + 2
    return products


def dense_kernel(points: np.ndarray, epsilon: float) -> np.ndarray:
    scaled = (points - points.mean(axis=0)) / np.sqrt(epsilon).astype(points.dtype)
    half_norms, gram = (scaled**2).sum(axis=1) / 2, scaled @ scaled.T.copy()
    for start in range(0, len(gram), 16):
        rows = gram[start : start + 16]
        rows -= half_norms
        rows -= half_norms[start : start + 16, None]
        np.exp(rows, out=rows)
    return gram


def bench_sinkhorn() -> None:
    """exact products for the same residual: a fit's, the same solver from a cold start, and ASSA's"""
    generator = np.random.default_rng(0)
    cases = {"sphere": (sphere(6000), 0.02), "normal": (generator.normal(size=(6000, 2)), 0.1)}
    if data := real_data("ala2_distances45.npz"):
        cases["alanine"] = data["points"][::16].astype(float), 0.03
    for name, (points, epsilon) in cases.items():
        gram, weights = dense_kernel(points, epsilon), np.full((len(points), 1), 1 / len(points))
        for residual in (1e-5, 1e-10):
            settings = {"epsilon": epsilon, "tol": 10 * residual, "method": "blocks", "min_cluster_size": 1}
            ours = fit(points, **settings)[1].attrs["sinkhorn_products"]
            cold = len(normalise(InMemory(), gram.dot, weights, None, target=residual, max_products=99).residuals)
            theirs = assa_products(gram, residual)
            report(data=name, residual=residual, ours=ours, cold=cold, assa=theirs, ratio=ours / theirs)


def dense_fit(points: np.ndarray, epsilon: float, n_modes: int) -> np.ndarray:
    gram = dense_kernel(points, epsilon)
    u = gram.sum(axis=1) ** -0.5
    while np.abs(u * (ku := gram @ u) - 1).max() > 1e-5:
        u = np.sqrt(1 / ku / (gram @ (1 / ku)))
    side = np.sqrt(u / ku)
    operator = LinearOperator(gram.shape, lambda x: side * (gram @ (side * x)), dtype=gram.dtype)
    return -np.log(eigsh(operator, n_modes + 1, which="LA", tol=1e-4)[0][-2::-1]) / epsilon


def bench_dense() -> None:
    """a whole fit of 25,000 alanine frames against a dense float32 kernel, ASSA and eigsh"""
    if data := real_data("ala2_distances45.npz"):
        points = data["points"][::4]
        ours, result = timed(lambda: dmapdist.diffusion_map(points, epsilon=0.03, n_modes=8, method="blocks"), 3)
        theirs, rates = timed(lambda: dense_fit(points, 0.03, 8), 3)
        report(
            ours_s=ours,
            dense_s=theirs,
            ratio=theirs / ours,
            ours=result.rate.values[:3].round(3),
            dense=rates[:3].round(3),
        )


def bench_dihedrals() -> None:
    """all alanine dihedrals, Zarr to Zarr on two workers, against an independent Fourier solve"""
    fourier = np.array([0.037109, 1.144533, 1.888936, 2.878332, 3.378616, 4.596811])
    if data := real_data("ala2_dihedrals.npz"):
        with folder() as place, workers(2, "2GB") as client:
            source = store_points(place / "in", lambda rows, _: data["points"][:rows], len(data["points"]))
            settings = {"n_modes": 6, "epsilon": 0.05, "period": 2 * np.pi, "min_cluster_size": 1, "method": "blocks"}
            seconds, result = fit(source, output=place / "out", client=client, **settings)
            report(seconds=seconds, error=float(np.abs(result.rate.values - fourier).max() / fourier.max()))
