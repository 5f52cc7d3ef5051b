"""Only what dmapdist wrote is deleted, and nothing stale or mixed is served."""

import json
import os
import shutil
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from faults import web_server
from reference import box

import dmapdist
from dmapdist import InputError, Resources, SettingsError, open_points, open_result
from dmapdist.cli import main
from dmapdist.results.writing import create_rows
from dmapdist.storage.locations import Location

POINTS = box(200)
QUICK = ["--n-modes", "2", "--epsilon", "0.05", "--method", "blocks", "--quiet"]


def fit(output, points=POINTS, **arguments):
    output = output if isinstance(output, Location) else Location.of(output)
    arguments = {"n_modes": 2, "epsilon": 0.05, "method": "blocks", "overwrite": True} | arguments
    resources = Resources(storage_options=output.options)
    return dmapdist.diffusion_map(points, **arguments, output=output.url, resources=resources)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("p.npy", POINTS)


def test_replacing_touches_no_namesake_and_serves_nothing_old(folder):
    output, namesake = folder / "run[1]::a.zarr", folder / "run1::a.zarr"
    namesake.make_folder()
    (namesake / "zarr.json").write(b"{}")
    old = fit(output)
    new = fit(output, open_points(POINTS, standardize=True))
    assert namesake.files() == ["zarr.json"]
    np.testing.assert_allclose(dmapdist.transform(new, POINTS).eigenvector, new.eigenvector, atol=1e-3)
    with pytest.raises(InputError, match="replaced after it was opened"):
        dmapdist.transform(old, POINTS)
    for foreign in ("notes.txt", "eigenvector/notes.txt"):
        (output / foreign).write(b"mine")
        with pytest.raises(SettingsError, match=foreign):
            fit(output)
        assert (output / foreign).read() == b"mine"
        (output / foreign).remove()
    (output / "feature_scale").remove()
    with pytest.raises(InputError, match="feature_scale"):
        open_result(output.url, storage_options=output.options)


def test_a_variable_that_the_user_added_is_foreign(here):
    fit("r.zarr")
    zarr.create_array("r.zarr/mine", data=np.ones(200), dimension_names=["sample"])
    assert "mine" in open_result("r.zarr")
    with pytest.raises(SettingsError, match="'mine'"):
        fit("r.zarr")


def test_own_input_is_not_replaced(here):
    result = fit("r.zarr")
    for source in ("r.zarr", "r.zarr/points", result.points[:100]):
        with pytest.raises(SettingsError, match="own input"):
            fit("r.zarr", source)
    moved = dmapdist.transform(result, POINTS, output="t.zarr")
    with pytest.raises(SettingsError, match="own input"):
        dmapdist.transform(result, "t.zarr/eigenvector", output="t.zarr", overwrite=True)
    with pytest.raises(SettingsError, match="own input"):
        dmapdist.evolve(result, moved.eigenvector, 1.0, output="t.zarr", overwrite=True)
    assert fit("r.zarr", like="r.zarr").attrs["epsilon"] == 0.05


def test_links_are_followed(here):
    fit("big/real.zarr")
    os.symlink("big/real.zarr", "link.zarr")
    os.symlink("big/later.zarr", "dangling.zarr")
    for link, real in (("link.zarr", "big/real.zarr"), ("dangling.zarr", "big/later.zarr")):
        fit(link, n_modes=3)
        assert os.path.islink(link) and open_result(real).sizes["mode"] == 3
    assert sorted(os.listdir("big")) == ["later.zarr", "real.zarr"]


@pytest.mark.parametrize("name", ["thesis.tex", "checkpoint/model.pt", "commit.json", "lock-picking.txt"])
def test_clean_does_not_trust_a_name(here, name):
    mine = Path("u/keep.dmapdist-work", name)
    mine.parent.mkdir(parents=True)
    mine.write_text('{"run": "..", "draft": "..", "replaced": []}')
    Path("u/other.dmapdist-work/run-0123456789ab").mkdir(parents=True)
    assert main(["clean", "u"]) == 2
    assert os.listdir("u") == ["keep.dmapdist-work"]
    main(["run", "p.npy", "u/keep", *QUICK])
    assert mine.exists()


def test_pruning_spares_what_is_foreign(here):
    fit("out/2020-01-01T000000Z.zarr")
    shutil.copytree("out/2020-01-01T000000Z.zarr", "elsewhere.zarr")
    shutil.copytree("elsewhere.zarr", "out/2020-01-03T000000Z.zarr")
    os.symlink("../elsewhere.zarr", "out/2020-01-02T000000Z.zarr")
    Path("out/2020-01-01T000000Z.zarr/notes.txt").write_text("mine")
    assert main(["refresh", "p.npy", "out", *QUICK, "--seed", "1", "--keep", "1"]) == 0
    assert [name[:10] for name in sorted(os.listdir("out"))[:-1]] == ["2020-01-01", "2020-01-02"]
    open_result("elsewhere.zarr").load()


