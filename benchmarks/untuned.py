"""Inputs that are awkward for the defaults and the cost model."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.harness import sphere


class Case(NamedTuple):
    make: Callable[[int, int], np.ndarray]
    """From a count and a seed."""
    n_modes: int = 10
    most_samples: int = 10**7
    memory_limit: str = "18GB"


def heavy_tails(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_t(2.5, (count, 3))


def unequal_clusters(count: int, seed: int) -> np.ndarray:
    generator = np.random.default_rng(seed)
    labels = generator.choice(6, count, p=np.array([900, 60, 25, 10, 4, 1]) / 1000)
    return generator.normal(size=(count, 8)) + 6 * np.eye(8)[labels]


def random_walk(count: int, seed: int) -> np.ndarray:
    return np.sin(np.cumsum(0.2 * np.random.default_rng(seed).normal(size=(count, 2)), axis=0))


def swiss_roll(count: int, seed: int) -> np.ndarray:
    turn, height = np.random.default_rng(seed).uniform([4, 0], [14, 20], (count, 2)).T
    return np.column_stack([turn * np.cos(turn), height, turn * np.sin(turn)])


def sorted_roll(count: int, seed: int) -> np.ndarray:
    points = swiss_roll(count, seed)
    return points[np.argsort(points[:, 0])]


def lognormal(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).lognormal(size=(count, 1))


def buried_sphere(count: int, seed: int) -> np.ndarray:
    points = 0.02 * np.random.default_rng([seed, 1]).standard_normal((count, 1000), np.float32)
    points[:, :3] += sphere(count, seed)
    return points


def square(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(size=(count, 2))


CASES = {
    "heavy tails": Case(heavy_tails, memory_limit="21GB"),
    "unequal clusters": Case(unequal_clusters),
    "time-ordered": Case(random_walk),
    "sorted": Case(sorted_roll),
    "1 feature": Case(lognormal),
    "1,000 features": Case(buried_sphere, most_samples=10**5),
    "2 modes": Case(swiss_roll, 2),
    "300 modes": Case(square, 300, 10**6),
}
