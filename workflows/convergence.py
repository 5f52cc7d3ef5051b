"""Measure how diffusion maps converge, and draw it: python workflows/convergence.py FOLDER [--workers N].

Most cases use the density ρ ∝ exp(0.8 cos 2πx + 0.4 sin 4πx) on a circle of length 1. An even grid with weights ρ
gives the limit of infinitely many samples, and a Fourier solve gives the limit of that as ε → 0.
"""

import argparse
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask.array
import numpy as np
from distributed import Client, LocalCluster

import dmapdist

GRID = np.arange(2048) / 2048
FREQUENCIES = 2 * np.pi * np.fft.fftfreq(len(GRID), 1 / len(GRID))
ON_CIRCLE = {"n_modes": 4, "period": 1, "min_cluster_size": 1}
PROBES = 1000
"""Sup norms are taken over this many of the samples."""
Fit = Callable[..., Any]
"""``diffusion_map``, told where to run."""


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    @property
    def slope(self) -> float:
        return float(np.polyfit(np.log(self.x), np.log(self.y), 1)[0])


def density(x: np.ndarray) -> np.ndarray:
    return np.exp(0.8 * np.cos(2 * np.pi * x) + 0.4 * np.sin(4 * np.pi * x))


def generator_rates() -> np.ndarray:
    """Of ½Δ + ½∇log ρ·∇, as the spectrum of −½Δ + ½(Δ√ρ)/√ρ in a Fourier basis."""
    root, waves = np.sqrt(density(GRID)), np.arange(-40, 41)
    potential = np.fft.fft(np.fft.ifft(-(FREQUENCIES**2) * np.fft.fft(root)).real / root) / len(GRID)
    return np.linalg.eigvalsh(np.diag((2 * np.pi * waves) ** 2) + potential[waves[:, None] - waves])[1:5] / 2


def compact_kernel(mixture: float) -> dmapdist.RadialKernel:
    """b(r) + mixture × b(2r) with b = (1 − r²)⁴, scaled to unit variance. At 0.778384 its kurtosis is 3."""

    def shape(r: np.ndarray) -> np.ndarray:
        return np.maximum(1 - r**2, 0) ** 4 + mixture * np.maximum(1 - 4 * r**2, 0) ** 4

    r = np.linspace(-1, 1, 4001)
    cutoff = float(np.sqrt(shape(r).sum() / (r**2 @ shape(r))))
    return dmapdist.RadialKernel(lambda distance: shape(distance / cutoff), cutoff)


def limit(fit: Fit, epsilon: float, **settings: Any) -> Any:
    return fit(GRID[:, None], weights=density(GRID), epsilon=epsilon, tol=1e-9, **ON_CIRCLE, **settings)


def even_sphere(count: int) -> np.ndarray:
    height, angle = 1 - (2 * np.arange(count) + 1) / count, np.pi * (3 - 5**0.5) * np.arange(count)
    return np.c_[np.sqrt(1 - height**2) * np.cos(angle), np.sqrt(1 - height**2) * np.sin(angle), height]


def bias(fit: Fit, epsilons: Sequence[float]) -> dict[str, Curve]:
    """The largest relative error of the first rates, without sampling noise."""

    def curve(widths: np.ndarray, fit_at: Fit, exact: np.ndarray | float) -> Curve:
        return Curve(
            widths, np.array([np.abs(fit_at(epsilon=width).rate.values / exact - 1).max() for width in widths])
        )

    cases: dict[str, dict[str, Any]] = {
        "standard, α = ½": {"alpha": 0.5},
        "Sinkhorn": {},
        "Sinkhorn, compact kernel": {"kernel": compact_kernel(0.0)},
        "Sinkhorn, compact with kurtosis 3": {"kernel": compact_kernel(0.778384)},
    }
    widths, exact, sphere = np.array(epsilons), generator_rates(), even_sphere(6000)
    curves = {name: curve(widths, partial(limit, fit, **settings), exact) for name, settings in cases.items()}
    # The sphere is ten times the size.
    on_sphere = curve(100 * widths, partial(fit, sphere, n_modes=3), 1.0)
    return curves | {"Sinkhorn, unit sphere": on_sphere}


def draw(count: int, seed: int) -> dask.array.Array:
    """Independent samples of ρ, made by the workers."""
    edges = np.arange(4097) / 4096
    shares = np.append(0, np.cumsum(density((edges[1:] + edges[:-1]) / 2)))
    uniform = dask.array.random.default_rng(seed).random((count, 1), chunks=(2**19, 1))
    return uniform.map_blocks(partial(np.interp, xp=shares / shares[-1], fp=edges), dtype=float)


def sampling(fit: Fit, counts: Sequence[int], epsilons: Sequence[float], repeats: int) -> dict[str, Curve]:
    """Errors against the limit at the same ε, as root mean squares over repeats. One of the lists has one entry."""
    errors = []
    for epsilon in epsilons:
        exact = limit(fit, epsilon)
        smoothed = np.fft.ifft(np.fft.fft(density(GRID)) * np.exp(-epsilon * FREQUENCIES**2 / 2)).real
        degree = smoothed / smoothed.mean() * np.sqrt(2 * np.pi * epsilon)
        for count in counts:
            trials = [_trial(fit, draw(count, count + seed), exact, degree) for seed in range(repeats)]
            errors.append(np.sqrt(np.mean(np.square(trials), axis=0)))
    along = np.array(counts if len(counts) > 1 else epsilons)
    names = "rates", "first mode, sup norm", "kernel operator on 1, sup norm"
    return {name: Curve(along, column) for name, column in zip(names, np.transpose(errors), strict=True)}


