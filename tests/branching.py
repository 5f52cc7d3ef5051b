"""Cells on a branching trajectory, as points and as counts."""

from typing import NamedTuple

import anndata
import numba
import numpy as np
import pandas as pd
import scipy.sparse

FORKS = (-1, 0, 0, 1, 1, 2, 2, 6, 6)
"""Each branch's parent, for five fates."""


class Cells(NamedTuple):
    branch: np.ndarray
    along: np.ndarray
    """The share of its branch that is behind a cell."""
    time: np.ndarray
    fate: np.ndarray
    """From 0 on the last branches, and −1 before them."""

    def latest(self, time, count=30):
        """A mask for each fate."""
        fates = range(self.fate.max() + 1)
        return {f"fate {k}": (self.fate == k) & (time >= np.sort(time[self.fate == k])[-count]) for k in fates}


def grow(count, seed=0, parents=FORKS):
    rng, parents = np.random.default_rng(seed), np.array(parents)
    sizes, depth = rng.uniform(0.6, 1.4, len(parents)), np.zeros(len(parents))
    for branch in range(1, len(parents)):
        depth[branch] = depth[parents[branch]] + 1
    last = ~np.isin(np.arange(len(parents)), parents)
    branch, along = rng.choice(len(parents), count, p=sizes / sizes.sum()), rng.random(count)
    return Cells(branch, along, depth[branch] + along, np.where(last, np.cumsum(last) - 1, -1)[branch])


def _nodes(steps, parents):
    """Where the root starts, and then where each branch ends."""
    nodes = np.zeros((len(parents) + 1, steps.shape[1]))
    for branch, parent in enumerate(parents):
        nodes[branch + 1] = nodes[parent + 1] + steps[branch]
    return nodes


def branching_points(count, seed=0, parents=FORKS, features=20, noise=0.7):
    cells, rng = grow(count, seed, parents), np.random.default_rng([seed, 1])
    nodes = _nodes(10 * np.linalg.qr(rng.normal(size=(features, len(parents))))[0].T, parents)
    start, end = nodes[np.array(parents)[cells.branch] + 1], nodes[cells.branch + 1]
    return start + cells.along[:, None] * (end - start) + noise * rng.normal(size=(count, features)), cells


def counts_of(cells, genes, depth, seed=0, parents=FORKS):
    """Multinomial counts of log-normal depth. Along each branch, a tenth of the genes rise or fall."""
    rng = np.random.default_rng(12)
    steps = 1.5 * rng.normal(size=(len(parents), genes)) * (rng.random((len(parents), genes)) < 0.1)
    shares = np.cumsum(np.exp(rng.normal(size=genes) + _nodes(steps, parents)), axis=1)
    # Drawing from a table of quantiles takes one look-up for each molecule.
    tables = np.array([np.searchsorted(row / row[-1], np.arange(0.5, 2**16) / 2**16) for row in shares], np.uint16)
    depths = np.ceil(depth * np.random.default_rng([seed, 2]).lognormal(0, 0.3, len(cells.time))).astype(np.int64)
    parts = _draw(tables, np.array(parents)[cells.branch] + 1, cells.branch + 1, cells.along, depths, genes, seed)
    return scipy.sparse.csr_matrix(parts, shape=(len(depths), genes))


@numba.njit
def _draw(tables, start, end, along, depths, genes, seed):
    np.random.seed(seed)
    data, columns = np.empty(depths.sum() + 1, np.float32), np.empty(depths.sum() + 1, np.int32)
    pointers, row, used = np.zeros(len(depths) + 1, np.int32), np.zeros(genes, np.int32), 0
    for cell in range(len(depths)):
        later = np.random.binomial(depths[cell], along[cell])
        for molecule in range(depths[cell]):
            row[tables[end[cell] if molecule < later else start[cell], np.random.randint(2**16)]] += 1
        for gene in range(genes):
            data[used], columns[used] = row[gene], gene
            used += row[gene] > 0
            row[gene] = 0
        pointers[cell + 1] = used
    return data[:used], columns[:used], pointers


def write_branching_counts(path):
    """A file as the manual's reader has it: stem cells that become red or white ones. The first is the earliest."""
    parents = (-1, 0, 0)
    cells = grow(600, 0, parents)
    cells = Cells(*(part[np.argsort(cells.time)] for part in cells))
    obs = pd.DataFrame({"cell_type": np.array(["stem", "red", "white"])[cells.branch]}, [f"c{i}" for i in range(600)])
    var = pd.DataFrame(index=[f"gene{i}" for i in range(400)])
    anndata.AnnData(counts_of(cells, 400, 4000, 0, parents), obs, var).write_h5ad(path)
