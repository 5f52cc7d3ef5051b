"""Small generated files of the kinds that the manual and the worked examples name."""

import anndata
import numpy as np
import pandas as pd
import xarray as xr
from branching import write_branching_counts
from motion import write_peptide

POPULATIONS = np.array([0.6, 0.3, 0.1])


def write_colvar(path):
    """Three wells, visited equally often under a bias that hides their ``POPULATIONS``."""
    random, well = np.random.default_rng(0), np.arange(3000) // 1000
    angles = np.array([[-3.0, 3.0], [-1.0, -1.0], [1.2, 1.0]])[well] + random.normal(0, 0.35, (3000, 2))
    limits = "".join(f"#! SET min_{name} -pi\n#! SET max_{name} pi\n" for name in ("phi", "psi"))
    rows = np.column_stack([np.arange(3000), (angles + np.pi) % (2 * np.pi) - np.pi, 2.494 * np.log(POPULATIONS[well])])
    np.savetxt(path, rows, "%.6f", header="#! FIELDS time phi psi opes.bias\n" + limits.strip(), comments="")


def write_cells(path):
    """Cells along a curve, in the order of their names."""
    progress = np.linspace(0, 3, 400)
    components = np.random.default_rng(0).normal(0, 0.01, (400, 8))
    components[:, :2] += np.column_stack([np.cos(progress), np.sin(progress)])
    obs = pd.DataFrame({"cell_type": pd.cut(progress, 2, labels=["stem", "mature"])}, [f"c{i}" for i in range(400)])
    anndata.AnnData(obs=obs, obsm={"X_pca": components}).write_h5ad(path)


def write_ocean(path):
    """A travelling wave, with an island."""
    time, lat, lon = pd.date_range("1990", periods=240, freq="MS"), np.linspace(-40, 40, 5), np.arange(8) * 45.0
    sst = np.cos(np.arange(240)[:, None, None] / 7 - np.radians(lon)) * np.cos(np.radians(lat))[:, None]
    sst += np.random.default_rng(0).normal(0, 0.1, sst.shape)
    sst[:, 2, 3] = np.nan
    xr.Dataset({"sst": (("time", "lat", "lon"), sst)}, {"time": time, "lat": lat, "lon": lon}).to_netcdf(path)


def write_table(path):
    x, y, z, mass = np.random.default_rng(0).random((4, 300))
    pd.DataFrame({"name": [f"s{i}" for i in range(300)], "x": 3 * x, "y": y, "z": z, "mass": mass}).to_csv(
        path, index=False
    )


WRITERS = {
    "COLVAR": write_colvar,
    "cells.h5ad": write_cells,
    "sst.nc": write_ocean,
    "table.csv": write_table,
    "run.xtc": write_peptide,
    "system.pdb": write_peptide,
    "counts.h5ad": write_branching_counts,
}
