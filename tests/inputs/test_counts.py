import gzip
import logging

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.io
import scipy.linalg
import scipy.sparse
from branching import counts_of, grow
from hypothesis import given, settings
from hypothesis import strategies as st

from dmapdist import InputError, SettingsError, diffusion_map, open_counts, open_points, open_result, transform
from dmapdist.cli import main
from dmapdist.inputs import compressed, views
from dmapdist.inputs.prepare import sparse
from dmapdist.inputs.prepare.repeating import prepare_like

SMALL = {"n_top_genes": 150, "pca": 8}
CELLS, GENES = 500, 600


@pytest.fixture(scope="module")
def adata():
    var = pd.DataFrame({"gene_ids": [f"ENS{i}" for i in range(GENES)]}, [f"Gene{i}" for i in range(GENES)])
    cells = grow(CELLS)
    obs = pd.DataFrame({"kind": pd.Categorical(cells.fate.astype(str))}, [f"cell-{i}" for i in range(CELLS)])
    return anndata.AnnData(counts_of(cells, GENES, 120), obs, var)


@pytest.fixture(scope="module")
def fit(adata):
    return diffusion_map(open_counts(adata, **SMALL), kernel="adaptive", n_modes=4)


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(compressed, "BLOCK_ROWS", 128)


def rows(points):
    points = points.resolved()
    return points.read(slice(0, points.count))[0]


def write_market(adata, folder, prefix="", ending=".gz", antibodies=0):
    folder.mkdir(exist_ok=True)
    matrix = scipy.sparse.hstack([adata.X, np.full((adata.n_obs, antibodies), 99)]).astype(int)
    with (gzip.open if ending else open)(folder / f"{prefix}matrix.mtx{ending}", "wb") as stream:
        scipy.io.mmwrite(stream, matrix.T.tocsc() if ending else matrix.T.tocsr())
    features = [(i, name, "Gene Expression") for name, i in adata.var["gene_ids"].items()]
    features += [(f"CD{i}", f"CD{i}", "Antibody Capture") for i in range(antibodies)]
    table = pd.DataFrame(features).iloc[:, : 3 if ending else 2]
    table.to_csv(
        folder / f"{prefix}{'features' if ending else 'genes'}.tsv{ending}", sep="\t", header=False, index=False
    )
    adata.obs_names.to_series().to_csv(folder / f"{prefix}barcodes.tsv{ending}", header=False, index=False)
    return folder


def write_hdf5(adata, path, version=3):
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix" if version == 3 else "mm10")
        group.update(data=adata.X.data.astype("i4"), indices=adata.X.indices.astype("i8"), indptr=adata.X.indptr)
        group.update(shape=adata.shape[::-1], barcodes=np.array(adata.obs_names, "S"))
        ids, names = np.array(adata.var["gene_ids"], "S"), np.array(adata.var_names, "S")
        kinds = np.array(["Gene Expression"] * adata.n_vars, "S")
        new = {"features/id": ids, "features/name": names, "features/feature_type": kinds}
        group.update(new if version == 3 else {"genes": ids, "gene_names": names})
    return path


