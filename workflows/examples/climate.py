"""From raw fields to the life cycle of an oscillation, by nonlinear Laplacian spectral analysis.

python workflows/examples/climate.py sst.nc wind.nc --variable sst u --delays 24 --years 2 8
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import dmapdist

YEAR = 365.25
PHASES = (-90, -45, 0, 45)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="fields over dates, latitude and longitude")
    parser.add_argument("--variable", nargs="+")
    parser.add_argument("--delays", type=int, default=24, help="earlier snapshots in each sample")
    parser.add_argument("--pca", type=int, help="principal components to keep, for a large field")
    parser.add_argument("--anomalies", choices=["month", "dayofyear"], help="remove the seasonal cycle first")
    parser.add_argument("--years", type=float, nargs=2, default=(2, 8), help="the range of the period to look for")
    parser.add_argument("--picture", default="climate.png")
    options = parser.parse_args()

    # Land is dropped, each cell counts by its area, and each variable counts alike.
    points = dmapdist.open_points(
        options.files, variable=options.variable, feature_weights="coslat", detrend=True,
        anomalies=options.anomalies, pca=options.pca, delays=options.delays,
    )  # fmt: skip
    result = dmapdist.diffusion_map(points, n_modes=20)

    processes = dmapdist.koopman(result)
    cycles = processes.sel(process=processes.frequency > 0)
    periods = 1 / (YEAR * cycles.frequency.values)
    print("period (years)  decay (years)")
    for period, decay in zip(periods, cycles.timescale.values / YEAR, strict=True):
        print(f"{period:14.2f} {decay:14.1f}")
    wanted = np.flatnonzero((periods >= options.years[0]) & (periods <= options.years[1]))
    if not len(wanted):
        raise SystemExit("No oscillation has such a period. Try other --years, or more --delays.")
    cycle = cycles.isel(process=wanted[0])

    part = dmapdist.reconstruct(result, cycle)
    title = f"A cycle of {periods[wanted[0]]:.2f} years, with {part.explained_variance:.1%} of the variance"
    print(title)
    draw(part if isinstance(part, xr.Dataset) else part.to_dataset(name="field"), cycle.eigenfunction, title)
    plt.savefig(options.picture)


def draw(part: xr.Dataset, eigenfunction: xr.DataArray, title: str) -> None:
    """The first variable where the cycle is strongest, and maps of each around its peak there."""
    (time,), first = eigenfunction.dims, next(iter(part.values()))
    series = first.isel(first.var(time).argmax(...))
    turned = eigenfunction * (series * eigenfunction.conj()).mean()
    figure = plt.figure(figsize=(7 * len(part), 10), layout="constrained")
    top, below = figure.subfigures(2, height_ratios=[1, 4])
    series.drop_attrs().plot(ax=top.subplots())
    top.suptitle(title)
    for column, field in zip(below.subplots(len(PHASES), len(part), squeeze=False).T, part.values(), strict=True):
        near = [(turned * np.exp(-1j * np.radians(phase))).real > 0.9 * abs(turned) for phase in PHASES]
        maps = [field.where(dates).mean(time) for dates in near]
        most = max(float(abs(one).max()) for one in maps)
        for axes, phase, one in zip(column, PHASES, maps, strict=True):
            mesh = one.plot(ax=axes, vmin=-most, vmax=most, cmap="RdBu_r", add_colorbar=False)
            axes.set(title=f"{field.name} at {phase}° from the peak", facecolor="0.7", xlabel="", ylabel="")
        below.colorbar(mesh, ax=column)


if __name__ == "__main__":
    main()
