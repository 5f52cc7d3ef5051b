"""Set a job up: workers, scratch space, readable points and their survey."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import distributed
import numpy as np

from dmapdist.errors import InputError, SettingsError
from dmapdist.fit.costly import resolve_once
from dmapdist.fit.fitting import Fitting
from dmapdist.fit.like.reference import Reference, open_reference
from dmapdist.fit.methods.running import choose_rider
from dmapdist.fit.passes import require_room_to_read
from dmapdist.fit.settings import Settings
from dmapdist.fit.survey import survey_points
from dmapdist.fit.target import open_target
from dmapdist.fit.wide import is_wide, keep_distances
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.applying import with_metric
from dmapdist.inputs.sources import as_points
from dmapdist.resources import Resources
from dmapdist.runtime.access import require_readable
from dmapdist.runtime.connecting import open_runner
from dmapdist.runtime.run import open_scratch
from dmapdist.runtime.staging import stage_points
from dmapdist.storage.workspace import Workspace


def resolve_input(
    source: Any, weights: Any, settings: Settings, like: Any, resources: Resources
) -> tuple[Points, Settings, Reference | None]:
    """The points and settings to use, and the earlier result from which they may have taken something over."""
    reference = None if like is None else open_reference(like, resources)
    settings = reference.pass_on(settings) if reference else settings
    kernel, source = settings.kernel_object.take_input(source)
    points = reference.prepare(source, weights) if reference and kernel.has_points else as_points(source, weights)
    return points, replace(settings, kernel=kernel), reference


@contextmanager
def open_fitting(
    points: Points,
    settings: Settings,
    client: distributed.Client | None,
    resources: Resources,
    workspace: Workspace | None = None,
    target: Any = None,
) -> Iterator[Fitting]:
    """``workspace`` is the output's, if there is one."""
    if points.count <= settings.n_modes:
        raise InputError(f"n_modes={settings.n_modes} needs more than that many samples, and there are {points.count}.")
    scratch_bytes = points.count * 8 * (2 * points.features + settings.n_modes + 8)
    with open_runner(client, resources) as runner, open_scratch(runner, resources, workspace, scratch_bytes) as scratch:
        require_readable(runner, points)
        if settings.period is not None and points.pending and points.recipe.steps_around_scaling()[1]:
            # The periods are the input's, and a step makes other features of those.
            declared = tuple(period or None for period in settings.periods(points.features).tolist())
            points, settings = replace(points, period=declared), replace(settings, period=None)
        require_room_to_read(points, runner)
        labelled = runner.survive(partial(resolve_once, points, runner, scratch))
        labelled = with_metric(labelled, settings.kernel_object.metric)
        projected = labelled.recipe.projects or labelled.recipe.steps_around_scaling()[1]
        if settings.period is not None and projected and not _is_declared(settings, labelled):
            raise SettingsError("A period cannot be given for scaled or projected features. Scale the others yourself.")
        if settings.period is None:
            settings = replace(settings, period=labelled.period)
        settings.periods(labelled.features)
        # A period or a target function needs the features themselves.
        if is_wide(labelled, runner) and not callable(target) and settings.period is None:
            labelled = runner.survive(partial(keep_distances, labelled, runner, scratch, settings.tol))
        staged = runner.survive(lambda: stage_points(labelled, runner, scratch))
        density = None if target is None else runner.survive(lambda: open_target(target, labelled, runner, scratch))
        rider = choose_rider(settings, staged, runner.memory)
        survey = runner.survive(lambda: survey_points(runner, staged, settings.n_modes, rider))
        yield Fitting(settings, runner, scratch, labelled, staged, survey, target=density)


def prepare_once(points: Points, tol: float, client: distributed.Client | None, resources: Resources) -> Points:
    """For several fits: the points with the passes of their preparation made, and a wide field's distances kept."""
    with open_runner(client, resources) as runner:
        points = runner.survive(partial(points.resolved, runner.run))
        if not is_wide(points, runner):
            return points
        with open_scratch(runner, resources, None, 8 * points.count * points.features) as scratch:
            kept = runner.survive(partial(keep_distances, points, runner, scratch, tol))
            return replace(kept, values=kept.values[slice(0, kept.count)])


def _is_declared(settings: Settings, points: Points) -> bool:
    declared = replace(settings, period=points.period)
    return bool(np.allclose(settings.periods(points.features), declared.periods(points.features), rtol=1e-9, atol=0))
