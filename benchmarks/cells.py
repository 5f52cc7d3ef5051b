"""From raw counts to fates, against scanpy and CellRank.

CellRank needs other versions of some libraries, so ``CELLRANK_PYTHON`` may name the Python of another environment.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

import dmapdist
from benchmarks.harness import CORES, folder, measure, report
from tests.branching import Cells, counts_of, grow

MANY, FEW = 10**6, 10**5
GENES, DEPTH = 10_000, 600
_ROWS_AT_ONCE = 50_000
_CELLRANK = """
import sys, time, anndata, cellrank, numpy as np
adata = anndata.read_h5ad(sys.argv[1])
adata.X = np.zeros(adata.shape, np.float32)
start = time.perf_counter()
kernel = cellrank.kernels.PseudotimeKernel(adata, "time").compute_transition_matrix(show_progress_bar=False)
estimator = cellrank.estimators.GPCCA(kernel).set_terminal_states(adata.obs["terminal"])
estimator.compute_fate_probabilities(use_petsc=False, show_progress_bar=False)
seconds, chances = time.perf_counter() - start, estimator.fate_probabilities
np.savez(sys.argv[2], seconds=seconds, chances=chances[list(adata.obs["terminal"].cat.categories)].X)
"""


def write_counts(path: Path, count: int) -> Cells:
    cells = grow(count)
    anndata.AnnData(
        obs=pd.DataFrame(index=np.arange(count).astype(str)), var=pd.DataFrame(index=np.arange(GENES).astype(str))
    ).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        for seed, start in enumerate(range(0, count, _ROWS_AT_ONCE)):
            block = counts_of(Cells(*(part[start : start + _ROWS_AT_ONCE] for part in cells)), GENES, DEPTH, seed)
            if start:
                anndata.io.sparse_dataset(file["X"]).append(block)
            else:
                anndata.io.write_elem(file, "X", block, dataset_kwargs={"indptr_dtype": np.int64})
    return cells


def own_path(file: Path, root: int, output: Path) -> np.ndarray:
    result = dmapdist.diffusion_map(dmapdist.open_counts(file), output=output, overwrite=True)
    return dmapdist.pseudotime(result, root).values


def scanpy_path(file: Path, root: int) -> anndata.AnnData:
    import scanpy as sc

    sc.settings.n_jobs = CORES
    adata = sc.read_h5ad(file)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000)
    sc.pp.pca(adata, 30)
    sc.pp.neighbors(adata)
    sc.tl.diffmap(adata)
    adata.uns["iroot"] = root
    sc.tl.dpt(adata)
    return anndata.AnnData(obs=adata.obs, obsp=adata.obsp, uns={"neighbors": adata.uns["neighbors"]})


def own_fates(output: Path, terminals: dict[str, np.ndarray], time: np.ndarray) -> np.ndarray:
    return dmapdist.fates(output, terminals, pseudotime=time).probability.values.argmax(axis=1)


def cellrank_fates(graph: anndata.AnnData, terminals: dict[str, Any], time: Any, place: Path) -> tuple[float, Any]:
    """The time leaves out the neighbour graph, the imports and the files."""
    codes = np.column_stack(list(terminals.values())) @ np.arange(1, len(terminals) + 1) - 1
    graph.obs["time"], graph.obs["terminal"] = time, pd.Categorical.from_codes(codes, list(terminals))
    graph.write_h5ad(place / "graph.h5ad")
    python = os.environ.get("CELLRANK_PYTHON", sys.executable)
    subprocess.run([python, "-Wignore", "-c", _CELLRANK, place / "graph.h5ad", place / "fates.npz"], check=True)
    with np.load(place / "fates.npz") as found:
        return float(found["seconds"]), found["chances"].argmax(axis=1)


def run_own(place: Path, count: int, cells: Cells) -> tuple[Any, Any]:
    warm_up = partial(_warm_up, place)
    path = measure(partial(own_path, place / f"{count}.h5ad", int(cells.time.argmin()), place / "fit"), warm_up=warm_up)
    fates = measure(partial(own_fates, place / "fit", cells.latest(path.value), path.value), warm_up=warm_up)
    order = spearmanr(path.value, cells.time).statistic
    report(cells=count, tool="dmapdist", job="path", seconds=path.seconds, gb=path.gb, rank_correlation=order)
    report(
        cells=count, tool="dmapdist", job="fates", seconds=fates.seconds, gb=fates.gb, right=_right(fates.value, cells)
    )
    return path, fates


def run_peers(place: Path, cells: Cells, path: Any, fates: Any) -> tuple[float, float]:
    warm_up = partial(scanpy_path, place / "small.h5ad", 0)
    peer = measure(partial(scanpy_path, place / f"{FEW}.h5ad", int(cells.time.argmin())), warm_up=warm_up)
    order = spearmanr(peer.value.obs["dpt_pseudotime"], cells.time).statistic
    report(cells=FEW, tool="scanpy", job="path", seconds=peer.seconds, gb=peer.gb, rank_correlation=order)
    seconds, likeliest = cellrank_fates(peer.value, cells.latest(path.value), path.value, place)
    agreement = float(np.mean(likeliest == fates.value))
    report(
        cells=FEW, tool="CellRank", job="fates", seconds=seconds, right=_right(likeliest, cells), agreement=agreement
    )
    return peer.seconds, seconds


def bench_million() -> None:
    """10⁶ cells × 10,000 genes from an .h5ad. The peers' times are ten times those for 10⁵ cells."""
    with folder() as place:
        write_counts(place / "small.h5ad", 9000)
        few, many = (write_counts(place / f"{count}.h5ad", count) for count in (FEW, MANY))
        peers = run_peers(place, few, *run_own(place, FEW, few))
        path, fates = run_own(place, MANY, many)
        report(path_ratio=peers[0] * MANY / FEW / path.seconds, fates_ratio=peers[1] * MANY / FEW / fates.seconds)


