"""A study of a large field beside xeofs, and forecasts beside simple rivals."""

import os
import shutil
from functools import partial
from pathlib import Path

import dask.array
import numpy as np
import xarray as xr
import zarr
from scipy.signal import lfilter

import dmapdist
from benchmarks.harness import folder, measure, report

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
    template.to_zarr(path, compute=False, consolidated=False, encoding={"field": {"compressors": None}})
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
    model = xeofs.single.ExtendedEOF(10, LAG, DELAYS + 1, COMPONENTS, use_coslat=True, random_state=0)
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
