"""Run a small job of each kind, so that numba's cache holds the loops that large ones need."""

import itertools
from typing import Any

import numpy as np

import dmapdist

_SAMPLES, _MODES = 6000, 10


def compile_ahead() -> None:
    """numba compiles a loop for each type of its arguments, so points and products come in both precisions."""
    angles = np.random.default_rng(0).uniform(0, [2 * np.pi, 1], (_SAMPLES, 2))
    tube = np.column_stack([np.cos(angles[:, 0]), np.sin(angles[:, 0]), angles[:, 1]])
    tube[0] = 9  # a stray
    turned = tube @ np.linalg.qr(np.random.default_rng(0).normal(size=(12, 3)))[0].T
    jobs: list[tuple[np.ndarray, dict[str, Any]]] = [
        (angles, {"method": "grid", "epsilon": 0.02}),
        (tube, {"method": "grid", "epsilon": 0.05}),
        (turned, {"method": "blocks", "epsilon": 0.003}),
        (turned, {"method": "landmarks", "epsilon": 0.05}),
        (turned, {"kernel": "adaptive"}),
        (turned, {}),
    ]
    for (points, settings), (dtype, tol) in itertools.product(jobs, [(np.float32, 1e-3), (np.float64, 1e-6)]):
        tol = 1e-3 if settings.get("method") in ("grid", "landmarks") else tol
        result = dmapdist.diffusion_map(points.astype(dtype), n_modes=_MODES, tol=tol, **settings)
        dmapdist.transform(result, points[:200].astype(dtype) + 0.01)
        dmapdist.evolve(result, angles, steps=2)
        dmapdist.committor(result, angles[:, 1] < 0.1, angles[:, 1] > 0.9)
