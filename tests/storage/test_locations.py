"""Names are literal, listings fresh and secrets kept, on every kind of store."""

import json
import pickle
import traceback
import uuid

import numpy as np
import pytest
import xarray as xr
import zarr
from faults import free_port, web_server

from dmapdist import SettingsError, TransientError
from dmapdist.errors import redact
from dmapdist.storage.locations import Location

SIGNATURE = "sig=SEKRET%2Fa%2Bb%3D&se=2030-01-01T00%3A00"


@pytest.fixture(params=["local", "s3", "memory"])
def folder(request, tmp_path):
    if request.param == "s3":
        return Location.of(f"s3://bucket/{uuid.uuid4().hex}", request.getfixturevalue("s3"))
    return Location.of(tmp_path if request.param == "local" else f"memory://{uuid.uuid4().hex}")


def everything_in(error):
    """What a traceback prints, and the causes that it would suppress."""
    linked = [everything_in(link) for link in {error.__cause__, error.__context__} if link]
    return " ".join([*traceback.format_exception_only(error), repr(error), *linked])


def test_names_are_literal(folder):
    names = ["run1", "run[1]", "run*", "run?", "run 1#2", "run%31", "file:run"]
    names += ["run::1"] * (folder.protocol != "memory")  # only scratch files go there
    for name in names:
        zarr.create_array(Location.of((folder / name).url, folder.options).store(False), data=np.arange(3))
    assert folder.children() == sorted(names)
    zarr.create_group((folder / "run*").store(False), overwrite=True)
    while len(names) > 1:
        (folder / names.pop()).remove()
        assert folder.children() == sorted(names)
    assert folder.files() == ["run1/c/0", "run1/zarr.json"]
    assert [found.url for found in (folder / "r*").glob()] == [(folder / "run1").url]


def test_reading_part_of_a_file(folder):
    (folder / "file").write(b"0123456789")
    assert (folder / "file").read(2, 5) == b"234"
    with (folder / "file").open() as stream:
        stream.seek(-3, 2)
        assert stream.read() == b"789"
    assert folder.is_folder() and not (folder / "file").is_folder() and (folder / "other").read() is None


def test_denied_delete_is_an_error(s3):
    bucket = Location.of(f"s3://{uuid.uuid4().hex}", s3)
    bucket.filesystem.mkdir(bucket.path)
    (bucket / "a/b").write(b"kept")
    rule = {
        "Effect": "Deny",
        "Principal": "*",
        "Action": "s3:DeleteObject",
        "Resource": f"arn:aws:s3:::{bucket.path}/*",
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    bucket.filesystem.call_s3("put_bucket_policy", Bucket=bucket.path, Policy=policy)
    with pytest.raises(SettingsError, match="Permission denied"):
        (bucket / "a").remove()


@pytest.mark.parametrize(
    "server",
    [{"query": SIGNATURE}, {"query": SIGNATURE, "absent": 403}, {"ranges": False, "listings": True}],
    ids=["signed", "forbids what it lacks", "lists but has no ranges"],
)
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_web_servers(tmp_path, server):
    values = np.arange(60.0).reshape(20, 3)
    zarr.create_array(tmp_path / "a b.zarr", data=values, chunks=(2, 3), shards=(10, 3))
    dataset = xr.Dataset({"x": (("time", "feature"), values)}, {"time": np.arange(20)})
    for version in (2, 3):
        dataset.to_zarr(tmp_path / f"{version}.zarr", zarr_format=version, consolidated="listings" not in server)
    (tmp_path / "file.bin").write_bytes(b"0123456789")
    with web_server(tmp_path, **server) as url:
        top = Location.of(f"{url}/?{server.get('query', '')}".rstrip("?"))
        assert (top / "a b.zarr").is_folder() and not (top / "file.bin").is_folder()
        store = pickle.loads(pickle.dumps((top / "a b.zarr").store(True)))
        np.testing.assert_array_equal(zarr.open_array(store, mode="r")[13:15], values[13:15])
        for version in (2, 3):
            xr.testing.assert_equal(xr.open_zarr((top / f"{version}.zarr").store(True), consolidated=False), dataset)
        assert (top / "file.bin").read(2, 5) == b"234"
        with (top / "file.bin").open() as stream:
            stream.seek(-3, 2)
            assert stream.read() == b"789"
        assert server.get("absent") or not (top / "other").exists()


def test_errors_hold_no_secret(tmp_path, s3):
    with web_server(tmp_path, query="sig=other") as url:
        for address, options, kind in [
            (f"{url}/points.npy?{SIGNATURE}", {}, SettingsError),
            (f"{url}/points.npy?{SIGNATURE}", {"haeders": {}}, SettingsError),
            (f"http://me:SEKRET@127.0.0.1:{free_port()}/points.npy?{SIGNATURE}", {}, TransientError),
            ("s3://AKIA:12/SEKRET@bucket/points.npy", s3, SettingsError),
            ("s3://bucket/points.npy", s3 | {"secert": "SEKRET"}, SettingsError),
        ]:
            for action in (Location.exists, Location.open, lambda place: zarr.open_array(place.store(True))[:]):
                with pytest.raises((kind, FileNotFoundError, ValueError)) as caught:
                    action(Location.of(address, options))
                assert isinstance(caught.value, kind) or action.__name__ == "<lambda>"
                assert "SEKRET" not in everything_in(caught.value)


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("at https://me:p@ss@host:80/a@b.npy", "at https://b.npy"),
        ("at http://127.0.0.1:80/a@b.npy.", "at http://127.0.0.1:80/a@b.npy."),
        ("403, url='https://host/a.zarr?sig=a%2F&se=1'.", "403, url='https://host/a.zarr'."),
        ("s3://AKIA:a/b+c@bucket/key: denied", "s3://bucket/key: denied"),
        ("Did you mean 'tol'? Pass tol=1.", "Did you mean 'tol'? Pass tol=1."),
    ],
)
def test_redaction(text, clean):
    assert redact(text) == clean
