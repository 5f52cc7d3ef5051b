"""The landmarks method against blocks, scanpy and other low-rank methods."""

import numpy as np

from benchmarks.spectra import uniform

_WAVES = np.random.default_rng(5).integers(-2, 3, (2, 20)), np.random.default_rng(6).uniform(0, 2 * np.pi, 20)


def curved_torus(count: int, seed: int) -> np.ndarray:
    """In 24 dimensions: the flat torus, and twenty more coordinates that wave over it."""
    angles = uniform(2 * np.pi, 2 * np.pi)(count, seed)
    return np.hstack([np.cos(angles), np.sin(angles), 0.2 * np.cos(angles @ _WAVES[0] + _WAVES[1])])


def lorenz(count: int, seed: int) -> np.ndarray:
    """Ten delays of x in Lorenz-63, 0.02 apart, from a thousand trajectories."""

    def velocity(state: np.ndarray) -> np.ndarray:
        x, y, z = state
        return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    state, series, step = np.random.default_rng(seed).normal([1, 1, 25], size=(1000, 3)).T, [], 0.02
    for _ in range(1500 + -(-count // 1000) + 9):
        first = velocity(state)
        second = velocity(state + step / 2 * first)
        third = velocity(state + step / 2 * second)
        state = state + step / 6 * (first + 2 * second + 2 * third + velocity(state + step * third))
        series.append(state[0])
    return np.lib.stride_tricks.sliding_window_view(np.array(series[1500:]).T, 10, axis=1).reshape(-1, 10)[:count]
