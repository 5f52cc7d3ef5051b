"""Worker processes that die, join, or cannot do the job."""

import os
import signal
import time

import pytest
import xarray as xr
import zarr
from faults import assert_same_answer, at_step, kill_one, wait_until
from reference import box

from dmapdist import ResourceError, Resources, SettingsError, TransientError, __version__, diffusion_map, open_points
from dmapdist.fit import checkpoints
from dmapdist.operators.blocks import Blocks
from dmapdist.progress import stage
from dmapdist.runtime.connecting import open_runner

POINTS = box(2000)
SETTINGS = {"n_modes": 3, "epsilon": 0.01, "method": "blocks"}
needs_proc = pytest.mark.skipif(
    not os.path.exists("/proc/self/cwd"), reason="needs a path that differs between processes"
)


@pytest.fixture(scope="module")
def expected():
    return diffusion_map(POINTS, **SETTINGS)


@pytest.fixture
def hosts(monkeypatch):
    """For each product, the workers that held its partitions."""
    found, product = [], Blocks.__call__

    def noting(self, block):
        found.append(set(self.space.collect(os.getpid)))
        return product(self, block)

    monkeypatch.setattr(Blocks, "__call__", noting)
    return found


@pytest.mark.parametrize("step", ["sort: done", "lanczos: done"])
def test_killed_worker_costs_only_time(victims, tmp_path, expected, step):
    with at_step(step, lambda: kill_one(victims)):
        result = diffusion_map(POINTS, **SETTINGS, client=victims, output=tmp_path / "out.zarr")
    assert_same_answer(result, expected)
    assert os.listdir(tmp_path) == ["out.zarr"]


def test_goes_on_from_a_checkpoint_and_spreads_to_a_new_worker(victims, expected, monkeypatch, hosts, wait_until_clean):
    def shrink():
        victims.cluster.scale(1)
        wait_until(lambda: len(victims.nthreads()) == 1)

    def grow():
        victims.cluster.scale(2)
        victims.wait_for_workers(2)

    monkeypatch.setattr(checkpoints, "_SOLVING_PER_SETUP", 0)
    with at_step("sinkhorn: product 3", shrink), at_step("lanczos: product 1", grow) as lines:
        result = diffusion_map(POINTS, **SETTINGS, client=victims)
    resumes = [line.split()[-1] for line in lines if line.startswith("checkpoint: resuming")]
    assert resumes == ["sinkhorn", "lanczos"]
    assert_same_answer(result, expected)
    assert hosts[0] != hosts[-1] == set(victims.run(os.getpid).values())
    wait_until_clean(victims)


def test_a_pass_outlasts_a_worker_that_held_partitions(victims, tmp_path):
    def fatal_at_first(number):
        if number == 1 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            signal.raise_signal(signal.SIGKILL)
        return number

    with open_runner(victims, Resources()) as runner, stage("pass") as progress:
        held = runner.hold(abs, [(-1,), (-2,)])
        assert runner.gather(held) == [1, 2]
        assert runner.run(fatal_at_first, [(number,) for number in range(4)], progress) == [0, 1, 2, 3]
        with pytest.raises(TransientError, match="Lost"):
            runner.gather(held)


def test_keeps_to_max_workers(victims, expected, hosts):
    result = diffusion_map(POINTS, **SETTINGS, client=victims, resources=Resources(max_workers=1))
    assert_same_answer(result, expected)
    assert len(set.union(*hosts)) == 1


def test_lack_of_memory_on_a_worker_names_a_remedy(victims):
    with pytest.raises(ResourceError, match="memory_limit"), open_runner(victims, Resources()) as runner:
        runner.fetch(bytearray, 2**60)


def test_other_version_is_reported_at_the_start(victims):
    def set_version(version):
        import dmapdist

        dmapdist.__version__ = version

    odd = [max(victims.nthreads())]
    victims.run(set_version, "0.0.0", workers=odd)
    try:
        with pytest.raises(SettingsError, match=r"has dmapdist 0\.0\.0"):
            diffusion_map(POINTS, client=victims)
    finally:
        victims.run(set_version, __version__, workers=odd)


@needs_proc
@pytest.mark.parametrize("role", ["input", "scratch", "output"])
def test_unshared_path_is_reported_at_the_start(victims, tmp_path, monkeypatch, role):
    zarr.create_array(tmp_path / "in.zarr", data=POINTS)
    monkeypatch.chdir(tmp_path)
    folders = {"input": tmp_path, "scratch": tmp_path, "output": tmp_path}
    folders[role] = "memory://this-process" if role == "output" else "/proc/self/cwd"
    points = open_points(f"{folders['input']}/in.zarr", absent_chunks="fill")
    resources = Resources(scratch=folders["scratch"])
    with pytest.raises(SettingsError, match=f"2 of 2 worker.* cannot see the {role}"):
        diffusion_map(points, client=victims, output=f"{folders['output']}/out.zarr", resources=resources)
    assert os.listdir(tmp_path) == ["in.zarr"]


@needs_proc
def test_unshared_netcdf_file_is_reported_at_the_start(victims, tmp_path, monkeypatch):
    xr.Dataset({"points": (("sample", "feature"), POINTS)}).to_netcdf(tmp_path / "in.nc")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SettingsError, match="cannot see the input"):
        diffusion_map("/proc/self/cwd/in.nc", client=victims)


def test_no_workers_is_a_clear_error_that_keeps_the_checkpoint(victims, tmp_path, expected, wait_until_clean):
    def remove_all():
        victims.cluster.scale(0)
        wait_until(lambda: not victims.nthreads())

    started, resources = time.monotonic(), Resources(worker_timeout=0.5)
    with at_step("lanczos: product 2", remove_all), pytest.raises(TransientError, match=r"no workers for 0\.5 s"):
        diffusion_map(POINTS, **SETTINGS, client=victims, output=tmp_path / "out.zarr", resources=resources)
    assert time.monotonic() - started < 60
    wait_until_clean(victims)
    result = diffusion_map(POINTS, **SETTINGS, output=tmp_path / "out.zarr")
    assert result.attrs["resumed_from"] == "lanczos"
    assert_same_answer(result, expected)
