"""Decode a stored dataset by the CF conventions. What netCDF4 would mask is missing, which xarray leaves undone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from dmapdist.arrays import Array
from dmapdist.inputs.points import check_size

# What NetCDF puts where nothing was written, unless the variable has a _FillValue.
_DEFAULT_FILLS = {
    "i1": -127, "u1": 255, "i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295,
    "i8": -9223372036854775806, "u8": 18446744073709551614, "f4": 9.969209968386869e36, "f8": 9.969209968386869e36,
}  # fmt: skip


def is_packed(attributes: Mapping[Any, Any]) -> bool:
    return "scale_factor" in attributes or "add_offset" in attributes


def decode(raw: xr.Dataset, name: str, sources: Mapping[Any, Any] | None = None) -> xr.Dataset:
    """``sources`` are given for NetCDF: what to index in place of each variable, whose file is about to be closed."""
    check_size(raw.sizes.values(), name)
    variables = {
        key: _masked(variable, sources[key] if sources else variable, sources is not None)
        for key, variable in raw.variables.items()
    }
    masked = xr.Dataset(variables, attrs=raw.attrs)
    try:
        return xr.decode_cf(masked, decode_timedelta=False)
    except (ValueError, OverflowError):
        # "months since 1960" is common, and has no exact dates. Its numbers still order the samples.
        return xr.decode_cf(masked, decode_times=False, decode_timedelta=False)


@dataclass
class _Masked(BackendArray):
    source: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    unwritten: Any = None
    limits: tuple[Any, Any] = (None, None)
    unsigned: bool = False
    marker: Any = np.nan
    """What xarray will take for missing."""

    def __getitem__(self, key: Any) -> Array:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        values = np.asarray(self.source[key])
        invalid = np.False_ if self.unwritten is None else values == self.unwritten
        compared = values.astype(f"u{values.itemsize}") if self.unsigned else values
        for limit, beyond in zip(self.limits, (np.less, np.greater), strict=True):
            if limit is not None:
                invalid = invalid | beyond(compared, limit.astype(compared.dtype))
        return np.where(invalid, np.array(self.marker, values.dtype), values) if invalid.any() else values


def _masked(variable: xr.Variable, source: Any, netcdf: bool) -> xr.Variable:
    attributes, dtype = dict(variable.attrs), variable.dtype
    array = _Masked(source, variable.shape, dtype)
    if (default := _DEFAULT_FILLS.get(dtype.str[1:])) is not None:
        # Whole numbers that can be missing become floats, which labels should not. Plain bytes use all their values.
        measured = dtype.kind == "f" or is_packed(attributes) or (variable.ndim > 1 and dtype.itemsize > 1)
        array.unwritten = dtype.type(default) if netcdf and measured and "_FillValue" not in attributes else None
        limits = list(np.ravel(attributes.get("valid_range", [])))
        limits = limits if len(limits) == 2 else [attributes.get("valid_min"), attributes.get("valid_max")]
        array.limits = _limit(limits[0], variable), _limit(limits[1], variable)
        array.unsigned = dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"
        if dtype.kind != "f" and any(given is not None for given in (array.unwritten, *array.limits)):
            declared = next((key for key in ("_FillValue", "missing_value") if key in attributes), "_FillValue")
            array.marker = np.ravel(attributes.setdefault(declared, dtype.type(default)))[0]
    if not netcdf and all(limit is None for limit in array.limits):
        return variable
    return xr.Variable(variable.dims, indexing.LazilyIndexedArray(array), attributes, variable.encoding)


def _limit(given: Any, variable: xr.Variable) -> Array | None:
    """A limit is for the values as stored. Files that give it in other terms are common, and it is then passed over."""
    limit = np.ravel(given)[:1].squeeze()
    if limit.dtype.kind not in "iuf" or limit.ndim:
        return None
    if variable.dtype.kind == "f":
        return limit.astype(variable.dtype)
    if limit.dtype.kind == "f" and is_packed(variable.attrs):
        packed = (limit - variable.attrs.get("add_offset", 0)) / variable.attrs.get("scale_factor", 1)
        if np.iinfo(variable.dtype).min - 1 <= packed <= np.iinfo(variable.dtype).max + 1:
            return None  # in the units of the unpacked values
    with np.errstate(invalid="ignore"):
        return limit.astype(variable.dtype) if limit.astype(variable.dtype) == limit else None
