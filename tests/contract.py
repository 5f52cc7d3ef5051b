"""Every kernel and method on one problem, with each kernel's matrix made from its definition."""

import numpy as np
import scipy.sparse
from reference import box, kernel_matrix
from scipy.spatial.distance import cdist
from toy_kernel import Epanechnikov, parabola

import dmapdist

COUNT, EPSILON = 1200, 0.15
POINTS = box(COUNT, (3.0, 1.1))
WEIGHTS = 1 + POINTS[:, 0] * (np.arange(COUNT) % 7) * 0.1
SOURCE, SINK = POINTS[:, 0] < 0.4, POINTS[:, 0] > 2.5


def bump(distance):
    return np.maximum(1 - distance**2 / 9, 0) ** 4


CASES = {
    **{method: {"method": method, "epsilon": EPSILON} for method in ("grid", "blocks", "landmarks")},
    "adaptive": {"kernel": "adaptive"},
    "variable": {"kernel": "variable", "epsilon": EPSILON / 4},
    "radial": {"kernel": dmapdist.RadialKernel(bump, 3.0), "epsilon": EPSILON / 4},
    "precomputed": {"kernel": "precomputed"},
    "toy": {"kernel": Epanechnikov(), "epsilon": EPSILON / 4},
}


def affinities(points):
    matrix = kernel_matrix(points, points, EPSILON / 4)
    return matrix * (matrix > 1e-3)


def fit(case, order=slice(None), scale=1.0, **more):
    """With the rows in another order, or in other units."""
    points, settings = POINTS[order], CASES[case] | more
    data = scale * (scipy.sparse.csr_array(affinities(points)) if case == "precomputed" else points)
    if "epsilon" in settings:
        settings["epsilon"] *= scale**2
    return dmapdist.diffusion_map(data, n_modes=3, weights=WEIGHTS[order], **settings)


def matrix(case, result):
    distances = cdist(POINTS, POINTS)
    if case == "adaptive":
        ranked = np.sort(distances, axis=1)
        linked = distances <= ranked[:, 15:16]
        return (linked | linked.T) * np.exp(-(distances**2) / np.outer(ranked[:, 5], ranked[:, 5]))
    if case == "variable":
        return np.exp(-(distances**2) / (2 * np.outer(result.width, result.width)))
    if case in ("radial", "toy"):
        return {"radial": bump, "toy": parabola}[case](distances / result.epsilon**0.5)
    return affinities(POINTS) if case == "precomputed" else kernel_matrix(POINTS, POINTS, EPSILON)
