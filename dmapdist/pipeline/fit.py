"""``diffusion_map``: the whole job."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import distributed
import xarray as xr

from dmapdist.errors import InputError
from dmapdist.operators.runner import Runner, open_runner
from dmapdist.operators.staging import stage
from dmapdist.pipeline.job import Job
from dmapdist.pipeline.methods import choose_rider, fit_and_deliver
from dmapdist.pipeline.output import gather_result, store_result
from dmapdist.pipeline.settings import Period, Settings
from dmapdist.pipeline.survey import survey_points
from dmapdist.resources import Resources
from dmapdist.storage.locations import Location
from dmapdist.storage.points import Points
from dmapdist.storage.publish import check_output, publishing
from dmapdist.storage.result import open_result
from dmapdist.storage.scratch import open_scratch
from dmapdist.storage.sources import open_points, with_weights


def diffusion_map(
    points: Any,
    *,
    n_modes: int = 10,
    epsilon: float | str = "auto",
    alpha: float | None = None,
    period: Period = None,
    weights: Any = None,
    kernel: Any = "auto",
    method: str = "auto",
    tol: float = 1e-4,
    min_cluster_size: int | None = None,
    seed: int = 0,
    max_products: int = 2000,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    client: distributed.Client | None = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """The leading modes of the diffusion operator on a set of samples.

    With g(r) = exp(−‖r‖²/2ε) and (Kf)(x) = Σ_j w_j g(x − x_j) f_j, the Markov matrix is
    P = diag(1/Ku) K diag(u). Its eigenpairs Pφ = μφ are scaled so that Σ π φ² = 1, and −ln(μ)/ε is a
    mode's rate (Wormell and Reich, SIAM J. Numer. Anal. 59, 2021).

    Parameters
    ----------
    points
        A path or URL, an array of (sample, feature), or the result of ``open_points``.
    n_modes
        How many modes, not counting the constant one.
    epsilon
        The kernel's variance, in squared units of the data.
    alpha
        None for Sinkhorn weights, u·Ku = 1. A number for the standard weights u = (K1)^−α.
    period
        One period for all features, or a period or None for each.
    weights
        One non-negative number per sample, or the name of such a variable in the input.
    kernel, method
        Which kernel, and how to apply it. A named method is used or refused, never swapped.
    tol
        Each rate is within ``tol`` × the largest rate of the exact operator's.
    min_cluster_size
        Samples are set aside when fewer than this many hold half of a mode. 1 keeps them all.
    seed
        For the solvers' random starts.
    max_products
        The most kernel products for one solve, after which it is an error.
    output
        A Zarr path or URL. The workers write the result there, and the Dataset returned is lazy.
    overwrite
        Allow ``output`` to replace an earlier result.
    client
        A ``distributed.Client``. By default the current one or, failing that, Dask's threads.
    resources
        Limits on memory and workers, and where scratch files go.

    Returns
    -------
    xarray.Dataset
        ``eigenvalue``, ``rate`` and ``residual`` by mode; ``eigenvector`` by sample and mode; ``weight``,
        ``scaling``, ``stationary``, ``isolated`` and ``points`` by sample, in the input's order.

    Examples
    --------
    >>> import numpy as np
    >>> angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)[:, None]
    >>> diffusion_map(angles, n_modes=4, epsilon=0.05, period=2 * np.pi).rate.values.round(3)
    array([0.5, 0.5, 2. , 2. ])
    """
    settings = Settings(n_modes, epsilon, alpha, period, kernel, method, tol, min_cluster_size, seed, max_products)
    resources = resources or Resources()
    labelled = with_weights(points, weights) if isinstance(points, Points) else open_points(points, weights=weights)
    target = None if output is None else Location.of(output, resources.storage_options)
    if target:
        check_output(target, overwrite)
    with open_job(labelled, settings, client, resources, target) as job:
        if target is None:
            return fit_and_deliver(job, partial(gather_result, job))
        with publishing(target, overwrite) as draft:
            fit_and_deliver(job, partial(store_result, job, location=draft))
    return open_result(target.url, storage_options=target.options)


@contextmanager
def open_job(
    points: Points, settings: Settings, client: distributed.Client | None, resources: Resources, output: Location | None
) -> Iterator[Job]:
    """Make the points readable by the workers, and survey them."""
    if points.count <= settings.n_modes:
        raise InputError(f"n_modes={settings.n_modes} needs more than that many samples, and there are {points.count}.")
    with (
        open_runner(client, resources) as runner,
        open_scratch(_scratch_location(points, settings, runner, resources, output)) as scratch,
    ):
        points = points.resolved(runner.run)
        if settings.period is None:
            settings = replace(settings, period=points.period)
        settings.periods(points.features)
        staged = stage(points, runner, scratch)
        survey = survey_points(runner, staged, settings.n_modes, choose_rider(settings, staged, runner.memory))
        yield Job(settings, runner, scratch, points, staged, survey)


def _scratch_location(
    points: Points, settings: Settings, runner: Runner, resources: Resources, output: Location | None
) -> Location:
    name = f"dmapdist-scratch-{uuid.uuid4().hex[:12]}"
    if resources.scratch is not None:
        return Location.of(resources.scratch, resources.storage_options) / name
    if runner.in_process and points.count * 8 * (2 * points.features + settings.n_modes + 8) < runner.memory / 50:
        return Location(f"memory://{name}")
    # Every worker must reach the output, so its neighbourhood is shared.
    return output.sibling(f".{name}") if output else Location.of(tempfile.gettempdir()) / name
