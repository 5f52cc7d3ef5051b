"""A short fit of each method, for an environment with the lowest declared versions: ``make lowest``."""

import os
import pkgutil
import runpy
import tempfile
from importlib import import_module
from pathlib import Path

os.environ.update(AWS_EC2_METADATA_DISABLED="true", DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")

import h5py  # noqa: F401
import numpy as np
import pandas as pd
from faults import web_server

import dmapdist
from dmapdist.cli import main

FLOW = Path(__file__).resolve().parents[1] / "workflows/prefect_flow.py"
ANGLES = np.arange(300) * 2 * np.pi / 300


def run(*arguments):
    assert main([*arguments, "--n-modes", "2", "--overwrite", "--quiet"]) == 0, arguments
    return dmapdist.open_result(arguments[2])


def check():
    for module in pkgutil.walk_packages(dmapdist.__path__, "dmapdist."):
        if not module.name.endswith("__main__"):
            import_module(module.name)

    table = pd.DataFrame({"x": np.cos(ANGLES), "y": np.sin(ANGLES), "date": pd.date_range("2020", periods=300)})
    table[:200].to_csv("first.csv", index=False)
    table.to_xarray().to_netcdf("table.nc")  # some builds of netCDF4 and h5py cannot share a process
    table[200:].to_parquet("second.parquet", index=False)
    with web_server(".") as url:
        for source in ("first.csv", f"{url}/second.parquet"):
            assert main(["ingest", source, "points.zarr", "--append", "--columns", "x", "y"]) == 0
    for method, where in {"blocks": ["--workers", "2"], "landmarks": [], "grid": []}.items():
        result = run("run", "points.zarr", "modes.zarr", "--method", method, "--epsilon", "0.01", *where)
        np.testing.assert_allclose(result.rate, 0.5, rtol=0.01)
    # On a circle, the first two modes of any kernel trace a circle.
    result = run("run", "points.zarr", "memory://results/modes.zarr", "--kernel", "adaptive")
    np.testing.assert_allclose((result.eigenvector**2).sum("mode"), 2, rtol=0.05)
    runpy.run_path(str(FLOW))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PREFECT_HOME"] = folder
        os.chdir(folder)
        check()
    print("The lowest declared versions work.")
