"""The automatic ε against the best of a sweep, on problems with known spectra."""

from contextlib import suppress

import numpy as np

import dmapdist
from benchmarks.harness import report
from benchmarks.spectra import PROBLEMS, Problem

# (samples, seeds, the problems to run)
SIZES = (
    (10**3, 6, PROBLEMS),
    (10**4, 4, PROBLEMS),
    (10**5, 3, PROBLEMS),
    (10**7, 1, ("interval", "uneven torus", "double well", "weighted")),
)


def mean_errors(problem: Problem, count: int, seeds: int) -> dict[float, float]:
    """By multiple of the automatic ε, for those that work on every seed."""
    errors: dict[float, list[float]] = {factor: [] for factor in (1, 1 / 8, 1 / 3, 3, 8)}
    for seed in range(seeds):
        arguments, automatic = problem.arguments(count, seed), None
        for factor, found in errors.items():
            with suppress(dmapdist.BandwidthError):
                epsilon = factor * automatic if automatic else "auto"
                result = dmapdist.diffusion_map(
                    **arguments, epsilon=epsilon, n_modes=4, tol=1e-3 if count < 10**6 else 1e-4
                )
                automatic = automatic or result.attrs["epsilon"]
                found.append(problem.error(result.rate.values))
    return {factor: float(np.mean(found)) for factor, found in errors.items() if len(found) == seeds}


def bench_epsilon() -> None:
    """root mean square error of four rates, averaged over seeds: automatic ε over the best of ε/8 to 8ε"""
    for count, seeds, names in SIZES:
        for name in names:
            errors = mean_errors(PROBLEMS[name], count, seeds)
            best = min(errors, key=errors.get)
            report(
                samples=count, problem=name, error=errors[1], best_factor=float(best), ratio=errors[1] / errors[best]
            )
