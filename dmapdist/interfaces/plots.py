"""Pictures of a result. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.errors import SettingsError
from dmapdist.extras import require
from dmapdist.inputs.matching import listed
from dmapdist.interfaces.binning import bin_samples
from dmapdist.reopened.fitted import separating

_MOST_DOTS = 20_000
_CELLS = 256


def spectrum(result: xr.Dataset, ax: Any = None) -> Any:
    """The rates, with bars of one standard error where the result has one."""
    ax, modes, rates = _axes(ax), result["mode"].values, result["rate"].values
    errors = result["rate_stderr"].values if "rate_stderr" in result else np.full(len(rates), np.nan)
    known = np.isfinite(errors).any()
    ax.errorbar(modes, rates, errors if known else None, fmt="o", markersize=4, capsize=3)
    unresolved = result["unresolved"].values
    if unresolved.any():
        ax.plot(modes[unresolved], rates[unresolved], "x", color="C3", markersize=9, label="may be zero")
        ax.legend()
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set_ylim(bottom=-0.03 * ax.get_ylim()[1])
    return _label(ax, "mode", "rate ± standard error" if known else "rate")


def telling_modes(result: xr.Dataset) -> list[int]:
    """The two slowest modes that do more than tell groups apart or, for want of those, the last two."""
    numbers = result["mode"].values
    first = min(int(separating(result).sum()), max(len(numbers) - 2, 0))
    return numbers[first : first + 2].tolist()


def embedding(result: xr.Dataset, modes: Sequence[int] | None = None, color: Any = None, ax: Any = None) -> Any:
    """One mode against another: by default the two slowest that do more than tell groups apart.

    ``color`` is a number per sample, or the name of a label or feature.
    """
    modes = telling_modes(result) if modes is None else modes
    if len(modes) != 2:
        raise SettingsError(f"An embedding takes two modes, not {len(modes)}.")
    x, y = (_mode(result, number) for number in modes)
    values = None if color is None else _along_samples(result, color)
    return _draw(_axes(ax), x, y, values, "viridis")


def mode(result: xr.Dataset, number: int = 1, over: Sequence[str | int] | str | None = None, ax: Any = None) -> Any:
    """A mode in colour over two features, or as a height over one. Labels, such as the time, serve as well.

    By default: over the time for a series of many features, and otherwise over the first two.
    """
    if over is None:
        features = result.sizes["feature"]
        times = [str(name) for name, label in result.coords.items() if name == "time" or label.dtype.kind == "M"]
        series = features > 3 and times and "segment" in result.coords and int(result["segment"][-1]) == 0
        over = times[:1] if series else list(range(min(features, 2)))
    axes = [_along_samples(result, name) for name in ([over] if isinstance(over, str | int) else over)]
    if len(axes) == 1:
        return _draw(_axes(ax), axes[0], _mode(result, number), None, "viridis")
    if len(axes) != 2:
        raise SettingsError(f"over must name one or two features, not {over!r}.")
    return _draw(_axes(ax), axes[0], axes[1], _mode(result, number), "coolwarm")


def convergence(result: xr.Dataset, ax: Any = None) -> Any:
    """The solvers' residuals after each product with the kernel."""
    ax = _axes(ax)
    for solver in ("Sinkhorn", "Lanczos"):
        residuals = np.asarray(result.get(f"{solver.lower()}_residual", ()))
        if (residuals > 0).any():
            ax.semilogy(np.arange(len(residuals)) + 1, np.where(residuals > 0, residuals, np.nan), ".-", label=solver)
            ax.legend()
    ax.xaxis.get_major_locator().set_params(integer=True)
    return _label(ax, "kernel product", "residual")


def _axes(ax: Any) -> Any:
    return ax or require("matplotlib.pyplot", "plot", "Plotting").subplots(layout="constrained")[1]


def _label(ax: Any, x: Any, y: Any) -> Any:
    # A name with dollar signs is not a formula.
    ax.set_xlabel(str(x), parse_math=False)
    ax.set_ylabel(str(y), parse_math=False)
    return ax


def _mode(result: xr.Dataset, number: int) -> xr.DataArray:
    if number not in result["mode"].values:
        raise SettingsError(f"There is no mode {number!r}. The result has 1 to {result.sizes['mode']}.")
    return result["eigenvector"].sel(mode=number).rename(f"mode {number}")


def _along_samples(result: xr.Dataset, what: Any) -> xr.DataArray:
    dim, count = result["eigenvector"].dims[0], result["eigenvector"].shape[0]
    if not isinstance(what, str | int):
        if np.shape(what) != (count,):
            raise SettingsError(f"There are {count:,} samples, but the values have the shape {np.shape(what)}.")
        return xr.DataArray(what, dims=[dim], name=getattr(what, "name", None) or "value")
    names = [str(name) for name in result["feature"].values] if "feature" in result.coords else []
    labels = [name for name, label in result.variables.items() if label.dims == (dim,)]
    if what in labels:
        return result[what]
    column = names.index(what) if what in names else what
    if not isinstance(column, int) or not 0 <= column < result.sizes["feature"]:
        raise SettingsError(f"There is no feature or label {what!r}. The result has: {listed([*labels, *names])}.")
    return result["points"][:, column].rename(names[column] if names else f"feature {column}")


def _numbers(array: xr.DataArray) -> tuple[Any, Sequence[str]]:
    """Values that can be drawn, and the categories that they stand for, if any."""
    if array.dtype.kind == "M":
        return (array.data - np.datetime64("1970-01-01")) / np.timedelta64(1, "D"), ()
    if array.dtype.kind in "biuf":
        return array.data, ()
    if hasattr(array[:1].values[0], "calendar"):
        return array.dt.decimal_year.data, ()
    categories, codes = np.unique(array.values, return_inverse=True)
    return codes, [str(category) for category in categories]


def _draw(ax: Any, x: xr.DataArray, y: xr.DataArray, color: xr.DataArray | None, colormap: str) -> Any:
    across, up = _numbers(x)[0], _numbers(y)[0]
    values, categories = (None, ()) if color is None else _numbers(color)
    named = 0 < len(categories) <= 20
    style = {"cmap": "tab20", "vmin": -0.5, "vmax": 19.5} if named else {"cmap": colormap}
    if colormap == "coolwarm":
        style["norm"] = require("matplotlib.colors", "plot", "Plotting").CenteredNorm()
    if x.size <= _MOST_DOTS:
        coloured = {} if values is None else {"c": np.asarray(values), **style}
        drawn = ax.scatter(np.asarray(across), np.asarray(up), s=np.clip(8000 / x.size, 2, 16), lw=0, **coloured)
    else:
        bins = bin_samples(across, up, values, _CELLS)
        counts, sums = np.ma.masked_where(np.broadcast_to(bins.totals[0] == 0, bins.totals.shape), bins.totals)
        image = counts if values is None else sums / counts
        style = {"cmap": colormap, "norm": "log"} if values is None else style
        drawn = ax.imshow(image.T, extent=bins.extent, origin="lower", aspect="auto", interpolation="nearest", **style)
        # Or the frame hides the outermost cells, where a cluster lies.
        ax.use_sticky_edges = False
        ax.autoscale()
    if color is not None or x.size > _MOST_DOTS:
        bar = ax.figure.colorbar(drawn, ax=ax)
        bar.set_label("samples" if color is None else str(color.name), parse_math=False)
        if named:
            bar.set_ticks(range(len(categories)), labels=categories, parse_math=False)
            bar.ax.set_ylim(-0.5, len(categories) - 0.5)
    if x.dtype.kind == "M":
        ax.xaxis_date()
    return _label(ax, x.name, y.name)
