"""A study of a large field beside xeofs, and forecasts beside simple rivals."""

import importlib
import os
import shutil
from functools import partial
from pathlib import Path

import dask.array
import numpy as np
import xarray as xr
import zarr
from scipy.integrate import solve_ivp
from scipy.linalg import subspace_angles
from scipy.signal import lfilter
from scipy.spatial import KDTree

import dmapdist
from benchmarks.harness import folder, measure, report
from dmapdist.inputs.prepare.repeating import prepare_like

DAYS, GRID, CHUNK_DAYS = 15_000, (250, 400), 50
PERIOD, DELAYS, LAG, COMPONENTS = 47.0, 10, 4, 20
_WEATHER_PATTERNS = 200


def wave(days: np.ndarray) -> np.ndarray:
    """(day, cell): an equatorial wave that travels east."""
    lat, lon = np.meshgrid(np.linspace(-75, 75, GRID[0]), np.linspace(0, 2 * np.pi, GRID[1], False), indexing="ij")
    shape, phase = (2 * np.exp(-((lat / 30) ** 2) - 2j * lon)).ravel(), np.exp(2j * np.pi * days / PERIOD)
    return np.c_[phase.real, -phase.imag].astype("f4") @ np.array([shape.real, shape.imag], "f4")


def store_field(path: Path, days: int) -> Path:
    """The wave, red noise in patterns of falling variance, and white noise, as uncompressed float32."""
    random, cells = np.random.default_rng(0), GRID[0] * GRID[1]
    coords = {
        "time": xr.date_range("1980", periods=days),
        "lat": np.linspace(-75, 75, GRID[0]),
        "lon": np.arange(GRID[1]) * 0.9,
    }
    empty = dask.array.zeros((days, *GRID), dtype="f4", chunks=(CHUNK_DAYS, *GRID))
    template = xr.DataArray(empty, coords, name="field")
    template.to_zarr(path, mode="w", compute=False, consolidated=False, encoding={"field": {"compressors": None}})
    weather = lfilter([0.6], [1, -0.8], random.normal(size=(days, _WEATHER_PATTERNS)), axis=0)
    weather = (0.4 * weather / np.arange(1, _WEATHER_PATTERNS + 1) ** 0.5).astype("f4")
    shapes, array = random.standard_normal((_WEATHER_PATTERNS, cells), "f4"), zarr.open_array(path / "field")
    for first in range(0, days, CHUNK_DAYS):
        rows = np.arange(first, min(first + CHUNK_DAYS, days))
        block = 279.5 + wave(rows) + weather[rows] @ shapes + random.random((len(rows), cells), "f4")
        array[first : first + len(rows)] = block.reshape(-1, *GRID)
    return path


def ours(source: Path, target: Path) -> None:
    points = dmapdist.open_points(source, feature_weights="coslat", pca=COMPONENTS, delays=DELAYS, lag=LAG)
    resources = dmapdist.Resources(memory_limit="4GB")
    result = dmapdist.diffusion_map(points, resources=resources)
    dmapdist.reconstruct(result, [1, 2], output=target, resources=resources)


def theirs(source: Path, target: Path) -> None:
    import xeofs

    field = xr.open_zarr(source, consolidated=False)["field"]
    model = xeofs.single.ExtendedEOF(10, LAG, DELAYS + 1, COMPONENTS, use_coslat=True, check_nans=False, random_state=0)
    model.fit(field, "time")
    # Quicker than its inverse_transform, which works in float64 and in one piece.
    scores = model.scores().sel(mode=[1, 2]).transpose("time", "mode").fillna(0).values.astype("f4")
    maps = model.components().sel(mode=[1, 2], embedding=0) / np.cos(np.radians(field.lat)) ** 0.5
    maps = maps.transpose("mode", "lat", "lon").values.astype("f4")
    days = dask.array.from_array(scores, (CHUNK_DAYS, 2))
    part = days.map_blocks(
        partial(np.tensordot, b=maps, axes=1), chunks=(days.chunks[0], *GRID), new_axis=2, dtype="f4"
    )
    found = xr.DataArray(part, field.coords, name="reconstruction")
    found.to_zarr(target, consolidated=False, encoding={"reconstruction": {"compressors": None}})


def wave_error(target: Path) -> float:
    found = xr.open_zarr(target, consolidated=False)["reconstruction"].transpose("time", "lat", "lon").sortby("lat")
    truth = wave(np.arange(500, 600))
    return float(np.linalg.norm(found[500:600].values.reshape(100, -1) - truth) / np.linalg.norm(truth))


def bench_field() -> None:
    """15,000 days of 100,000 cells, Zarr to Zarr: 20 components, 10 delays, and the first pair reconstructed

    DMAPDIST_DAYS sets the length, and DMAPDIST_FIELD names a place that keeps the field for later runs."""
    days, seconds = int(os.environ.get("DMAPDIST_DAYS", DAYS)), []
    with folder() as place:
        source, target = Path(os.environ.get("DMAPDIST_FIELD", place / "in")), place / "out"
        # All in forked processes: Dask's threads, once started here, would hang the next one.
        if not source.exists():
            measure(partial(store_field, source, days))
        for name, study in (("dmapdist", ours), ("xeofs", theirs)):
            found = measure(partial(study, source, target), warm_up=partial(importlib.import_module, "xeofs"))
            report(
                tool=name,
                seconds=found.seconds,
                peak_gb=found.gb,
                wave_error=measure(partial(wave_error, target)).value,
            )
            seconds.append(found.seconds)
            shutil.rmtree(target)
    report(ratio=seconds[1] / seconds[0])


