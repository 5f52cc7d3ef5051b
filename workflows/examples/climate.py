"""The slow modes of a gridded field in a NetCDF file or Zarr store, and their spatial patterns.

python workflows/examples/climate.py sst.nc --variable sst --delays 12
"""

import argparse

import matplotlib.pyplot as plt

import dmapdist
from dmapdist import plots


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="anomalies over time, latitude and longitude")
    parser.add_argument("--variable")
    parser.add_argument("--delays", type=int, default=0, help="earlier snapshots in each sample")
    parser.add_argument("--pca", type=int, default=10, help="principal components to keep")
    parser.add_argument("--picture", default="climate.png")
    options = parser.parse_args()

    # Land is dropped, and each cell counts by its area.
    points = dmapdist.open_points(
        options.file, variable=options.variable, feature_weights="coslat", pca=options.pca, delays=options.delays
    )
    result = dmapdist.diffusion_map(points, n_modes=4)
    print("rates:", *(f"{rate:.4g}" for rate in result.rate.values))

    patterns = dmapdist.patterns(result)
    figure, axes = plt.subplots(2, 2, figsize=(11, 7), layout="constrained")
    for mode, (left, right) in enumerate(axes, 1):
        plots.mode(result, mode, over="time", ax=left)
        patterns.sel(mode=mode).plot(ax=right)
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
