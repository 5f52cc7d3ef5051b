"""``diffusion_map``: the whole job."""

import os
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import distributed
import xarray as xr
from dask.tokenize import tokenize

from dmapdist.pipeline.alignment import align
from dmapdist.pipeline.checkpoints import Checkpoints
from dmapdist.pipeline.job import Fit, Job
from dmapdist.pipeline.methods import Delivered, fit_and_deliver
from dmapdist.pipeline.opening import open_job, resolve_input
from dmapdist.pipeline.output import gather_result, store_result
from dmapdist.pipeline.precomputed_fit import as_affinities, row_numbers
from dmapdist.pipeline.reference import Reference
from dmapdist.pipeline.settings import Period, Settings
from dmapdist.pipeline.target import target_kind
from dmapdist.pipeline.warm_start import plan_warm_start
from dmapdist.progress import log
from dmapdist.resources import Resources
from dmapdist.storage.locations import Location
from dmapdist.storage.publish import check_output, claim_output, publish
from dmapdist.storage.recipe import Recipe
from dmapdist.storage.result import open_result
from dmapdist.storage.scratch import Scratch
from dmapdist.storage.workspace import COMMIT, workspace_of
from dmapdist.version import __version__


def diffusion_map(
    points: Any,
    *,
    n_modes: int = 10,
    epsilon: float | str = "auto",
    alpha: float | None = None,
    period: Period = None,
    weights: Any = None,
    target: Any = None,
    kernel: Any = "auto",
    method: str = "auto",
    tol: float = 1e-4,
    min_cluster_size: int | None = None,
    like: Any = None,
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
    target
        The invariant density to aim for in place of the samples' own: ``"uniform"``, log p per sample, or
        a function that gives log p for an array of points. p need not be normalised.
    kernel, method
        Which kernel, and how to apply it. A named method is used or refused, never swapped.
    tol
        Each rate is within ``tol`` × the largest rate of the exact operator's.
    min_cluster_size
        Samples are set aside when fewer than this many hold half of a mode. 1 keeps them all.
    like
        An earlier result, or its path. The fit repeats its preparation, takes its ε, kernel and period where
        those are left at their defaults, starts from it, and turns the new modes to match it.
    seed
        For the solvers' random starts.
    max_products
        The most kernel products for one solve, after which it is an error.
    output
        A Zarr path or URL. The workers write the result there, and the Dataset returned is lazy.
        A run that is cut short resumes when it is called again with the same input, settings and output.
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
    given = Settings(
        n_modes, epsilon, alpha, period, kernel, method, tol, min_cluster_size, seed, max_products, target_kind(target)
    )
    resources = resources or Resources()
    affinities = as_affinities(points) if given.kernel_object.name == "precomputed" else None
    points = points if affinities is None else row_numbers(affinities)
    labelled, settings, reference = resolve_input(points, weights, given, like, resources)
    if output is None:
        with open_job(labelled, settings, client, resources, None, affinities, target) as job:
            # Without an output, checkpoints are good only against the loss of a worker.
            folder = None if job.runner.in_process else job.scratch.location / "checkpoint"
            return _fit(job, given, reference, folder, gather_result)

    place = Location.of(output, resources.storage_options)
    if not (workspace_of(place) / COMMIT).exists():
        check_output(place, overwrite)
    with (
        claim_output(place) as workspace,
        open_job(labelled, settings, client, resources, workspace, affinities, target) as job,
    ):

        def store(job: Job, fit: Fit) -> Location:
            store_result(job, fit, draft := workspace.new_draft())
            return draft

        def stored() -> xr.Dataset:
            return open_result(place.url, storage_options=place.options)

        fingerprint = _fingerprint(job, given)
        if reference and reference.stands_if_unchanged and reference.result.attrs.get("fingerprint") == fingerprint:
            return reference.result
        # A run that died while publishing has already done this very job.
        if not (workspace.inherited_commit and stored().attrs.get("fingerprint") == fingerprint):
            check_output(place, overwrite)
            publish(workspace, _fit(job, given, reference, workspace.checkpoint, store), place, overwrite)
        return stored()


def _fit(
    job: Job,
    given: Settings,
    reference: Reference | None,
    checkpoint_folder: Location | None,
    deliver: Callable[[Job, Fit], Delivered],
) -> Delivered:
    """Solve and deliver, going on from the last checkpoint whenever the workers change."""
    if reference and (job.labelled.recipe.reduced or Recipe.of(reference.result).reduced):
        log.info("like: only the settings carry over, because each fit of a wide field has its own coordinates")
        reference = None
    key = tokenize(_fingerprint(job, job.settings), __version__)
    checkpoints = Checkpoints(checkpoint_folder, key)
    abandoned: list[Scratch] = []

    def finish(solved: Job, fit: Fit) -> Delivered:
        checkpoints.release()
        attributes = fit.attributes | {"fingerprint": _fingerprint(job, given)}
        if checkpoints.resumed_from:
            attributes["resumed_from"] = checkpoints.resumed_from
        fit = replace(fit, attributes=attributes)
        return deliver(solved, align(solved, fit, reference) if reference else fit)

    def attempt() -> Delivered:
        while abandoned:
            abandoned.pop().location.remove()
        # Another attempt may partition differently, so a late task of this one must not meet its files.
        scratch = job.scratch.subfolder(f"attempt-{uuid.uuid4().hex[:8]}")
        abandoned.append(scratch)
        current = replace(job, scratch=scratch, checkpoints=checkpoints, warm_start=plan_warm_start(job, reference))
        checkpoints.begin_attempt()
        try:
            return fit_and_deliver(current, finish)
        finally:
            checkpoints.release()
            job.survey.rider_totals.clear()

    return job.runner.survive(attempt)


def _fingerprint(job: Job, settings: Settings) -> str:
    """Of the points' content, whatever their chunks, and of the settings that bear on the answer."""
    content = (job.survey.count, job.points.features, sum(job.survey.fingerprints) % 2**64)
    return tokenize(content, job.affinities, job.target and job.target.token, vars(settings) | {"max_products": None})