@pytest.mark.parametrize("target_sum, genes, standardize", [(None, 150, False), (1e4, 300, True), (None, None, False)])
def test_components_are_scanpys(adata, target_sum, genes, standardize):
    expected = adata.copy()
    sc.pp.normalize_total(expected, target_sum=target_sum)
    sc.pp.log1p(expected)
    if genes:
        sc.pp.highly_variable_genes(expected, n_top_genes=genes, subset=True)
    if standardize:
        expected.X = expected.X.toarray()
        sc.pp.scale(expected)
    sc.pp.pca(expected, 8)
    found = rows(open_counts(adata, n_top_genes=genes, pca=8, target_sum=target_sum, standardize=standardize))
    assert scipy.linalg.subspace_angles(found, expected.obsm["X_pca"]).max() < 1e-3
    np.testing.assert_allclose(found.var(axis=0, ddof=1), expected.uns["pca"]["variance"], rtol=3e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_source_gives_the_same_points(adata, fit, tmp_path, monkeypatch):
    def stored(name, matrix=adata.X, **more):
        made = anndata.AnnData(matrix, adata.obs, adata.var, **more)
        made.write_zarr(tmp_path / name) if name.endswith(".zarr") else made.write_h5ad(tmp_path / name)
        return tmp_path / name

    monkeypatch.setattr(views, "_STEP_BYTES", 2**16)
    logged = anndata.AnnData(adata.X.log1p(), adata.obs, adata.var, layers={"counts": adata.X}, raw=adata)
    logged.write_h5ad(tmp_path / "logged.h5ad", compression="gzip")
    named = [
        stored("rows.h5ad"), stored("columns.h5ad", adata.X.tocsc()), stored("dense.h5ad", adata.X.toarray()),
        stored("rows.zarr"), stored("columns.zarr", adata.X.tocsc()), anndata.read_h5ad(tmp_path / "rows.h5ad", "r"),
        write_market(adata, tmp_path / "new", antibodies=2), write_hdf5(adata, tmp_path / "new.h5"),
        write_market(adata, tmp_path / "old", "GSM1_", "") / "GSM1_matrix.mtx",
        write_hdf5(adata, tmp_path / "old.h5", 2),
        [adata[:200], write_hdf5(adata[200:, ::-1].copy(), tmp_path / "rest.h5")],
    ]  # fmt: skip
    opened = [open_counts(source, **SMALL) for source in named]
    opened += [open_counts(x, layer=y, **SMALL) for x in (logged, tmp_path / "logged.h5ad") for y in ("counts", "raw")]
    for points in opened:
        assert list(points.sample_labels["cell"].values) == list(adata.obs_names)
    halves = scipy.sparse.csr_array(
        ((adata.X.data / 2).repeat(2), adata.X.indices.repeat(2), 2 * adata.X.indptr), adata.shape
    )
    opened += [open_counts(x, **SMALL) for x in (adata.X.tocoo(), adata.X.astype("u1"), adata.X.toarray(), halves)]
    for points in opened:
        np.testing.assert_allclose(rows(points), fit.points, atol=1e-4)


def test_a_query_is_matched_by_name(adata, fit, tmp_path, caplog):
    query = adata[100:160, np.random.default_rng(0).permutation(GENES)].copy()
    other = anndata.AnnData(np.ones((60, 1)), query.obs, pd.DataFrame({"gene_ids": ["ENS"]}, ["Other"]))
    by_id = anndata.AnnData(query.X, query.obs, pd.DataFrame(index=query.var["gene_ids"].values))
    for source in (
        query, by_id, anndata.concat([other, query], axis=1), write_market(query, tmp_path / "query"),
        open_counts(query), adata.X[100:160],
    ):  # fmt: skip
        np.testing.assert_allclose(transform(fit, source).eigenvector, fit.eigenvector[100:160], atol=1e-4)

    with caplog.at_level(logging.WARNING, "dmapdist"):
        fewer = rows(prepare_like(fit, query[:, :540]))
    assert "lacks" in caplog.text and np.corrcoef(fewer[:, 0], fit.points[100:160, 0])[0, 1] > 0.97
    with pytest.raises(InputError, match=r"lacks 15\d of the 15\d variable genes.*GENE"):
        transform(fit, anndata.AnnData(query.X, var=pd.DataFrame(index=query.var_names.str.upper())))
    with pytest.raises(InputError, match="without names 600 are needed"):
        transform(fit, query.X[:, :500])
    with pytest.raises(InputError, match="not raw counts"):
        transform(fit, adata.X.log1p())


def test_job_files_the_command_line_and_workers(adata, fit, tmp_path, client):
    adata.write_h5ad(tmp_path / "cells.h5ad")
    source, options = str(tmp_path / "cells.h5ad"), ["--kernel", "adaptive", "--n-modes", "4", "--labels", "kind"]
    assert main(["run", source, str(tmp_path / "a"), "--counts", "--n-top-genes", "150", "--pca", "8", *options]) == 0
    assert main(["transform", str(tmp_path / "a"), str(write_hdf5(adata, tmp_path / "q.h5")), str(tmp_path / "q")]) == 0
    np.testing.assert_allclose(open_result(tmp_path / "q").eigenvector, fit.eigenvector, atol=1e-3)
    assert list(open_result(tmp_path / "a").kind.values) == list(adata.obs["kind"])
    (tmp_path / "job.toml").write_text('input = "cells.h5ad"\noutput = "b"\n[points]\ncounts = true\n')
    assert main(["run", "--config", str(tmp_path / "job.toml")]) == 0
    assert open_result(tmp_path / "b").sizes["feature"] == 30
    for remote in (source, adata):
        found = diffusion_map(open_counts(remote, **SMALL), kernel="adaptive", n_modes=2, client=client)
        np.testing.assert_allclose(found.points, fit.points, atol=1e-4)


@settings(max_examples=12)
@given(st.integers(0, 99), st.sampled_from([0.05, 0.6]), st.booleans(), st.sampled_from([10, 4096]))
def test_pca_of_a_sparse_matrix_is_that_of_the_dense_one(seed, density, standardize, whole):
    rng = np.random.default_rng(seed)
    dense = (rng.normal(size=(300, 1)) * 3 + rng.normal(size=(300, 40))) * (rng.random((300, 1)) < 1.5 * density)
    dense *= rng.random(dense.shape) < 0.7
    dense[:, 0], dense[:, 1] = 0, 0.1
    settings = {"pca": 3, "standardize": standardize, "feature_weights": rng.uniform(0.5, 2, 40)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse, "_WHOLE_COVARIANCE", whole)
        found = rows(open_points(scipy.sparse.coo_array(dense), **settings))
    np.testing.assert_allclose(found, rows(open_points(dense, **settings)), atol=2e-2 if whole == 10 else 1e-8)


def test_sparse_and_dense_points_are_interchangeable(adata, tmp_path):
    scipy.io.mmwrite(tmp_path / "plain.mtx", adata.X)
    result = diffusion_map(open_points(adata, variable="X", pca=5), kernel="adaptive", n_modes=2)
    for source in (adata, adata.X, adata.X.toarray(), tmp_path / "plain.mtx"):
        np.testing.assert_allclose(rows(prepare_like(result, source)), result.points, atol=1e-4)


def test_refusals(adata, tmp_path):
    def changed(row, value):
        matrix = adata.X.copy()
        matrix.data[matrix.indptr[row] : matrix.indptr[row + 1]] = value
        return matrix

    cut = write_market(adata, tmp_path / "cut", ending="")
    (cut / "matrix.mtx").write_text("".join((cut / "matrix.mtx").read_text().splitlines(True)[:-5]))
    scipy.io.mmwrite(tmp_path / "alone.mtx", adata.X)
    with h5py.File(write_hdf5(adata, tmp_path / "corrupt.h5"), "r+") as file:
        file["matrix/indices"][-1] = GENES
    for source, options, message in [
        (adata.X.log1p(), {}, "not raw counts"),
        (changed(300, -1), {}, "Row 300 has the value -1"),
        (changed(301, np.nan), {}, "Row 301 has the value nan"),
        (changed(302, 0), {}, "row 302 has no counts"),
        (adata, {"layer": "spliced"}, "no matrix 'spliced'.*It has: X"),
        (adata, {"n_top_genes": 10}, "pca=30 is more than"),
        (adata.X, {"layer": "counts"}, "has no layers"),
        (cut, {}, "cut short"),
        (tmp_path / "alone.mtx", {}, "cells or genes"),
        (tmp_path / "corrupt.h5", {}, "corrupt"),
    ]:
        with pytest.raises((InputError, SettingsError), match=message):
            open_counts(source, **options).resolved()
    with pytest.raises(InputError, match="open_counts"):
        open_points(cut)
