"""Fields with several dimensions besides the samples', and the way from their cells to features and back."""

import math
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError

# Above this lies NetCDF's default fill value, which no attribute declares.
_UNWRITTEN = 9.9e36


@dataclass(frozen=True)
class FieldGrid:
    sizes: dict[str, int]
    cells: Array
    """For each feature, its place in the flattened grid. Cells that are always missing have no feature."""
    coords: dict[str, xr.Variable]

    @classmethod
    def of(cls, snapshot: xr.DataArray) -> "FieldGrid":
        """The cells that have a value in one sample. ``features`` holds every other sample to the same cells."""
        coords = {
            str(name): xr.Variable(label.dims, label.values, plain_attributes(label))
            for name, label in snapshot.coords.variables.items()
            if label.ndim
        }
        sizes = {str(dim): size for dim, size in snapshot.sizes.items()}
        return cls(sizes, np.flatnonzero(_present(snapshot.values)), coords)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())

    def whole(self) -> "FieldGrid":
        return replace(self, cells=np.arange(math.prod(self.shape)))

    def features(self, block: Array, gaps: bool = False) -> Array:
        """(sample, *grid) to (sample, feature). With ``gaps``, a missing value is NaN and not an error."""
        flat = block.reshape(len(block), math.prod(self.shape))
        if gaps:
            flat = flat[:, self.cells]
            return np.where(_present(flat), flat, np.nan)
        if len(self.cells) == flat.shape[1] and flat.size and _present(np.array([flat.min(), flat.max()])).all():
            return flat
        expected = np.zeros(flat.shape[1], bool)
        expected[self.cells] = True
        differs = np.flatnonzero((_present(flat) != expected).any(axis=0))
        if len(differs):
            raise InputError(
                f"The cell at {self._describe(differs[0])} is missing in some samples and not in others. "
                "Only cells that are always missing are dropped: fill the gaps, or mask such cells throughout."
            )
        return flat if expected.all() else flat[:, self.cells]

    def per_feature(self, values: xr.DataArray, what: str) -> Array:
        """Values given along some of the grid's dimensions, broadcast by name."""
        unknown = [dim for dim in values.dims if dim not in self.sizes]
        if unknown:
            raise InputError(f"{what} have the dimension {unknown[0]!r}, but the field has {', '.join(self.sizes)}.")
        for dim in map(str, values.dims):
            ours, theirs = self.coords.get(dim), values.coords.variables.get(dim)
            labelled = ours is not None and theirs is not None
            if values.sizes[dim] < self.sizes[dim] or (values.sizes[dim] > self.sizes[dim] and not labelled):
                raise InputError(f"{what} have {values.sizes[dim]} entries along {dim!r}, not {self.sizes[dim]}.")
            if ours is not None and theirs is not None:
                values = values.isel({dim: _positions(ours.values, theirs.values, f"{what} differ along {dim!r}")})
        return values.variable.set_dims(self.sizes).values.ravel()[self.cells]

    def labels(self) -> dict[str, xr.Variable]:
        """Where each feature lies."""
        return {
            name: xr.Variable("feature", label.set_dims(self.sizes).values.ravel()[self.cells], label.attrs)
            for name, label in self.coords.items()
        }

    def unstack(self, values: xr.DataArray, dim: str = "feature") -> xr.DataArray:
        """Values along ``dim``, one per feature, on the grid. Dropped cells are NaN."""
        values = values.transpose(..., dim)
        flat = np.full((*values.shape[:-1], math.prod(self.shape)), np.nan, np.result_type(values.dtype, "f4"))
        flat[..., self.cells] = values.values
        kept = {name: label for name, label in values.coords.variables.items() if dim not in label.dims}
        dims = (*values.dims[:-1], *self.sizes)
        return xr.DataArray(
            flat.reshape(values.shape[:-1] + self.shape), kept | self.coords, dims, values.name, values.attrs
        )

    def differences(self, other: "FieldGrid") -> set[str]:
        """The dimensions and coordinates that both have, with other sizes or values."""
        sizes = {dim for dim, size in self.sizes.items() if other.sizes.get(dim, size) != size}
        labels = {name for name, label in self.coords.items() if not label.equals(other.coords.get(name, label))}
        return sizes | labels

    def renamed(self, names: dict[str, str]) -> "FieldGrid":
        coords = {
            names.get(name, name): xr.Variable([names.get(str(d), d) for d in label.dims], label.data, label.attrs)
            for name, label in self.coords.items()
        }
        return FieldGrid({names.get(dim, dim): size for dim, size in self.sizes.items()}, self.cells, coords)

    def _describe(self, cell: int) -> str:
        index = dict(zip(self.sizes, np.unravel_index(cell, self.shape), strict=True))
        return ", ".join(f"{dim}={self.coords[dim].values[i] if dim in self.coords else i}" for dim, i in index.items())


def plain_attributes(label: xr.Variable) -> dict[str, str]:
    """The attributes that stay true of a label in a result, and that any store can hold."""
    return {
        key: value
        for key, value in label.attrs.items()
        if isinstance(value, str) and key not in ("bounds", "coordinates", "climatology")
    }


def _present(values: Array) -> Array:
    return np.abs(values) < np.float32(_UNWRITTEN)


def _positions(wanted: Array, given: Array, problem: str) -> Array:
    """Where each wanted coordinate is among the given ones. Files keep the same grid in different precisions."""
    if np.array_equal(wanted, given):
        return np.arange(len(given))
    order = np.argsort(given, kind="stable")
    if wanted.dtype.kind in "iuf" and given.dtype.kind in "iuf":
        found = order[np.searchsorted((given[order][1:] + given[order][:-1].astype(float)) / 2, wanted)]
        same = np.isclose(wanted, given[found], 1e-6, 0)
    else:
        found = order[np.minimum(np.searchsorted(given[order].astype(str), wanted.astype(str)), len(given) - 1)]
        same = wanted == given[found]
    if not same.all():
        first = np.argmin(same)
        raise InputError(f"{problem}: {given[found[first]]} where {wanted[first]} was expected.")
    return found
