"""scanpy itself works on what ``to_anndata`` writes."""

import anndata
import matplotlib
import numpy as np
import pandas as pd
import pytest
import scanpy
from branching import counts_of, grow
from scipy.stats import spearmanr

from dmapdist import InputError, SettingsError, committor, diffusion_map, evolve, open_points, pseudotime, tl
from dmapdist.interfaces.anndata import to_anndata

matplotlib.use("agg")


@pytest.fixture(scope="module")
def cells():
    """A curve with a thin stretch, over which 15 neighbours do not reach."""
    progress = np.concatenate([np.linspace(0, 0.49, 600), np.linspace(0.51, 1, 600)])
    obs = pd.DataFrame(index=[f"cell{i}" for i in range(1200)])
    return anndata.AnnData(obs=obs, obsm={"X_pca": np.column_stack([progress, progress**2, np.sin(progress)])})


@pytest.fixture(scope="module")
def result(cells):
    return diffusion_map(cells, epsilon=1.5e-4)


def test_scanpy_plots_and_orders_the_cells(cells, result, tmp_path):
    order = np.random.default_rng(0).permutation(1200)[:1100]
    adata = to_anndata(result, cells[order].copy())
    adata.write_h5ad(tmp_path / "out.h5ad")
    adata = anndata.read_h5ad(tmp_path / "out.h5ad")
    modes = result.eigenvector.values[order]
    np.testing.assert_allclose(
        scanpy.pl.diffmap(adata, components="2,3", show=False).collections[0].get_offsets(), modes[:, :2]
    )

    adata.uns["iroot"] = root = int(order.argmin())
    scanpy.tl.dpt(adata, n_dcs=11)
    eigenvalues = result.eigenvalue.values
    assert eigenvalues[0] > 0.9994
    distances = np.linalg.norm((modes - modes[root]) * eigenvalues / (1 - eigenvalues), axis=1)
    np.testing.assert_allclose(adata.obs["dpt_pseudotime"], distances / distances.max(), atol=1e-6)


def test_an_existing_graph_is_kept(cells, result):
    adata = cells.copy()
    adata.uns["neighbors"] = {"params": {"method": "umap"}}
    assert to_anndata(result, adata).uns["neighbors"] == {"params": {"method": "umap"}}


def test_unknown_cells_are_refused(cells, result):
    with pytest.raises(InputError, match="200 cells, such as 'cell1000'"):
        to_anndata(result.isel(cell=slice(1000)), cells.copy())


