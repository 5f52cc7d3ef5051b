"""Read one source or several into one table, with its weights, labels and time order."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number, Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.errors import InputError
from dmapdist.inputs.fields.meanings import holds_dates, is_time
from dmapdist.inputs.fields.members import match_members
from dmapdist.inputs.fields.variables import side_by_side
from dmapdist.inputs.formats.arrays import sliceable
from dmapdist.inputs.formats.dispatch import is_path, read_source
from dmapdist.inputs.formats.request import NoSuchVariable, Opened, Request, natural_order
from dmapdist.inputs.formats.tables import column_values, is_time_name
from dmapdist.inputs.joining import Read, end_to_end
from dmapdist.inputs.matching import listed
from dmapdist.inputs.options import as_stored
from dmapdist.inputs.points import Points
from dmapdist.inputs.samples import FILE, INPUT_ROW
from dmapdist.inputs.timeline import find_timeline
from dmapdist.inputs.views import in_steps, is_dask, spool
from dmapdist.inputs.weighting import from_logarithms
from dmapdist.progress import log
from dmapdist.storage.locations import Location

_PER_SAMPLE = ("weights", "log_weights", "time", "trajectory")


@dataclass(frozen=True)
class Roles:
    """What the arguments of ``open_points`` with these names say about each sample."""

    weights: Any = None
    log_weights: Any = None
    kt: float | None = None
    trajectory: Any = None
    time: Any = None
    ordered: bool = False
    """The rows must be a series, so times that are out of order are an error."""
    usual: Mapping[str, str] = field(default_factory=dict)
    """The names that the time and the trajectory had in an earlier fit."""

    @property
    def weighted(self) -> bool:
        return any(given is not None for given in (self.weights, self.log_weights, self.kt))


def collect(
    source: Any, request: Request, roles: Roles, storage_options: dict[str, Any] | None, variables: Sequence[str] = ()
) -> tuple[Points, list[Opened]]:
    """The points, and each source as it was read. Several ``variables`` stand side by side."""
    sources = _expand(source, storage_options)
    names = [str(Location.of(one, storage_options)) if is_path(one) else f"input {i}" for i, one in enumerate(sources)]
    if len(sources) > 1:
        request = replace(request, labels=tuple(name for name in request.labels if name != FILE))
    found = _read_variables(sources, names, request, storage_options, variables) or {
        "": (request, _read(sources, names, request, storage_options))
    }
    opened = [one for _, read in found.values() for _, each in read for one in each]
    for name in ("weights", "log_weights"):
        if not roles.weighted and any(one.ingested and name in one.named for one in opened):
            request, roles = replace(request, weights=(name,)), replace(roles, **{name: name})  # type: ignore[arg-type]
    (first, (_, read)), *others = found.items()
    parts = {first: _annotate_and_join(read, request, roles)}
    parts |= {name: _annotate_and_join(read, asked, Roles(usual=roles.usual)) for name, (asked, read) in others}
    points = side_by_side(parts) if others else parts[first]

    # An array given with the whole input loses the same rows.
    whole = [one.points for _, each in found[first][1] for one in each]
    arrays = {role: _of_kept_rows(getattr(roles, role), points, whole) for role in _PER_SAMPLE}
    roles = replace(roles, **arrays)
    for given in (roles.weights, roles.log_weights):
        if given is not None and not isinstance(given, str):
            points = replace(points, weights=per_sample(points, given, "weights"))
    if roles.log_weights is not None:
        points = from_logarithms(points)
    stride = request.options.get("rows", [1])[-1]
    return _order(points, roles, stride), opened


def _read(sources: list[Any], names: list[str], request: Request, storage_options: dict[str, Any] | None) -> Read:
    """Where the variable is one of several, the sources that lack it are passed over."""
    read: Read = []
    for source, name in zip(sources, names, strict=True):
        try:
            read.append((name, read_source(source, request, storage_options)))
        except NoSuchVariable as error:
            if not request.one_of_several or error.name != request.variable:
                raise
            continue
        request = replace(request, learnt=request.learnt or read[0][1][0].points.recipe.learnt)
    return read


def _read_variables(
    sources: list[Any], names: list[str], request: Request, options: dict[str, Any] | None, variables: Sequence[str]
) -> dict[str, tuple[Request, Read]]:
    found = {}
    for variable in variables:
        asked = replace(request, variable=variable, one_of_several=True)
        found[variable] = asked, _read(sources, names, asked, options)
        request = replace(request, labels=(), weights=(), biased=False)  # those lie beside the first variable
    used = {name for _, read in found.values() for name, _ in read}
    if not used and (request.like or not variables):
        return {}  # new data may be one table of all the features
    for variable in (variable for variable, (_, read) in found.items() if not read):
        raise InputError(f"There is no variable {variable!r} in {listed(names, 3)}.")
    for name in (name for name in names if name not in used):
        raise InputError(f"There is none of the variables {listed(variables)} in {name}.")
    return found


def _of_kept_rows(given: Any, points: Points, whole: list[Points]) -> Any:
    if isinstance(given, xr.DataArray) and points.recipe.stacked in given.dims:
        return match_members(given, xr.Dataset(coords=points.sample_labels), points.sample_dim, "The array given")
    total = sum(part.count for part in whole)
    if total == points.count or np.ndim(given) != 1 or np.shape(given) != (total,):
        return given
    rows = points.sample_labels[INPUT_ROW].values
    if isinstance(given, pd.Series):
        return given.iloc[rows].reset_index(drop=True) if isinstance(given.index, pd.RangeIndex) else given.iloc[rows]
    return (np.asarray(given) if isinstance(given, Sequence) else given)[rows]


def per_sample(points: Points, values: Any, what: str) -> Any:
    """``values`` as an array, after checking that any labels it has are those of the points."""
    ours = points.sample_labels.get(points.sample_dim)
    theirs = values.coords.variables.get(points.sample_dim) if isinstance(values, xr.DataArray) else None
    if isinstance(values, pd.Series):
        # A default index says nothing about which row is which.
        unlabelled = isinstance(values.index, pd.RangeIndex) or values.index.nlevels > 1
        theirs = None if unlabelled else xr.Variable(points.sample_dim, column_values(values.index.to_series()))
        values = column_values(values)
    if ours is not None and theirs is not None and not ours.equals(theirs):
        raise InputError(f"The {what} and the points have different labels along {points.sample_dim!r}.")
    values = sliceable(values, f"the {what}")
    if tuple(values.shape) != (points.count,):
        raise InputError(f"There are {points.count:,} samples, but the {what} have the shape {values.shape}.")
    return values


def _expand(source: Any, storage_options: dict[str, Any] | None) -> list[Any]:
    several = isinstance(source, list | tuple) and source and all(is_path(one) or _is_table(one) for one in source)
    found = []
    for one in source if several else [source]:
        location = Location.of(one, storage_options) if is_path(one) and "*" in os.fspath(one) else None
        if location is None or not glob.has_magic(location.path) or location.exists():
            found.append(one)
        elif matches := sorted((match.url for match in location.glob()), key=natural_order):
            found += matches
        else:
            raise InputError(f"Nothing matches {location}.")
    return found


def _is_table(source: Any) -> bool:
    """And not a row of one."""
    return source.ndim >= 2 if hasattr(source, "ndim") else not isinstance(source, Number | Sequence | None)


def _annotate_and_join(read: Read, request: Request, roles: Roles) -> Points:
    annotated = [(name, [replace(one, points=_annotate(one, request, roles)) for one in each]) for name, each in read]
    return end_to_end(annotated, request, roles.kt)


def _annotate(opened: Opened, request: Request, roles: Roles) -> Points:
    """One source's points, with the labels and weights that it names."""
    points, named = opened.points, opened.named
    usual = ["time", "trajectory", *roles.usual.values()]
    unasked = [name for name in usual if name in named and tuple(named[name].shape) == (points.count,)]
    labels = dict(points.sample_labels)
    for name in [name for name in (*request.labels, *unasked) if name not in labels]:
        labels[name] = _label(points, request.find(named, name), f"labels {name!r}")
    reading = {key: name for key in ("time", "trajectory") if isinstance(name := getattr(roles, key), str | Real)}
    reading = as_stored(reading)
    reading |= {"variable": opened.variable} if opened.variable else {}
    recipe = replace(points.recipe, reading=points.recipe.reading | reading)
    points = replace(points, sample_labels=labels, recipe=recipe)

    names = request.weights or (opened.biases if len(opened.biases) == 1 else ())
    if "weights" in named and not (roles.weighted or opened.ingested or request.like):
        log.warning("The input's variable 'weights' is not used. To use it: weights='weights' (--weights).")
    terms = [replace(points, weights=per_sample(points, request.find(named, name), "weights")) for name in names]
    if len(terms) > 1:
        blocks = zip(*(in_steps(term.weights) for term in terms), strict=True)
        terms = [replace(points, weights=spool(np.sum(block, axis=0) for block in blocks))]
    return terms[0] if terms else points