def real_field(name: str) -> xr.DataArray | None:
    path = Path(os.environ.get("DMAPDIST_DATA", "data"), name)
    if not path.exists():
        print(f"skipped: {path} is absent; set DMAPDIST_DATA")
        return None
    return xr.load_dataset(path)["sst"]


def nino(field: xr.DataArray) -> xr.DataArray:
    return field.where((abs(field.lat) <= 5) & (abs(field.lon % 360 - 215) <= 25)).mean(["lat", "lon"])


def score(case: str, found: xr.Dataset, truth: np.ndarray, leads: list[int], **rivals: np.ndarray) -> None:
    """RMS errors at some leads, and the least and most that two standard deviations hold at any."""
    forecasts = {"ours": found["mean"].values} | rivals
    errors = {name: np.sqrt(np.square(mean - truth).mean(axis=0)) for name, mean in forecasts.items()}
    held = (abs(found["mean"].values - truth) <= 2 * found["std"].values).mean(axis=0)
    shown = {name: error[np.array(leads) - 1].round(3) for name, error in errors.items()}
    report(case=case, leads=leads, **shown, held=np.round([held.min(), held.max()], 3))


def bench_kaplan() -> None:
    """Niño 3.4 from Kaplan's Pacific anomalies, trained on 1856–1979 and tested on 1980–2014, in °C"""
    if (field := real_field("kaplan_sst_anom.nc")) is not None:
        index, split, delays, leads = nino(field).values.astype(float), 1488, 5, np.arange(1, 13)
        points = dmapdist.open_points(field[:split], feature_weights="coslat", pca=10, delays=delays)
        result, starts = dmapdist.diffusion_map(points, n_modes=30), field[split - delays : -12]
        new = prepare_like(result, starts)
        old, new = (np.c_[np.ones(len(x)), x] for x in (result.points.values, new.read(slice(0, new.count))[0]))
        linear = [new @ np.linalg.lstsq(old[:-lead], index[delays + lead : split])[0] for lead in leads]
        rows = np.arange(split, len(index) - 12)[:, None]
        found = dmapdist.forecast(result, nino(field), starts, 12)
        score(
            result.kernel,
            found,
            index[rows + leads],
            [1, 6, 12],
            regression=np.transpose(linear),
            persistence=index[rows],
        )


def bench_lorenz() -> None:
    """x of Lorenz-63 every 0.1, trained on 5,000 samples, from 2,000 later starts with noise of 0.1"""

    def velocity(_time: float, state: np.ndarray) -> list[float]:
        x, y, z = state
        return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]

    path = solve_ivp(velocity, (0, 725), [1, 1, 1], t_eval=20 + 0.1 * np.arange(7020), rtol=1e-7).y.T
    rows, leads = np.arange(5000, 7000), np.arange(1, 21)
    starts = path[rows] + np.random.default_rng(0).normal(0, 0.1, (len(rows), 3))
    result = dmapdist.diffusion_map(dmapdist.open_points(path[:5000], time=0.1))
    analogs = path[KDTree(path[:4980]).query(starts, 5)[1][:, :, None] + leads, 0].mean(axis=1)
    found = dmapdist.forecast(result, path[:5000, 0], starts, 20)
    score("lorenz", found, path[rows[:, None] + leads, 0], [5, 10, 20], five_analogs=analogs)


def bench_enso() -> None:
    """HadISST's tropics, 1991–2021, with 24 delays and 20 modes: ENSO's process, and filling a fifth of the values"""
    if (field := real_field("hadisst_5x5.nc")) is not None:
        preparing = partial(dmapdist.open_points, feature_weights="coslat", delays=24)
        result = dmapdist.diffusion_map(preparing(field), n_modes=20)
        processes = dmapdist.koopman(result)
        per_year = 365.25 * processes.frequency.values
        index, enso = (
            nino(field.groupby("time.month") - field.groupby("time.month").mean()),
            np.argmin(abs(per_year - 0.25)),
        )

        def correlation(modes: object) -> float:
            return float(xr.corr(nino(dmapdist.reconstruct(result, modes)), index))

        report(cycles_a_year=per_year[per_year > 0].round(2), process=correlation(processes.isel(process=enso)))
        report(best_pair_of_modes=max(correlation([mode, mode + 1]) for mode in range(1, 20)))
        holed = field.where(np.random.default_rng(0).random(field.shape) > 0.2)
        fits = [dmapdist.diffusion_map(preparing(one, missing="fill")).eigenvector.values for one in (field, holed)]
        report(least_cosine=f"{np.cos(subspace_angles(*fits)).min():.5f}")