def bench_real() -> None:
    """Fates of marrow cells, and the ends and the types of a worm's neurons."""
    files = [Path(os.environ.get("DMAPDIST_DATA", "data"), f"{name}_counts.h5ad") for name in ("marrow", "worm")]
    if not all(file.exists() for file in files):
        print(f"skipped: {files[0]} or {files[1]} is absent; set DMAPDIST_DATA")
        return
    marrow, worm = map(anndata.read_h5ad, files)
    for kernel in ("adaptive", "gaussian"):
        fit = partial(dmapdist.diffusion_map, kernel=kernel)
        _marrow(fit, marrow)
        _worm(fit, worm)


def _marrow(fit: Any, adata: anndata.AnnData) -> None:
    result, kinds = fit(dmapdist.open_counts(adata)), adata.obs["celltype"]
    names = ["Erythrocyte", "Monocytes", "Basophils", "Neutrophils", "Megakaryocytes"]
    time = dmapdist.pseudotime(result, (kinds == "Multipotent progenitors").values).to_series()
    terminals = {name: time[kinds == name].nlargest(30).index for name in names}
    likeliest = dmapdist.fates(result, terminals, pseudotime=time).probability.idxmax("fate").to_series()
    others = kinds.isin(names) & ~kinds.index.isin(np.concatenate(list(terminals.values())))
    report(data="marrow", kernel=result.attrs["kernel"], right=float((likeliest == kinds)[others].mean()))


def _worm(fit: Any, adata: anndata.AnnData) -> None:
    kinds = adata.obs["cell.type"].astype(str)
    lineage = adata[kinds.str.contains("ASG|AWA")]
    result = fit(dmapdist.open_counts(lineage, labels="cell.type"))
    ends = dmapdist.terminal_states(result, lineage.obs["embryo.time"].idxmin(), labels="cell.type")
    report(data="worm lineage", kernel=result.attrs["kernel"], ends=list(ends))

    shared = fit(dmapdist.open_counts(adata))["points"].values
    waterston = adata.obs["batch"].str.startswith("Waterston").values
    drawn = np.random.default_rng(0).random(adata.n_obs) < 0.7
    for components, source, prepare in (("reference's", adata, dmapdist.open_counts), ("shared", shared, np.asarray)):

        def transfer(known: np.ndarray, source: Any = source, prepare: Any = prepare) -> Any:
            return dmapdist.transfer_labels(fit(prepare(source[known])), kinds.values[known], source[~known])

        right = float(np.mean(transfer(waterston).label.values == kinds[~waterston]))
        report(data="worm", components=components, right_across_batches=right)
        for split, known in (("random", drawn), ("batches", waterston)):
            without = {kind: known & (kinds != kind).values for kind in ("ADL", "ASG", "AWA", "AWB", "AWC")}
            scores = {
                kind: roc_auc_score(kinds[~rows] == kind, transfer(rows).novelty) for kind, rows in without.items()
            }
            report(data="worm", components=components, novelty_auroc=split, **scores)
    plain = KNeighborsClassifier(15).fit(shared[waterston], kinds[waterston])
    report(data="worm", components="shared", plain_neighbours=plain.score(shared[~waterston], kinds[~waterston]))


def _right(likeliest: np.ndarray, cells: Cells) -> float:
    return float(np.mean((likeliest == cells.fate)[cells.fate >= 0]))


def _warm_up(place: Path) -> None:
    time = own_path(place / "small.h5ad", 0, place / "small")
    own_fates(place / "small", grow(len(time)).latest(time), time)
