"""scanpy itself works on what ``to_anndata`` writes."""

import anndata
import matplotlib
import numpy as np
import pandas as pd
import pytest
import scanpy

from dmapdist import InputError, diffusion_map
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