def test_refresh_sees_corrected_times_and_labels(here, capsys):
    table = pd.DataFrame(POINTS, columns=["x", "y"]).assign(time=pd.date_range("2020", periods=200), name="old")
    table["note"] = [None, "a"] * 100
    corrections = [{}, {"time": pd.date_range("2021", periods=200, freq="2D")}, {"name": "new"}, {"site": "north"}]
    for correction in corrections:
        (table := table.assign(**correction)).to_csv("t.csv", index=False)
        for status in ("done", "unchanged"):
            main(["refresh", "t.csv", "out", *QUICK, "--json"])
            assert json.loads(capsys.readouterr().out)["status"] == status, correction
    result = open_result("out")
    assert (result.attrs["time_step"], result["name"].values[0], result["site"].values[0]) == (2, "new", "north")


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_refresh_of_a_field_is_unchanged_until_it_is(here, capsys, calendar):
    time = xr.date_range("2000", periods=200, freq="6h", calendar=calendar)
    field = xr.DataArray(np.tile(POINTS[:, :, None], 2), {"time": time, "lat": [0.0, 9.0], "lon": [0.0, 5.0]}, name="t")
    for dates, status in ((time, "done"), (time, "unchanged"), (time.shift(1, "D"), "done")):
        field.assign_coords(time=dates).to_zarr("f.zarr", mode="w", consolidated=False)
        main(["refresh", "f.zarr", "out", *QUICK, "--epsilon", "2", "--pca", "2", "--delays", "1", "--json"])
        summary = json.loads(capsys.readouterr().out)
        assert summary["status"] == status, summary


def test_appended_transform_is_neither_stale_nor_mixed(here):
    result, table = fit("r.zarr").load(), pd.DataFrame(POINTS).assign(name="old")
    for name in ("old", "new"):
        assert dmapdist.transform(result, table.assign(name=name), output="t.zarr", append=True)["name"][0] == name
    with pytest.raises(InputError, match="not a transform by this fit"):
        dmapdist.transform(result.assign(eigenvector=-result.eigenvector), table, output="t.zarr", append=True)


def test_result_on_a_web_server(here):
    expected = fit("r.zarr").load()
    with web_server(".", query="sig=SEKRET") as url:
        xr.testing.assert_identical(open_result(f"{url}/r.zarr?sig=SEKRET").load(), expected)
        with pytest.raises(SettingsError, match="Permission denied"):
            open_result(f"{url}/r.zarr?sig=expired")
        assert main(["run", "p.npy", f"{url}/out.zarr?sig=SEKRET", *QUICK]) == 2


def test_wrong_places_exit_with_2(here, s3):
    locked = Location.of(f"s3://{uuid.uuid4().hex}", s3)
    locked.filesystem.mkdir(locked.path)
    old = fit(locked / "r.zarr").load()
    rule = {
        "Effect": "Deny",
        "Principal": "*",
        "Action": "s3:DeleteObject",
        "Resource": f"arn:aws:s3:::{locked.path}/*",
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    locked.filesystem.call_s3("put_bucket_policy", Bucket=locked.path, Policy=policy)
    for output, message in [
        (locked / "r.zarr", "Permission denied"),
        (locked / "r.zarr", "Permission denied"),
        (Location.of("s3://bucket/" + "x" * 1000, s3), "too long"),
        (Location.of("s3://bucket/r.zarr", s3 | {"anonn": True}), "anonn"),
    ]:
        with pytest.raises(SettingsError, match=message):
            fit(output, n_modes=3)
    xr.testing.assert_identical(open_result((locked / "r.zarr").url, storage_options=s3).load(), old)
    for places in (["p.npy", "x" * 250], ["p.npy", "x" * 300], ["x" * 300, "out"], ["p.npy", "p.npy/out"]):
        assert main(["run", *places, *QUICK]) == 2, places


def test_writer_takes_complex_values_in_batches(tmp_path):
    values = np.arange(60).reshape(5, 4, 3) * (1 + 2j)
    writer = create_rows(Location.of(tmp_path), {"z": xr.Variable(["a", "b", "c"], values[:0])}, 5, 2, batch=3)
    for columns in (slice(0, 3), slice(3, 4)):
        writer.write(slice(0, 5), {"z": values[:, columns].reshape(5, -1)}, columns)
    np.testing.assert_array_equal(xr.open_zarr(tmp_path, consolidated=False)["z"], values)