def _label(points: Points, values: Any, what: str) -> xr.Variable:
    array = per_sample(points, values, what)
    data = array if isinstance(array, np.ndarray) or is_dask(array) else spool(in_steps(array))
    return xr.Variable(points.sample_dim, data)


def _order(points: Points, roles: Roles, stride: int) -> Points:
    """Find the timeline, if the rows have one."""
    if roles.time is False:
        return points
    labels = dict(points.sample_labels)
    chosen = {role: labels[name] for role, name in roles.usual.items() if name in labels}
    for role in ("time", "trajectory"):
        given = getattr(roles, role)
        if isinstance(given, str):
            chosen[role] = labels[given]
        elif given is not None and not isinstance(given, Real):
            chosen[role] = labels[role] = _label(points, given, f"{role} labels")
    in_order = sorted(labels, key=lambda name: name != points.sample_dim)
    dated = (labels[name] for name in in_order if is_time_name(name) or is_time(labels[name]))
    time: Any = (
        roles.time * stride
        if isinstance(roles.time, Real)
        else chosen.get("time", labels.get("time", next(dated, None)))
    )
    files = labels.get(FILE)
    several = files is not None and files.dtype.kind == "i" and points.count and files[0] != files[-1]
    # Dates say for themselves whether a file continues the one before. Every simulation's clock starts anew.
    apart = several and not (isinstance(time, xr.Variable) and holds_dates(time))
    members = labels.get(points.recipe.stacked or "")
    ends = [chosen.get("trajectory", labels.get("trajectory")), members, files if apart else None]
    runs = [run for run in ([members] if roles.trajectory is False else ends) if run is not None]
    points = replace(points, sample_labels=labels)
    if time is None and not runs and roles.trajectory is None:
        return points
    try:
        return replace(points, timeline=find_timeline(points.count, time, runs))
    except InputError as error:
        if roles.ordered or roles.time is not None:
            raise
        log.info("The rows are not taken as a series. %s", error)
        return points
