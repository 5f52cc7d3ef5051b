"""A result as the analysis sees it, and the checks on values that go with its samples."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import dask.array
import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr
import zarr

from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.fields.members import match_members
from dmapdist.inputs.formats.arrays import as_numpy
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.kernels import Kernel, stored_kernel
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.reopened.annotated import GENE, expression_of, is_anndata
from dmapdist.reopened.selections import listed_samples
from dmapdist.resources import Resources
from dmapdist.results.stored import open_result

Result = xr.Dataset | str | os.PathLike[str]
_NEEDED = ("eigenvalue", "rate", "eigenvector", "weight", "scaling", "stationary")


class Frame(NamedTuple):
    """The rows of an answer."""

    dim: str
    size: int
    labels: dict[str, xr.Variable]


class Values(NamedTuple):
    """The user's values, with the samples first and in the result's order."""

    array: Any
    dims: tuple[str, ...]
    """Those after the samples'."""
    labels: dict[str, xr.Variable]
    name: str | None
    attrs: dict[str, Any]

    @property
    def width(self) -> int:
        return int(np.prod(self.array.shape[1:]))

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.array.shape[1:], strict=True))


@dataclass(frozen=True)
class Fitted:
    result: xr.Dataset

    @classmethod
    def of(cls, result: Result, resources: Resources | None = None) -> "Fitted":
        if isinstance(result, str | os.PathLike):
            result = open_result(result, storage_options=(resources or Resources()).storage_options)
        if not isinstance(result, xr.Dataset) or "kernel" not in result.attrs:
            raise SettingsError(
                f"result must come from diffusion_map or open_result; this {type(result).__name__} does not."
            )
        if missing := [name for name in _NEEDED if name not in result]:
            raise SettingsError(f"The result lacks the variable {missing[0]!r}.")
        if "epsilon" in result.coords:
            if result["epsilon"].ndim:
                raise SettingsError("This is a sweep. Choose one fit, as in result.isel(epsilon=0).")
            result = result.assign_attrs(epsilon=float(result["epsilon"])).drop_vars("epsilon")
        if result["eigenvector"].ndim != 2 or not result.sizes.get("mode"):
            raise SettingsError("The result must keep its samples and some modes. Select with a list: sel(mode=[1]).")
        return cls(result.transpose(result["weight"].dims[0], ...))

    @property
    def samples(self) -> Frame:
        dim = str(self.result["weight"].dims[0])
        return Frame(dim, self.count, self.labels(dim))

    @property
    def count(self) -> int:
        return self.result["weight"].size

    @property
    def n_modes(self) -> int:
        return self.result.sizes["mode"]

    @property
    def features(self) -> int:
        return self.result["points"].shape[1] if "points" in self.result else 0

    @property
    def epsilon(self) -> float:
        return float(self.result.attrs["epsilon"])

    @property
    def tol(self) -> float:
        return float(self.result.attrs["tol"])

    @property
    def period(self) -> Array:
        return np.array(self.result.attrs["period"], np.float64).reshape(-1)

    @cached_property
    def kernel(self) -> Kernel:
        return stored_kernel(self.result)

    @property
    def gaussian(self) -> Gaussian | None:
        """None for the other kernels."""
        return self.kernel.gaussian(self.epsilon, self.period)

    @property
    def has_strays(self) -> bool:
        """In format 1 they have no weight, and are like any other sample without."""
        return bool(self.result.attrs.get("isolated_count")) and self.result.attrs["format_version"] > 1

    @property
    def separating(self) -> int:
        """How many of the modes only tell groups apart."""
        return int(np.count_nonzero(separating(self.result)))

    @property
    def eigenvalues(self) -> Array:
        return self.result["eigenvalue"].values

    def unaligned(self) -> tuple[Array, Array, Array]:
        """The eigenvectors' numbers and eigenvalues, and the rotation by which ``like=`` made the modes of them."""
        numbers = self.result["mode"].values
        if "rotation" not in self.result:
            return numbers, self.eigenvalues, np.eye(self.n_modes)
        rotation = self.result["rotation"].values[numbers - 1]
        # A mode's residual includes what the rotation has mixed into it.
        torn = (np.square(rotation).sum(axis=0) < 1 - 1e-12) & (self.result["residual"].values > 10 * self.tol)
        if torn.any():
            raise SettingsError(
                f"like= has mixed mode {numbers[torn][0]} with one that this selection leaves out. "
                "Select the modes afterwards, from the answer."
            )
        return numbers, self.eigenvalues, rotation

    @property
    def inverse_step(self) -> Array:
        """The matrix M for which P(φM) = φ. It is diag(1/μ), unless ``like=`` has rotated the modes."""
        _, eigenvalues, rotation = self.unaligned()
        return np.diag(1 / eigenvalues) + rotation.T @ (rotation * (1 / eigenvalues[:, None] - 1 / eigenvalues))

    @property
    def rates(self) -> Array:
        return self.result["rate"].values

    @property
    def unresolved(self) -> Array:
        return self.result["unresolved"].values

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.of(self.result)

    @property
    def input_labels(self) -> dict[str, xr.Variable]:
        """Of the features as they were before scaling, projection and delays."""
        if not self.recipe.changes_features:
            return self.labels("feature")
        return {} if self.recipe.names is None else {"feature": xr.Variable("feature", self.recipe.names)}

    def labels(self, dim: str) -> dict[str, xr.Variable]:
        return {str(name): label for name, label in self.result.coords.variables.items() if label.dims == (dim,)}

    def values(self, given: Any, what: str, most_dims: int = 2) -> Values:
        """``given`` may also name a variable of the result, or one of its features."""
        if isinstance(given, str):
            given = self._named(given, what)
        elif isinstance(given, pd.Series | pd.DataFrame):
            given = self._from_pandas(given)
        if isinstance(given, xr.DataArray):
            given = self._aligned(given, what)
            labels = {
                str(name): label for name, label in given.coords.variables.items() if given.dims[0] not in label.dims
            }
            name = None if given.name is None else str(given.name)
            values = Values(given.data, tuple(map(str, given.dims[1:])), labels, name, dict(given.attrs))
        elif is_anndata(given):
            matrix, genes = expression_of(given, self.result.indexes.get(self.samples.dim), what)
            values = Values(_as_array(matrix, what), (GENE,), genes, "expression", {})
        else:
            array = _as_array(given, what)
            dims = ("column",) if array.ndim == 2 else tuple(f"dim_{axis}" for axis in range(1, array.ndim))
            values = Values(array, dims, {}, None, {})
        array = values.array
        if not 1 <= array.ndim <= most_dims or not values.width:
            wanted = "one value" if most_dims == 1 else "one value or a row of values"
            raise InputError(f"{what} must have {wanted} per sample, not the shape {array.shape}.")
        if array.dtype.kind not in "biuf":
            raise InputError(f"{what} must be real numbers, not {array.dtype}.")
        if array.shape[0] != self.count:
            # A delay embedding has no sample for the first rows of each trajectory.
            rows = self.result["input_row"].values if "input_row" in self.result.coords else None
            if rows is None or array.shape[0] <= rows.max():
                raise InputError(f"There are {self.count:,} samples, but {what} has {array.shape[0]:,} rows.")
            array = array[rows]
        return values._replace(array=array)

    def mask(self, given: Any, what: str) -> Any:
        named = isinstance(given, str) and given in self.result.variables
        listed = None if named else listed_samples(given, self.result.indexes.get(self.samples.dim), self.count, what)
        if listed is not None:
            return listed
        array = self.values(given, what, most_dims=1).array
        if array.dtype != bool:
            raise InputError(f"{what} must be a boolean mask over the samples, not of type {array.dtype}.")
        return array

    def _named(self, name: str, what: str) -> xr.DataArray:
        result = self.result
        if name in result.variables:
            return result[name]
        if "feature" in result.coords and name in result["feature"].values:
            return result["points"].sel(feature=name, drop=True).rename(name).drop_attrs(deep=False)
        raise InputError(f"{what} is {name!r}, but the result has no such variable or feature.")

    def _from_pandas(self, table: Any) -> xr.DataArray:
        dim = self.samples.dim
        coords = {} if isinstance(table.index, pd.RangeIndex) else {dim: table.index.to_numpy()}
        if table.ndim == 1:
            return xr.DataArray(table.to_numpy(), coords, dim, table.name)
        across = str(table.columns.name or "column")
        return xr.DataArray(table.to_numpy(), coords | {across: table.columns.to_numpy()}, (dim, across))

    def _aligned(self, array: xr.DataArray, what: str) -> xr.DataArray:
        dim = self.samples.dim
        if dim not in array.dims:
            return array
        if (own := match_members(array, self.result, dim, what)) is not None:
            return own
        array = array.transpose(dim, ...)
        ours, theirs = self.result.indexes.get(dim), array.indexes.get(dim)
        if ours is None or theirs is None or ours.equals(theirs):
            return array
        if not theirs.is_unique:
            if len(theirs) == len(ours):
                raise InputError(f"{what} and the result have different labels along {dim!r}.")
            return array
        rows = theirs.get_indexer(ours)
        if (rows < 0).any():
            raise InputError(f"{what} has no entry for the sample {ours[np.argmin(rows)]!r} along {dim!r}.")
        return array.isel({dim: rows})


def _as_array(given: Any, what: str) -> Any:
    if scipy.sparse.issparse(given):
        return scipy.sparse.csr_array(given)
    if isinstance(given, zarr.Array):
        return dask.array.from_zarr(given)
    if isinstance(given, dask.array.Array):
        return given
    if np.ma.is_masked(given):
        return given.astype(float).filled(np.nan)
    return as_numpy(given, what)


def separating(result: xr.Dataset) -> Array:
    """Per mode, whether it only tells groups apart. In format 1 only the unresolved ones are known to."""
    return (result["mode"].values <= result.attrs.get("separating_modes", 0)) | result["unresolved"].values
