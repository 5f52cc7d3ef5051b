"""Turn what users have into ``Points``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from dmapdist.arrays import Array
from dmapdist.checks import check, check_whole, is_positive
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs import weighting
from dmapdist.inputs.arguments import cleaned, format_options, preparing_options
from dmapdist.inputs.collecting import Roles, collect, per_sample
from dmapdist.inputs.fields.variables import variable_shares
from dmapdist.inputs.formats.dispatch import is_path
from dmapdist.inputs.formats.request import Opened, Request
from dmapdist.inputs.formats.text.plumed import BIAS
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.applying import apply_recipe, check_recipe, learn_and_apply
from dmapdist.inputs.prepare.feature_weights import feature_scale
from dmapdist.inputs.prepare.step import asked_steps
from dmapdist.storage.locations import Location

_MOST_DELAYS = 10_000


def open_points(
    source: Any,
    *,
    variable: Sequence[str] | str | None = None,
    columns: Sequence[str | int] | str | None = None,
    sample_dim: str | None = None,
    labels: Sequence[str] | str | None = None,
    rows: slice | str | None = None,
    weights: Any = None,
    log_weights: Any = None,
    bias: Sequence[str] | str | None = None,
    kt: float | None = None,
    trajectory: Any = None,
    time: Any = None,
    feature_weights: Any = None,
    variable_weights: Sequence[float] | Mapping[str, float] | bool | None = None,
    standardize: bool = False,
    pca: int | None = None,
    delays: int = 0,
    lag: int = 1,
    delimiter: str | None = None,
    header: int | bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    absent_chunks: str | None = None,
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> Points:
    """Say how data becomes points. The result of a fit stores this, and ``transform`` repeats it.

    Zarr, NetCDF, ``.npy`` and Dask arrays are read when a job needs them. Other files are read once, here, into
    a temporary file. The features are standardised, weighted, projected and delayed, in that order.

    Parameters
    ----------
    source
        A path, URL or pattern; an array, DataArray, Dataset, DataFrame or AnnData; or a list of those, each
        of which is a trajectory.
    variable
        The array to use, where the source has several. For AnnData, a key of ``obsm`` (``X_pca`` by default).
        A list makes several the features of each sample. They may have different grids and come from different files.
    columns
        The features, by name or, where they have none, by position from 0.
    sample_dim
        The dimension that counts samples: by default time, or else the first of two. The others become features.
    labels
        Columns or variables to keep beside the samples.
    rows
        The rows to take of each source, such as ``slice(1000, None, 10)``.
    weights, log_weights
        One number per sample, or the name of such a column or variable.
    bias, kt
        Weights exp(bias/kt), from the sum of the named columns. ``kt`` alone uses a COLVAR file's only bias.
    trajectory
        A label per sample, or its name, that changes where a trajectory ends; or the dimension of an ensemble.
        False joins all into one.
    time
        A time per sample, its name, or the step between rows. False if the rows are not a series.
        Variables called ``time`` and ``trajectory`` are used by default.
    feature_weights
        Factors for the squared differences, such as cell areas: an array, a DataArray or dict that is matched
        by name, the name of a variable, or ``"coslat"``.
    variable_weights
        The total variance to give each of several variables: by default 1. False leaves them in their own units.
    standardize
        Give each feature that is not periodic mean 0 and variance 1.
    pca
        Keep this many principal components.
    delays, lag
        Append this many earlier snapshots to each sample, ``lag`` rows apart. The first ``delays × lag`` rows
        of each trajectory, and after each gap in time, are then not samples.
    delimiter, header, decimal, encoding
        Of a text table, where it is unclear. ``header`` is the line of the names, from 0; True for the first that
        is not blank, or False for none.
    absent_chunks
        ``"fill"`` declares that a chunk absent from a Zarr store holds the fill value.
    storage_options
        fsspec options for a URL.
    **options
        Those of other formats and steps of preparation, which ``dmapdist run --help`` lists.

    Examples
    --------
    >>> open_points([0.0, 1, 2, 3, 4], delays=1, trajectory=[0, 0, 0, 1, 1]).values
    array([[1., 0.],
           [2., 1.],
           [4., 3.]])
    """
    text = {"delimiter": delimiter, "header": header, "decimal": decimal, "encoding": encoding}
    shared = text | {"absent_chunks": absent_chunks, "pca": pca, "rows": rows}
    given = cleaned(shared | options, storage_options)
    check("standardize", standardize, standardize in (True, False), "True or False")
    if pca is not None:
        check_whole("pca", pca, 1)
    check_whole("delays", delays, 0, _MOST_DELAYS)
    check("lag", lag, check_whole("lag", lag, 1) == 1 or delays > 0, "1, since any other needs delays")
    check("kt", kt, kt is None or is_positive(kt), "a positive number, in the units of the bias")
    check("time", time, not isinstance(time, Real) or time is False or is_positive(time), "a positive step")
    chosen = _names(columns)
    check("columns", columns, columns is None or 0 < len(set(chosen)) == len(chosen), "one or more distinct names")
    variables = _names(variable)
    check(
        "variable",
        variable,
        variable is None or 0 < len(set(variables)) == len(variables),
        "one or more distinct names",
    )
    variable, variables = (variables[0], ()) if len(variables) == 1 else (None, variables)
    check("columns", columns, columns is None or not variables, "left out, with several variables")
    if sum(given is not None for given in (weights, log_weights, kt)) > 1:
        raise SettingsError("Give only one of weights, log_weights and kt.")
    named_weights = tuple(given for given in (weights, log_weights) if isinstance(given, str))
    if (bias is not None and kt is None) or any(BIAS.fullmatch(name) for name in named_weights):
        raise SettingsError(
            "A bias is an energy: give it as bias= (--bias), with kt= (--kt) in the same units, "
            "such as 2.494 for kJ/mol at 300 K."
        )

    request = Request(
        variable=variable,
        columns=chosen or None,
        sample_dim=sample_dim,
        labels=(*_names(labels), *(given for given in (time, trajectory) if isinstance(given, str))),
        weights=named_weights or _names(bias),
        biased=kt is not None,
        trajectory=trajectory if isinstance(trajectory, str | bool) else None,
        series=delays > 0,
        options=given,
        steps=asked_steps(given),
    )
    roles = Roles(weights, log_weights, kt, trajectory, time, ordered=delays > 0)
    points, opened = collect(source, request, roles, storage_options, variables)
    _refuse_unused(set(options) & set(given), opened, kt)
    if points.recipe.learnt:
        points = replace(points, reread=partial(_reread, source, request, roles, storage_options))
    steps = asked_steps(given, points.recipe.steps)
    pca = pca or next((step.PCA for step in steps if step.PCA), None)
    if is_path(source):
        points = replace(points, address=str(Location.of(source, storage_options)))
    recipe = replace(
        points.recipe,
        scale=None if feature_weights is None else feature_scale(points, feature_weights, opened),
        shares=variable_shares(list(points.recipe.variables), variable_weights),
        standardize=bool(standardize),
        pca=pca and int(pca),
        delays=int(delays),
        lag=int(lag),
        steps=steps,
        width=points.features if steps else None,
    )
    for step in steps:
        step.check_axes({name for one in opened for name in one.axes})
        step.check(points)
    # A step may leave other features and samples to check.
    if not steps:
        check_recipe(points, recipe)
    if steps or recipe.learns:
        return replace(points, recipe=recipe, pending=learn_and_apply)
    return apply_recipe(points, recipe)


def _reread(
    source: Any, request: Request, roles: Roles, storage_options: dict[str, Any] | None, learnt: dict[str, Array]
) -> Points:
    return collect(source, replace(request, learnt=learnt), roles, storage_options)[0]


def _refuse_unused(given: set[str], opened: list[Opened], kt: float | None) -> None:
    kinds = [one.format for one in opened if one.format]
    used = {option.name for kind in kinds for option in kind.options} | set(preparing_options())
    for name in sorted(given & set(format_options()) - used):
        raise SettingsError(f"{name}= was given, but the input is read as {kinds[0].name}, which has no use for it.")
    for option in weighting.OPTIONS:
        if option.name in given and kt is None:
            raise SettingsError(f"{option.name}= needs kt= (--kt).")


def as_points(source: Any, weights: Any) -> Points:
    """``source`` may already be what ``open_points`` gave."""
    return with_weights(source, weights) if isinstance(source, Points) else open_points(source, weights=weights)


def with_weights(points: Points, weights: Any) -> Points:
    """``weights`` has an entry per row of the input or, with delays, per sample."""
    if weights is None:
        return points
    if points.weights is not None:
        raise SettingsError("Weights were given twice: to open_points and to the fit.")
    if isinstance(weights, str):
        raise InputError(f"To take weights from {weights!r}, give that name to open_points.")
    origin = points.origin
    if origin is not None and origin.count != points.count and len(weights) == origin.count:
        return apply_recipe(with_weights(origin, weights), points.recipe)
    return replace(points, weights=per_sample(points, weights, "weights"))


def _names(given: Any) -> tuple[str, ...]:
    return () if given is None else (given,) if isinstance(given, str) else tuple(map(str, given))
