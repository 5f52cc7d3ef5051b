"""Labels such as cell types, as numbers."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.formats.tables import column_values
from dmapdist.inputs.matching import listed
from dmapdist.reopened.fitted import Fitted


class Categories(NamedTuple):
    codes: Array
    """For each sample, its label's place among the names, or −1 where that is missing or empty."""
    names: Array

    @classmethod
    def of(cls, fitted: Fitted, labels: Any) -> "Categories":
        if isinstance(labels, str):
            kept = fitted.samples.labels
            if labels not in fitted.result.variables:
                raise InputError(
                    f"The result keeps no label {labels!r}, only: {listed(kept)}. Name it with labels= when you open "
                    "the points, or pass the values themselves."
                )
            labels = fitted.result[labels]
        if np.ndim(labels) != 1:
            raise InputError(f"labels must have one value per sample, not the shape {np.shape(labels)}.")
        values = pd.Series(np.asarray(labels, object) if not isinstance(labels, pd.Series) else labels.astype(object))
        codes, names = pd.factorize(values.where(values.notna() & (values != "")), sort=True)
        if not len(names):
            raise InputError("No sample has a label.")
        names = column_values(pd.Series(names).infer_objects())
        if names.dtype.kind == "f" and (names % 1).any():
            raise InputError("labels must be categories, not measurements. Carry numbers over with extend.")
        if isinstance(labels, pd.Series):
            codes = pd.Series(codes, labels.index)
        elif isinstance(labels, xr.DataArray):
            codes = labels.copy(data=codes)
        return cls(np.asarray(fitted.values(codes, "labels", 1).array), names)
