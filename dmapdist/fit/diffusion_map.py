"""``diffusion_map``: the whole job."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import distributed
import xarray as xr
from dask.tokenize import tokenize

from dmapdist.fit.checkpoints import Checkpoints
from dmapdist.fit.fitting import Fit, Fitting
from dmapdist.fit.like.alignment import align
from dmapdist.fit.like.reference import Reference
from dmapdist.fit.like.warm_start import plan_warm_start
from dmapdist.fit.methods.running import Delivered, fit_and_deliver
from dmapdist.fit.opening import open_fitting, resolve_input
from dmapdist.fit.output import gather_result, store_result
from dmapdist.fit.settings import Period, Settings
from dmapdist.fit.target import target_kind
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.progress import log
from dmapdist.resources import Resources
from dmapdist.results.ownership import refuse_own_input
from dmapdist.results.publish import check_output, claim_output, publish
from dmapdist.results.stored import has_labels_of, is_result, open_result
from dmapdist.runtime.run import Run
from dmapdist.storage.locations import Location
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
        Each rate is within ``tol`` × the largest rate of the exact operator's, and within 1% of itself.
    min_cluster_size
        Samples lose their mass in the modes when fewer than this many hold half of one. 1 keeps them all.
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
    labelled, settings, reference = resolve_input(points, weights, given, like, resources)
    if output is None:
        with open_fitting(labelled, settings, client, resources, None, target) as fitting:
            # Without an output, checkpoints are good only against the loss of a worker.
            folder = None if fitting.runner.in_process else fitting.scratch.location / "checkpoint"
            return _fit(fitting, given, reference, folder, gather_result)

    place = Location.of(output, resources.storage_options)
    refuse_own_input(place, labelled.unlabelled())
    if not (workspace_of(place) / COMMIT).exists():
        check_output(place, overwrite)
    with (
        claim_output(place) as workspace,
        open_fitting(labelled, settings, client, resources, workspace, target) as fitting,
    ):

        def store(fitting: Fitting, fit: Fit) -> Location:
            store_result(fitting, fit, draft := workspace.new_draft())
            return draft

        def stored() -> xr.Dataset:
            return open_result(place.url, storage_options=place.options)

        def is_this_job(result: xr.Dataset) -> bool:
            same_values = result.attrs.get("fingerprint") == _fingerprint(fitting, given)
            return same_values and has_labels_of(result, fitting.labelled)

        if reference and reference.stands_if_unchanged and is_this_job(reference.result):
            return reference.result
        # A run that died while publishing has already done this very job.
        if not (workspace.inherited_commit and is_result(place) and is_this_job(stored())):
            check_output(place, overwrite)
            publish(workspace, _fit(fitting, given, reference, workspace.checkpoint, store), place, overwrite)
        return stored()


def _fit(
    fitting: Fitting,
    given: Settings,
    reference: Reference | None,
    checkpoint_folder: Location | None,
    deliver: Callable[[Fitting, Fit], Delivered],
) -> Delivered:
    """Solve and deliver, going on from the last checkpoint whenever the workers change."""
    if reference and (fitting.labelled.recipe.reduced or Recipe.of(reference.result).reduced):
        log.info("like: only the settings carry over, because each fit of a wide field has its own coordinates")
        reference = None
    key = tokenize(_fingerprint(fitting, fitting.settings), __version__)
    checkpoints = Checkpoints(checkpoint_folder, key)

    def finish(solved: Fitting, fit: Fit) -> Delivered:
        checkpoints.release()
        attributes = fit.attributes | {"fingerprint": _fingerprint(fitting, given)}
        if checkpoints.resumed_from:
            attributes["resumed_from"] = checkpoints.resumed_from
        fit = replace(fit, attributes=attributes)
        return deliver(solved, align(solved, fit, reference) if reference else fit)

    def attempt(scratch: Scratch) -> Delivered:
        current = replace(
            fitting,
            scratch=scratch,
            checkpoints=checkpoints,
            warm_start=plan_warm_start(fitting.points, fitting.settings.n_modes, reference),
        )
        checkpoints.begin_attempt()
        try:
            return fit_and_deliver(current, finish)
        finally:
            checkpoints.release()
            fitting.survey.rider_totals.clear()

    return Run(fitting.runner, fitting.scratch).execute(attempt)


def _fingerprint(fitting: Fitting, settings: Settings) -> str:
    """Of the points' content, whatever their chunks, and of the settings that bear on the answer."""
    content = (fitting.survey.count, fitting.points.features, sum(fitting.survey.fingerprints) % 2**64)
    return tokenize(
        content,
        fitting.settings.kernel_object.own_input,
        fitting.target and fitting.target.token,
        vars(settings) | {"max_products": None},
    )
