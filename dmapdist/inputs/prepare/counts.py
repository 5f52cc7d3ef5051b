"""Raw counts become the logarithms of their variable genes, at equal depth. They stay sparse."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.checks import check, check_whole, is_positive
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.compressed import BLOCK_ROWS, over_blocks, read_block, refuse_outside
from dmapdist.inputs.matching import listed
from dmapdist.inputs.options import Option
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.moments import Run, tasks_for
from dmapdist.inputs.prepare.step import Step
from dmapdist.inputs.views import View
from dmapdist.native.counts import UNCOUNTED, UNUSED, at_equal_depth, column_sums
from dmapdist.progress import log

TOP_GENES, COMPONENTS = 2000, 30
GENE_ID = "gene_id"
"""The label of the features that holds their second names, such as Ensembl's."""
_NAMINGS = ("feature", GENE_ID)
_BINS = 20
# No logarithm of counts exceeds this, even to the base 2 and per million.
_LARGEST_LOGARITHM = 20
_MOST_MISSING = 1 / 3


def _depth(value: Any) -> float:
    check("target_sum", value, is_positive(value), "a positive number")
    return float(value)


class Counts(Step):
    NAME, ORDER, MATCHES, PCA = "counts", 5, True, COMPONENTS
    OPTIONS = (
        Option("counts", "the input is raw counts of cells by genes: normalise, pick genes and project", parse=bool),
        Option("layer", "the AnnData layer that holds the counts, or raw (default: X)"),
        Option(
            "n_top_genes", f"of the counts, keep the N most variable genes (default: {TOP_GENES})", "N", int,
            clean=lambda count: check_whole("n_top_genes", count, 2),
        ),
        Option("target_sum", "scale each cell's counts to this total (default: the median)", "N", float, clean=_depth),
    )  # fmt: skip

    def check(self, points: Points) -> None:
        if "layer" in self.given and "variable" not in points.recipe.reading:
            raise SettingsError(f"layer={self.given['layer']!r} was given, but the input has no layers.")
        _refuse_logarithms(points)

    def learn(self, points: Points, run: Run) -> dict[str, Array]:
        if points.count < 2:
            raise InputError(f"Picking variable genes takes several cells, and there are {points.count}.")
        depths, sums = zip(*over_blocks(points.values, run, _measure, tasks_for(16 * points.features)), strict=True)
        depth = self.given.get("target_sum") or float(np.median(np.concatenate(depths)))
        share, square = np.sum(sums, axis=0) / points.count
        mean, variance = depth * share, depth**2 * (square - share**2) * points.count / (points.count - 1)
        variable = _variable_genes(mean, variance, self.given.get("n_top_genes", TOP_GENES))
        return {"mean": mean, "variable": variable} | _names(points)

    def apply(self, points: Points, run: Run) -> Points:
        _refuse_logarithms(points)
        mean, variable, known = self.learnt["mean"], self.learnt["variable"], self._match(points)
        present = np.isin(np.arange(len(mean)), known)
        if len(lacking := variable[~present[variable]]):
            self._report(points, lacking, np.log1p(mean[lacking]).sum() / np.log1p(mean[variable]).sum())
        places = np.append(np.full(len(mean), UNUSED, np.int32), np.int32(UNCOUNTED))
        places[variable] = np.arange(len(variable))
        # The means add up to the depth. Genes that were not measured must not raise the others' share of it.
        values = _Logarithms(points.values, places[known], float(mean[present].sum()), (points.count, len(variable)))
        names = {key: xr.Variable("feature", self.learnt[key][variable]) for key in _NAMINGS if key in self.learnt}
        return replace(points, values=values, feature_labels=names, period=None, chunk_rows=1)

    def undo(self, values: Array, differences: bool) -> Array:
        """The logarithms are kept, and genes that were not picked are NaN."""
        genes = np.full((len(values), len(self.learnt["mean"])), np.nan)
        genes[:, self.learnt["variable"]] = values
        return genes

    def _match(self, points: Points) -> Array:
        """For each of the points' genes, its place among the fit's, or −1. Symbols and identifiers are both tried."""
        count, given = len(self.learnt["mean"]), list(_names(points).values())
        ours = [self.learnt[key].astype(object) for key in _NAMINGS if key in self.learnt]
        if not given or not ours or any(np.array_equal(names, ours[0]) for names in given):
            if points.features != count:
                raise InputError(f"The new data has {points.features:,} genes, and without names {count:,} are needed.")
            return np.arange(count)
        pairs = [(pd.Index(own), pd.Index(other)) for own in ours for other in given]
        own, other = max(pairs, key=lambda pair: pair[0].isin(pair[1]).sum())
        repeated = own[own.duplicated()].union(other[other.duplicated()])
        if len(doubtful := own[self.learnt["variable"]].intersection(other).intersection(repeated)):
            raise InputError(f"Several genes are called {doubtful[0]!r}. Call var_names_make_unique() first.")
        first = np.flatnonzero(~own.duplicated())
        return np.append(first, -1)[own[first].get_indexer(other)]

    def _report(self, points: Points, lacking: Array, share: float) -> None:
        count, names = len(self.learnt["variable"]), listed(self.learnt["feature"][lacking], 3)
        what = f"The new data lacks {len(lacking):,} of the {count:,} variable genes ({names})"
        if share > _MOST_MISSING:
            raise InputError(
                f"{what}, with {share:.0%} of their expression. Its genes are called "
                f"{listed(points.feature_labels['feature'].values, 3)}. Rename them, or fit on the genes in common."
            )
        log.warning("%s, with %.0f%% of their expression. They count as not expressed.", what, 100 * share)


