"""Turn what users have into ``Points``."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from dmapdist.checks import check, check_whole, is_positive
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.collecting import Roles, collect, per_sample
from dmapdist.inputs.formats.dispatch import is_path
from dmapdist.inputs.formats.plumed import BIAS
from dmapdist.inputs.formats.request import Request
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.applying import apply_recipe, check_recipe, learn_and_apply
from dmapdist.inputs.weighting import feature_scale
from dmapdist.storage.locations import Location


def open_points(
    source: Any,
    *,
    variable: str | None = None,
    columns: Sequence[str | int] | str | None = None,
    sample_dim: str | None = None,
    labels: Sequence[str] | str | None = None,
    weights: Any = None,
    log_weights: Any = None,
    bias: Sequence[str] | str | None = None,
    kt: float | None = None,
    trajectory: Any = None,
    time: Any = None,
    feature_weights: Any = None,
    standardize: bool = False,
    pca: int | None = None,
    delays: int = 0,
    lag: int = 1,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    absent_chunks: str = "error",
    storage_options: dict[str, Any] | None = None,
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
    columns
        The features, by name or, where they have none, by position from 0.
    sample_dim
        The dimension that counts samples: by default time, or else the first of two. The others become features.
    labels
        Columns or variables to keep beside the samples.
    weights, log_weights
        One number per sample, or the name of such a column or variable.
    bias, kt
        Weights exp(bias/kt), from the sum of the named columns. ``kt`` alone uses a COLVAR file's only bias.
    trajectory
        A label per sample, or its name, that changes where a trajectory ends. False joins all into one.
    time
        A time per sample, its name, or the step between rows. False if the rows are not a series.
        Variables called ``time`` and ``trajectory`` are used by default.
    feature_weights
        Factors for the squared differences, such as cell areas: an array, a DataArray or dict that is matched
        by name, the name of a variable, or ``"coslat"``.
    standardize
        Give each feature that is not periodic mean 0 and variance 1.
    pca
        Keep this many principal components.
    delays, lag
        Append this many earlier snapshots to each sample, ``lag`` rows apart. The first ``delays × lag`` rows
        of each trajectory, and after each gap in time, are then not samples.
    decimal, encoding
        Of a text file. The decimal mark is needed only where the file is ambiguous.
    absent_chunks
        ``"fill"`` declares that a chunk absent from a Zarr store holds the fill value.
    storage_options
        fsspec options for a URL.

    Examples
    --------
    >>> open_points([0.0, 1, 2, 3, 4], delays=1, trajectory=[0, 0, 0, 1, 1]).values
    array([[1., 0.],
           [2., 1.],
           [4., 3.]])
    """
    check("absent_chunks", absent_chunks, absent_chunks in ("error", "fill"), "'error' or 'fill'")
    check("decimal", decimal, decimal in (None, ".", ","), "'.' or ','")
    check("standardize", standardize, standardize in (True, False), "True or False")
    if pca is not None:
        check_whole("pca", pca, 1)
    check_whole("delays", delays, 0)
    check("lag", lag, check_whole("lag", lag, 1) == 1 or delays > 0, "1, since any other needs delays")
    check("kt", kt, kt is None or is_positive(kt), "a positive number, in the units of the bias")
    check("time", time, not isinstance(time, Real) or time is False or is_positive(time), "a positive step")
    chosen = _names(columns)
    check("columns", columns, columns is None or 0 < len(set(chosen)) == len(chosen), "one or more distinct names")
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
        strict=absent_chunks == "error",
        series=delays > 0,
        decimal=decimal,
        encoding=encoding,
    )
    roles = Roles(weights, log_weights, kt, trajectory, time, ordered=delays > 0)
    points, named = collect(source, request, roles, storage_options)
    if is_path(source):
        points = replace(points, address=str(Location.of(source, storage_options)))
    if isinstance(feature_weights, str) and feature_weights != "coslat":
        feature_weights = request.find(named, feature_weights)
    recipe = replace(
        points.recipe,
        scale=None if feature_weights is None else feature_scale(points, feature_weights),
        standardize=bool(standardize),
        pca=pca and int(pca),
        delays=int(delays),
        lag=int(lag),
        biased=kt is not None,
    )
    check_recipe(points, recipe)
    return (
        replace(points, recipe=recipe, pending=learn_and_apply) if standardize or pca else apply_recipe(points, recipe)
    )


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