def _trial(fit: Fit, points: dask.array.Array, exact: Any, degree: np.ndarray) -> list[float]:
    settings = ON_CIRCLE | {"epsilon": exact.epsilon, "tol": 1e-5}
    result = fit(points, **settings).isel(sample=slice(PROBES))
    x, mode = result.points.values[:, 0], result.eigenvector.values[:, 0]
    wanted = np.interp(x, GRID, exact.eigenvector.values[:, 0], period=1)
    # With α = 1 the scaling is 1/(K1).
    sums = 1 / fit(points, **settings | {"alpha": 1, "n_modes": 1}).scaling.values[:PROBES]
    return [
        np.sqrt(np.mean((result.rate.values / exact.rate.values - 1) ** 2)),
        np.abs(mode * np.sign(mode @ wanted) - wanted).max(),
        np.abs(sums / np.interp(x, GRID, degree, period=1) - 1).max(),
    ]


def sinkhorn(fit: Fit) -> dict[str, Curve]:
    """max |log(u·Ku)| after each kernel product, on 700 normal points in the plane, each from u = 1."""
    points, epsilon, target = np.random.default_rng(0).normal(size=(700, 2)), 0.1, 1e-10
    kernel = np.exp(-np.square(points[:, None] - points).sum(axis=2) / (2 * epsilon)) / len(points)

    def plain(ku: np.ndarray) -> np.ndarray:
        """Alternate scalings converge to a pair whose geometric mean is the answer."""
        return 1 / (kernel @ (1 / ku))

    def assa(ku: np.ndarray) -> np.ndarray:
        return np.sqrt(1 / ku / (kernel @ (1 / ku)))

    curves, start = {}, kernel.sum(axis=1) ** -0.5
    for name, step in {"plain iteration": plain, "ASSA": assa}.items():
        u, residuals = start, [np.inf]
        while residuals[-1] > target and len(residuals) <= 30:
            mean = np.sqrt(u / (kernel @ u)) if step is plain else u
            residuals.append(np.abs(np.log(mean * (kernel @ mean))).max())
            u = step(kernel @ u)
        curves[name] = Curve(2 * np.arange(1, len(residuals)), np.array(residuals[1:]))
    settings = {"epsilon": epsilon, "tol": 10 * target, "method": "blocks", "min_cluster_size": 1}
    ours = fit(points, **settings).sinkhorn_residual.values
    ours = ours[: np.argmax(ours <= target) + 1]
    return curves | {"dmapdist": Curve(np.arange(1, len(ours) + 1), ours)}


def plot(path: Path, curves: dict[str, Curve], x_label: str, y_label: str, powers: bool = True) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        label = f"{name}: slope {curve.slope:.2f}" if powers else name
        axes.plot(*curve, "o-", markersize=3, label=label)
        print(f"{path.stem}: {label}; last point ({curve.x[-1]:g}, {curve.y[-1]:.2g})", flush=True)
    axes.set(xscale="log" if powers else "linear", yscale="log", xlabel=x_label, ylabel=y_label)
    axes.legend(fontsize="small", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how diffusion maps converge, and draw it.")
    parser.add_argument("folder", type=Path, help="for the figures")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, help="start this many worker processes, on loopback")
    where.add_argument("--scheduler", help="the address of a Dask cluster")
    parser.add_argument("--scratch", help="a folder that every worker reaches")
    parser.add_argument("--largest", type=int, default=7, help="go up to ten to this power of samples (default: 7)")
    parser.add_argument("--repeats", type=int, default=8, help="draws at each size (default: 8)")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        address = options.scheduler
        if options.workers:
            private = {
                "host": "127.0.0.1",
                "dashboard_address": None,
                "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
            }
            address = stack.enter_context(LocalCluster(n_workers=options.workers, threads_per_worker=1, **private))
        client = stack.enter_context(Client(address, set_as_default=False)) if address else None
        fit = partial(dmapdist.diffusion_map, client=client, resources=dmapdist.Resources(scratch=options.scratch))
        folder, repeats, largest = options.folder, options.repeats, options.largest
        plot(folder / "bias.png", bias(fit, 1e-4 * 2.0 ** np.arange(-1, 4)), "ε", "relative error of the rates")
        plot(folder / "sinkhorn.png", sinkhorn(fit), "kernel products", "max |log(u·Ku)|", powers=False)
        by_width = sampling(fit, [10 ** min(largest, 5)], 4e-3 / 4.0 ** np.arange(5), repeats)
        plot(folder / "sampling-epsilon.png", by_width, "ε", "relative error")
        by_count = sampling(fit, [10**power for power in range(3, largest + 1)], [1e-3], repeats)
        plot(folder / "sampling-count.png", by_count, "samples", "relative error")


if __name__ == "__main__":
    main()
