"""Ingest takes the lock of a fit, and adds rows in one step."""

import numpy as np
import pytest
import xarray as xr
from faults import Process, at_step, kill_while_growing, s3_environment, web_server

from dmapdist import open_points
from dmapdist.cli import main
from dmapdist.jobs.ingesting import ingest
from dmapdist.storage.locations import Location

POINTS = np.random.default_rng(0).random((50, 2))


@pytest.fixture
def paths(tmp_path):
    np.save(tmp_path / "p.npy", POINTS)
    paths = [str(tmp_path / "p.npy"), str(tmp_path / "s.zarr")]
    assert main(["ingest", *paths]) == 0
    return paths


@pytest.mark.parametrize(
    ("seed", "folder"), [*((seed, "local") for seed in (3, 6, 8, 9, 16)), (6, "s3"), (19, "s3")], indirect=["folder"]
)
def test_killed_while_growing(tmp_path, monkeypatch, seed, folder):
    for name, value in s3_environment(folder.options).items():
        monkeypatch.setenv(name, value)
    kill_while_growing(seed, tmp_path, Location.of(folder.url))


def test_second_append_is_turned_away(paths):
    codes = []
    with at_step("ingest: wrote", lambda: codes.append(Process("ingest", *paths, "--append").wait().code)):
        assert ingest(*paths, append=True) == (50, 100)
    assert codes == [75]
    assert main(["ingest", *paths, "--append"]) == 0
    np.testing.assert_array_equal(open_points(paths[1]).values[0:150], np.tile(POINTS, (3, 1)))


def test_clean_lets_other_programs_open_a_killed_append(paths):
    assert Process("ingest", *paths, "--append", step="ingest: grew file").wait().code < 0
    assert main(["clean", paths[1]]) == 0
    np.testing.assert_array_equal(xr.open_zarr(paths[1], consolidated=False).points, POINTS)


def test_store_is_read_from_a_server_without_listings(paths, tmp_path):
    with web_server(tmp_path) as url:
        np.testing.assert_array_equal(open_points(f"{url}/s.zarr").values[0:50], POINTS)