@dataclass(frozen=True)
class _Logarithms(View):
    source: Any
    places: Array
    depth: float
    shape: tuple[int, ...]
    dtype = np.dtype(np.float32)
    sparse = True

    def __getitem__(self, rows: slice) -> csr_array:
        depths, block = at_equal_depth(_counts(self.source, rows), self.places, self.shape[1], self.depth)
        _refuse_empty(depths, rows.start)
        np.log1p(block.data, out=block.data)
        return block


def _names(points: Points) -> dict[str, Array]:
    labels = points.feature_labels
    return {key: np.array([str(name) for name in labels[key].values], object) for key in _NAMINGS if key in labels}


def _counts(values: Any, rows: slice) -> csr_array:
    block = read_block(values, rows)
    rule = "Counts are finite and never negative. If these are scaled, name the raw ones with layer= (--layer)."
    refuse_outside(block, rows.start, 0, float(np.finfo(np.float32).max), rule)
    return block


def _refuse_logarithms(points: Points) -> None:
    first = _counts(points.values, slice(0, min(points.count, BLOCK_ROWS))).data
    if len(first) and first.max() < _LARGEST_LOGARITHM and (first % 1).any():
        raise InputError(
            f"These are not raw counts: they are fractions up to {first.max():.3g}, as after normalising or taking "
            "logarithms. Name the counts with layer= (--layer), or use open_points with pca=."
        )


def _refuse_empty(depths: Array, first_row: int) -> None:
    if not depths.all():
        raise InputError(
            f"The cell in row {first_row + np.argmin(depths):,} has no counts, so it has no place among the others. "
            "Leave out empty cells, as Cell Ranger's filtered matrix or scanpy.pp.filter_cells does."
        )


def _measure(values: Any, ranges: list[slice]) -> tuple[Array, Array]:
    depths, sums = [], np.zeros((2, values.shape[1]))
    for rows in ranges:
        totals, more = column_sums(_counts(values, rows), per_total=True)
        _refuse_empty(totals, rows.start)
        depths.append(totals)
        sums += more
    return np.concatenate(depths), sums


def _variable_genes(mean: Array, variance: Array, count: int) -> Array:
    """Seurat's rule, which is scanpy's default: the highest dispersions for their bin of means, and any ties."""
    if count >= len(mean):
        return np.arange(len(mean))
    varies = variance > 0
    dispersion = pd.Series(np.log(np.where(varies, variance, np.nan) / np.where(varies, mean, 1)))
    bins = dispersion.groupby(pd.cut(np.log1p(mean), _BINS, labels=False))
    scores = (dispersion - bins.transform("mean")) / bins.transform("std")
    # A gene alone in its bin has nothing to be compared with, and counts as one deviation above the usual.
    scores = scores.mask(varies & (bins.transform("count") == 1), 1.0)
    return np.flatnonzero(scores >= scores.nlargest(count).min())
