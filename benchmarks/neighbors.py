"""The adaptive kernel against scanpy and scikit-learn."""

from typing import Any

import numpy as np

from benchmarks.harness import fit, folder, peak_memory, real_data, report, sphere, store_points, workers
from benchmarks.peers import outcome, run_tool

FEATURES = 50
_FRAME = np.linalg.qr(np.random.default_rng(99).normal(size=(FEATURES, FEATURES)))[0]


def noisy_sphere(count: int, seed: int) -> np.ndarray:
    noise = np.random.default_rng([seed, 1]).standard_normal((count, FEATURES), np.float32)
    return sphere(count, seed) @ _FRAME[:3] + 0.03 * noise


def tree(count: int, seed: int) -> np.ndarray:
    """Fifteen branches of length 1, each thickened in nine directions of its own."""
    shape, generator = np.random.default_rng(7), np.random.default_rng(seed)
    frames = np.array([np.linalg.qr(shape.normal(size=(FEATURES, 10)))[0].T for _ in range(15)])
    roots = np.zeros((15, FEATURES))
    for branch in range(1, 15):
        roots[branch] = roots[(branch - 1) // 2] + frames[(branch - 1) // 2, 0]
    branches = generator.integers(15, size=count)
    local = np.column_stack([generator.uniform(-0.05, 1.05, count), 0.08 * generator.normal(size=(count, 9))])
    points = 0.01 * generator.standard_normal((count, FEATURES), np.float32)
    for branch in range(15):
        points[branches == branch] += roots[branch] + local[branches == branch] @ frames[branch]
    return points


def recall(points: np.ndarray, neighbors: np.ndarray) -> float:
    """Of the nearest 14, which is what scanpy's 15 come to without the sample itself, on 200 samples."""
    rows, centred = np.arange(0, len(points), len(points) // 200), points - points.mean(axis=0)
    norms, hits = np.einsum("ij,ij->i", centred, centred, dtype=float), []
    for batch in np.array_split(rows, 10):
        squared = norms - 2 * centred[batch] @ centred.T
        exact = np.argpartition(squared, 15, axis=1)[:, :15]
        hits += [np.isin(true[true != row], neighbors[row]).mean() for row, true in zip(batch, exact, strict=True)]
    return float(np.mean(hits))


def compare(points: np.ndarray, peers: tuple[str, ...], limit_ratio: float, **extra: Any) -> None:
    ours = run_tool("dmapdist", points, n_modes=10, warm_up={"kernel": "adaptive"})
    runs = {"dmapdist": ours} | {
        f"dmapdist {label}": run_tool("dmapdist", points, n_modes=10, warm_up={"kernel": "adaptive"}, **settings)
        for label, settings in extra.items()
    }
    runs |= {peer: run_tool(peer, points, limit_ratio * ours["seconds"], n_modes=10) for peer in peers}
    for name, run in runs.items():
        found = {"recall": recall(points, run["neighbors"])} if "neighbors" in run else {}
        report(tool=name, **outcome(run), **found, time_ratio=run["seconds"] / ours["seconds"])


def bench_alanine() -> None:
    """all alanine distances, 10 modes, default settings; and with a tol that matches scanpy's residual"""
    if data := real_data("ala2_distances45.npz"):
        compare(data["points"], ("scanpy", "sklearn_amg"), 30, strict={"tol": 1e-9})


def bench_noisy_sphere() -> None:
    """a million samples of a noisy sphere in 50 dimensions; scanpy is stopped at 10.5 times our time"""
    compare(noisy_sphere(10**6, 0).astype(np.float32), ("scanpy",), 10.5)


def bench_tree() -> None:
    """a million samples of a branching tree in 50 dimensions; scanpy is stopped at 10.5 times our time"""
    compare(tree(10**6, 0).astype(np.float32), ("scanpy",), 10.5)


def bench_ten_million() -> None:
    """ten million samples of the tree, Zarr to Zarr, on two workers of 4 GB"""
    with folder() as place:
        source = store_points(place / "in", tree, 10**7)
        with workers(2, "4GB") as client, peak_memory() as peaks:
            seconds, result = fit(source, output=place / "out", client=client)
        report(seconds=seconds, worker_peak_gb=peaks.child, recall=result.attrs["neighbor_recall"])


def bench_cell_types() -> None:
    """blood cell types predicted from 10 modes by 10 nearest neighbours, in repeated cross-validation"""
    from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
    from sklearn.neighbors import KNeighborsClassifier

    if data := real_data("pbmc68k_pca.npz"):
        for name in ("dmapdist", "scanpy"):
            vectors, folds = (
                run_tool(name, data["points"], n_modes=10)["vectors"],
                RepeatedStratifiedKFold(random_state=0),
            )
            report(
                tool=name,
                accuracy=float(cross_val_score(KNeighborsClassifier(10), vectors, data["labels"], cv=folds).mean()),
            )
