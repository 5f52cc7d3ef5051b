"""Problems whose generator has a known spectrum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from benchmarks.harness import sphere
from benchmarks.untuned import swiss_roll


class Problem(NamedTuple):
    draw: Callable[[int, int], np.ndarray]
    """From a count and a seed."""
    rates: np.ndarray
    period: float | None = None
    weigh: Callable[[np.ndarray], np.ndarray] | None = None

    def arguments(self, count: int, seed: int) -> dict[str, Any]:
        points = self.draw(count, seed)
        return {"points": points, "period": self.period, "weights": self.weigh and self.weigh(points)}

    def error(self, rates: np.ndarray) -> float:
        """The root mean square of the relative errors."""
        return float(np.sqrt(np.mean((rates / self.rates[: len(rates)] - 1) ** 2)))


def line_rates(density: Callable[[np.ndarray], np.ndarray], low: float, high: float, periodic: bool) -> np.ndarray:
    """Of ½Δ + ½∇log p·∇, 0 included, by finite volumes on two meshes and Richardson's extrapolation."""

    def on_mesh(cells: int) -> np.ndarray:
        step = (high - low) / cells
        centres = low + step * (np.arange(cells) + 0.5)
        faces = density(centres + step / 2) * np.append(np.ones(cells - 1), periodic)
        difference = np.roll(np.eye(cells), 1, axis=1) - np.eye(cells)
        stiffness = difference.T * faces @ difference / (2 * step**2)
        return scipy.linalg.eigh(stiffness, np.diag(density(centres)), eigvals_only=True)[:16]

    return (4 * on_mesh(400) - on_mesh(200)) / 3


def product_rates(*lines: np.ndarray) -> np.ndarray:
    return np.sort(sum(np.ix_(*lines)).ravel())[1:]


def double_well(x: np.ndarray) -> np.ndarray:
    return np.exp(-3 * (x**2 - 1) ** 2)


def draw_double_well(count: int, seed: int) -> np.ndarray:
    x = np.linspace(-2, 2, 20_001)
    cumulative = np.cumsum(double_well(x))
    return np.interp(np.random.default_rng(seed).uniform(0, cumulative[-1], (count, 1)), cumulative, x)


def uneven_torus(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).vonmises(0, [1.0, 0.5], (count, 2))


def uniform(*sides: float) -> Callable[[int, int], np.ndarray]:
    return lambda count, seed: np.random.default_rng(seed).uniform(size=(count, len(sides))) * sides


def normal(features: int) -> Callable[[int, int], np.ndarray]:
    return lambda count, seed: np.random.default_rng(seed).normal(size=(count, features))


def circle(count: int, seed: int) -> np.ndarray:
    angles = uniform(2 * np.pi)(count, seed)
    return np.hstack([np.cos(angles), np.sin(angles)])


def _roll_rates() -> np.ndarray:
    """The Swiss roll is a flat strip, on which samples thin out as the turns widen."""
    turns = np.linspace(4, 14, 2001)
    lengths = (turns * np.hypot(turns, 1) + np.arcsinh(turns)) / 2
    along = line_rates(lambda s: 1 / np.hypot(np.interp(s, lengths, turns), 1), lengths[0], lengths[-1], False)
    return product_rates(along, (np.pi * np.arange(4) / 20) ** 2 / 2)


def round_torus(count: int, seed: int) -> np.ndarray:
    angles = uniform(2 * np.pi, 2 * np.pi)(count, seed)
    return np.hstack([np.cos(angles), np.sin(angles)])


def harmonics(points: np.ndarray) -> np.ndarray:
    """The sphere's first eight modes."""
    x, y, z = points.T
    return np.column_stack([x, y, z, x * y, y * z, z * x, x * x - y * y, 3 * z * z - 1])


def _von_mises_rates(concentration: float) -> np.ndarray:
    return line_rates(lambda x: np.exp(concentration * np.cos(x)), 0, 2 * np.pi, True)


_K = np.arange(12)
PROBLEMS = {
    "flat torus": Problem(uniform(2 * np.pi, 2 * np.pi), product_rates(*[np.arange(-4, 5) ** 2 / 2] * 2), 2 * np.pi),
    "uneven torus": Problem(uneven_torus, product_rates(_von_mises_rates(1), _von_mises_rates(0.5)), 2 * np.pi),
    "circle": Problem(circle, np.repeat(_K[1:], 2) ** 2 / 2),
    "sphere": Problem(sphere, np.repeat(_K * (_K + 1) / 2, 2 * _K + 1)[1:]),
    "torus in 4-D": Problem(round_torus, product_rates(*[np.arange(-4, 5) ** 2 / 2] * 2)),
    "Swiss roll": Problem(swiss_roll, _roll_rates()),
    "interval": Problem(uniform(1.0), (np.pi * _K[1:]) ** 2 / 2),
    "rectangle": Problem(uniform(1.6, 1.0), product_rates((np.pi * _K / 1.6) ** 2 / 2, (np.pi * _K) ** 2 / 2)),
    "normal 1-D": Problem(normal(1), _K[1:] / 2),
    "normal 2-D": Problem(normal(2), product_rates(_K / 2, _K / 2)),
    "double well": Problem(draw_double_well, line_rates(double_well, -2, 2, False)[1:]),
    "weighted": Problem(uniform(2 * np.pi), _von_mises_rates(2)[1:], 2 * np.pi, lambda x: np.exp(2 * np.cos(x[:, 0]))),
}
