"""A result is whole or not there, on a local disk and on S3."""

import json
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import xarray as xr
import zarr
from faults import Process, assert_same_answer, at_step, write_job
from reference import box

from dmapdist import InputError, Resources, SettingsError, TransientError, diffusion_map, open_points, open_result
from dmapdist.cli import main
from dmapdist.storage import lock
from dmapdist.storage.locations import Location

POINTS = box(400)
OLD, NEW = {"n_modes": 2, "epsilon": 0.05}, {"n_modes": 3, "epsilon": 0.03}


@pytest.fixture
def job(tmp_path, folder):
    zarr.create_array(tmp_path / "in.zarr", data=POINTS)
    resources = {"storage_options": folder.options}
    return write_job(
        tmp_path / "job.toml", input="in.zarr", output=(folder / "out.zarr").url, settings=NEW, resources=resources
    )


def fit(folder, settings, **arguments):
    resources = Resources(storage_options=folder.options)
    return diffusion_map(POINTS, **settings, output=(folder / "out.zarr").url, resources=resources, **arguments)


def stored(folder):
    return open_result((folder / "out.zarr").url, storage_options=folder.options)


@pytest.mark.parametrize(
    ("step", "survivor"),
    [("draft is whole", OLD), ("old result retired", NEW), ("in place", NEW)],
)
def test_killed_while_replacing(folder, job, step, survivor):
    fit(folder, OLD)
    assert Process("run", "--config", job, "--overwrite", step=f"publish: {step}").wait().code == -signal.SIGKILL
    assert_same_answer(stored(folder), diffusion_map(POINTS, **survivor))
    assert main(["clean", "--config", job]) == 0
    assert folder.children() == ["out.zarr"]
    plain = xr.open_zarr((folder / "out.zarr").store(read_only=True), consolidated=False)
    assert_same_answer(plain, diffusion_map(POINTS, **survivor))


def test_same_command_finishes_a_commit(folder, job):
    step = "committed" if folder.is_local else "chunks copied"
    assert Process("run", "--config", job, step=f"publish: {step}").wait().code == -signal.SIGKILL
    with pytest.raises(FileNotFoundError):
        xr.open_zarr((folder / "out.zarr").store(read_only=True), consolidated=False)
    assert main(["run", "--config", job]) == 0
    assert folder.children() == ["out.zarr"]
    assert_same_answer(stored(folder), diffusion_map(POINTS, **NEW))


def test_only_a_result_is_replaced(folder):
    (folder / "out.zarr").make_folder()
    (folder / "out.zarr/notes.txt").write(b"mine")
    with pytest.raises(SettingsError, match="not a dmapdist result"):
        fit(folder, NEW, overwrite=True)
    assert (folder / "out.zarr").children() == ["notes.txt"]


@pytest.mark.parametrize(("url", "message"), [("s3://bucket", "inside it"), ("s3://absent/out.zarr", "Cannot write")])
def test_unusable_buckets(s3, url, message):
    with pytest.raises(SettingsError, match=message):
        diffusion_map(POINTS, output=url, resources=Resources(storage_options=s3))


def test_second_run_on_one_output_is_turned_away(folder, job):
    outcomes = []
    with at_step("survey: done", lambda: outcomes.append(Process("run", "--config", job).wait())):
        result = fit(folder, OLD)
    assert outcomes[0].code == 75
    assert f"process {os.getpid()}" in outcomes[0].summary["error"]
    assert_same_answer(result, diffusion_map(POINTS, **OLD))
    assert folder.children() == ["out.zarr"]


def test_one_of_many_rivals_takes_over_an_expired_lock(folder, monkeypatch):
    work = folder / "work"
    work.make_folder()
    (work / "lock-1").write(json.dumps({"host": "elsewhere", "pid": 1, "table": "elsewhere"}).encode())
    with pytest.raises(TransientError, match="process 1 on elsewhere"), lock.locked(work):
        pass
    later = time.time() + lock.LEASE_SECONDS + 1
    is_fresh = lock._is_fresh
    monkeypatch.setattr(lock, "_is_fresh", lambda file, now: is_fresh(file, later if file.name == "lock-1" else now))

    def contend(stack):
        with suppress(TransientError):
            return stack.enter_context(lock.locked(work))

    with ExitStack() as stack, ThreadPoolExecutor(6) as pool:
        assert sum(held is not None for held in pool.map(contend, [stack] * 6)) == 1
    assert folder.children() == []


def test_live_run_renews_its_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.9)
    with lock.locked(Location.of(tmp_path / "work")) as held:
        time.sleep(1.2)
        assert lock.holder(held.folder)


def test_run_that_was_taken_over_publishes_nothing(tmp_path, monkeypatch):
    folder = Location.of(tmp_path)

    def take_over():
        with monkeypatch.context() as patch:
            patch.setattr(lock, "_is_fresh", lambda *_: False)
            fit(folder, NEW)

    with at_step("publish: draft is whole", take_over), pytest.raises(TransientError, match="taken over"):
        fit(folder, OLD, overwrite=True)
    assert stored(folder).attrs["epsilon"] == NEW["epsilon"]
    assert folder.children() == ["out.zarr"]


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))


@pytest.mark.parametrize("folder", ["local"], indirect=True)
def test_full_disk_keeps_the_old_result(folder, job):
    diffusion_map(POINTS, **NEW)  # numba must not need to write its cache
    fit(folder, OLD)
    code, summary = Process("run", "--config", job, "--overwrite", setup=limit_file_size).wait()
    assert code == 75, summary
    assert folder.children() == ["out.zarr"]
    assert_same_answer(stored(folder), diffusion_map(POINTS, **OLD))


def test_open_result_does_not_outlive_its_store_silently(tmp_path):
    result = fit(Location.of(tmp_path), OLD)
    Location.of(tmp_path / "out.zarr").remove()
    with pytest.raises(InputError, match="is gone"):
        result.eigenvector.load()


@pytest.mark.parametrize("folder", ["s3"], indirect=True)
def test_input_scratch_and_output_on_s3_with_workers(folder, client):
    source = folder / "in.zarr"
    zarr.create_array(source.store(read_only=False), data=POINTS, chunks=(150, 2))
    resources = Resources(storage_options=folder.options)

    def run(name, **options):
        points = open_points(source.url, storage_options=folder.options, **options)
        return diffusion_map(points, **NEW, output=(folder / name).url, client=client, resources=resources)

    result = run("out.zarr")
    assert_same_answer(result, diffusion_map(POINTS, **NEW))
    assert folder.options["secret"] not in json.dumps(result.attrs)
    (source / "c/1/0").write(b"garbage")
    with pytest.raises(InputError, match="corrupt"):
        run("corrupt.zarr")
    (source / "c/1/0").remove()
    with pytest.raises(InputError, match="c/1/0 is missing"):
        run("missing.zarr")
    np.testing.assert_array_equal(run("filled.zarr", absent_chunks="fill").points[150:300], 0)
    assert folder.children() == ["filled.zarr", "in.zarr", "out.zarr"]
