"""The adaptive kernel against scanpy and scikit-learn."""

import numpy as np

from benchmarks.harness import sphere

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