def atlas(types, apart, seed=0):
    """A trajectory of 600 cells, and other types of 60."""
    rng = np.random.default_rng(seed)
    time, points = rng.random(600), 0.5 * rng.normal(size=(600 + 60 * types, 20))
    points[:600, 0] += 20 * time
    points[600:, 1:] += apart * np.eye(19)[np.arange(60 * types) // 60]
    return anndata.AnnData(obsm={"X_pca": points}, obs=pd.DataFrame(index=np.arange(len(points)).astype(str))), time


@pytest.mark.parametrize("own_graph", [False, True])
@pytest.mark.parametrize("types, apart, settings", [(1, 15, {}), (12, 15, {}), (12, 6, {"epsilon": 1.5})])
def test_dpt_orders_a_trajectory_beside_other_types(types, apart, settings, own_graph):
    adata, time = atlas(types, apart)
    result = diffusion_map(adata, **settings or {"kernel": "adaptive"})
    assert result.attrs["separating_modes"] >= min(types, 10) and result.unresolved.any() != bool(settings)
    if own_graph:
        scanpy.pp.neighbors(adata, use_rep="X_pca", method="gauss")
    to_anndata(result, adata).uns["iroot"] = int(time.argmin())
    scanpy.tl.dpt(adata)
    found = adata.obs["dpt_pseudotime"].values
    assert spearmanr(found[:600], time).statistic > 0.98 and found[600:].min() > found[:600].max()
    assert settings or np.isinf(found[600:]).all()


def test_a_small_lobe_does_not_take_the_place_of_a_branch():
    rng = np.random.default_rng(0)
    points = 0.6 * rng.normal(size=(1330, 10))
    points[:1000, 0] += np.linspace(-10, 10, 1000)
    points[1000:1300, 1] += np.linspace(0, 3, 300)
    points[1300:, 0] += 8
    points[1300:, 2] += np.linspace(1.5, 6, 30)
    adata = anndata.AnnData(obsm={"X_pca": points}, obs=pd.DataFrame(index=np.arange(1330).astype(str)))
    result = diffusion_map(adata, kernel="adaptive")
    to_anndata(result, adata).uns["iroot"] = 0
    scanpy.tl.dpt(adata, n_branchings=1)
    groups = adata.obs["dpt_groups"].values
    assert len({groups[0], groups[999], groups[1299]}) == 3
    assert spearmanr(adata.obs["dpt_pseudotime"], pseudotime(result, 0)).statistic > 0.99


def test_diffmap_takes_scanpys_arguments():
    adata, time = atlas(0, 0)
    expected = diffusion_map(adata.obsm["X_pca"][:, :5], kernel="adaptive", n_modes=14)
    assert tl.diffmap(adata, n_pcs=5, transition_key="T_fwd") is None
    np.testing.assert_allclose(adata.obsm["X_diffmap"][:, 1:], expected.eigenvector, atol=1e-6)
    modes = adata.obsm["X_diffmap"]
    np.testing.assert_allclose(adata.obsp["T_fwd"] @ modes, modes * np.append(1, expected.eigenvalue), atol=0.02)
    adata.uns["iroot"] = int(time.argmin())
    scanpy.tl.dpt(adata)
    assert spearmanr(adata.obs["dpt_pseudotime"], time).statistic > 0.98

    adata.obsm["X_other"] = np.random.default_rng(1).permutation(time)[:, None] * [30, 0] + adata.obsm["X_pca"][:, 1:3]
    scanpy.pp.neighbors(adata, use_rep="X_other", method="gauss", key_added="other")
    for options in ({"use_rep": "X_other"}, {"neighbors_key": "other"}):
        changed = tl.diffmap(adata, 4, key_added="X_new", copy=True, **options)
        assert "X_new" not in adata.obsm and np.array_equal(changed.obsm["X_diffmap"], modes)
        assert changed.obsm["X_new"].shape == (600, 4) and changed.uns["X_new"]["evals"].shape == (4,)
        assert abs(spearmanr(changed.obsm["X_new"][:, 1], adata.obsm["X_other"][:, 0]).statistic) > 0.98
    scanpy.pp.neighbors(adata, use_rep="X_other", method="gauss")
    tl.diffmap(adata, 4)
    np.testing.assert_allclose(adata.obsm["X_diffmap"], changed.obsm["X_new"], atol=1e-6)
    for options, message in [
        ({"use_rep": "X_umap"}, "no 'X_umap'"),
        ({"n_pcs": 21}, "only 20 columns"),
        ({"neighbors_key": "absent"}, "no graph"),
        ({"neighbors_key": "other", "n_pcs": 5}, "cannot go with it"),
    ]:
        with pytest.raises((InputError, SettingsError), match=message):
            tl.diffmap(adata, **options)


def test_diffmap_of_genes_and_their_imputation(partitions):
    cells = grow(400, 0, (-1,))
    adata = anndata.AnnData(counts_of(cells, 120, 2000, 0, (-1,))[np.r_[:400, :20]])
    scanpy.pp.normalize_total(adata)
    scanpy.pp.log1p(adata)
    partitions(3)
    tl.diffmap(adata, 3, n_pcs=4, transition_key="T")
    assert abs(spearmanr(adata.obsm["X_diffmap"][:400, 1], cells.time).statistic) > 0.95
    result = diffusion_map(open_points(adata, variable="X", pca=4), kernel="adaptive", n_modes=2)
    smooth = evolve(result, adata[::-1, ["7", "3"]], steps=2)
    assert smooth.dims == ("cell", "gene") and list(smooth.gene) == ["7", "3"]
    np.testing.assert_allclose(smooth, adata.obsp["T"] @ adata.obsp["T"] @ adata.X[:, [7, 3]].toarray(), atol=1e-4)
    with pytest.raises(InputError, match="320 cells, such as '100', are not in values"):
        evolve(result, adata[:100], steps=1)


def test_sets_are_masks_names_or_rows(cells, result):
    start, end = np.arange(1200) < 3, np.arange(1200) > 1196
    time, chance = pseudotime(result, start), committor(result, start, end)
    for given in (
        ["cell2", "cell0", "cell1"],
        {"cell0", "cell1", "cell2"},
        cells.obs_names[:3],
        result.cell[:3],
        range(3),
    ):
        np.testing.assert_allclose(pseudotime(result, given), time)
    np.testing.assert_allclose(committor(result, cells.obs_names[:3], [-1, -2, -3]), chance)
    for given, message in [(["cell0", "stem"], "called 'stem'"), ([], "no sample"), (start * 1, "boolean mask")]:
        with pytest.raises(InputError, match=message):
            pseudotime(result, given)
