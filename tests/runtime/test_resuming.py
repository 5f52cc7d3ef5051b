"""A client that is killed or stopped, and the command that goes on after it."""

import signal
import time

import numpy as np
import pytest
import zarr
from faults import Process, assert_same_answer, at_step, checkpoint_every_step
from reference import box

from dmapdist import Resources, diffusion_map, open_result
from dmapdist.cli import main
from dmapdist.fit import checkpoints

POINTS = np.vstack([box(2500), [[40.0, 40.0]]])
SETTINGS = {"n_modes": 3, "epsilon": 0.005, "method": "blocks"}


@pytest.fixture(scope="module")
def expected():
    return diffusion_map(POINTS, **SETTINGS)


@pytest.fixture
def source(tmp_path):
    return zarr.create_array(tmp_path / "in.zarr", data=POINTS, chunks=(1000, 2))


@pytest.fixture
def command(tmp_path, source):
    options = ["--n-modes", "3", "--epsilon", "0.005", "--method", "blocks", "--quiet"]
    return ["run", str(tmp_path / "in.zarr"), str(tmp_path / "out.zarr"), *options]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def interrupt(source, output, settings=SETTINGS):
    def press_ctrl_c():
        raise KeyboardInterrupt

    with at_step("lanczos: product 3", press_ctrl_c), pytest.raises(KeyboardInterrupt):
        diffusion_map(source, **settings, output=output)


@pytest.mark.parametrize("stage", ["sinkhorn", "lanczos"])
def test_killed_client_resumes(command, tmp_path, expected, stage):
    last = expected.attrs[f"{stage}_products"] if stage == "lanczos" else 6
    killed = Process(*command, step=f"{stage}: product {last - 1}", setup=checkpoint_every_step)
    assert killed.wait().code == -signal.SIGKILL
    assert not (tmp_path / "out.zarr").exists()
    assert main(command) == 0
    result = open_result(tmp_path / "out.zarr")
    assert result.attrs["resumed_from"] == stage
    assert result.attrs[f"{stage}_products"] < expected.attrs[f"{stage}_products"]
    assert_same_answer(result, expected)
    assert names(tmp_path) == ["in.zarr", "out.zarr"]


def test_sigterm_saves_a_checkpoint(command, tmp_path, expected):
    code, summary = Process(*command, step="lanczos: product 2", sent=signal.SIGTERM).wait(30)
    assert code == summary["exit_code"] == 75
    assert names(tmp_path / "out.zarr.dmapdist-work") == ["checkpoint"]
    assert main(command) == 0
    assert open_result(tmp_path / "out.zarr").attrs["resumed_from"] == "lanczos"
    assert_same_answer(open_result(tmp_path / "out.zarr"), expected)


def hang_while_saving():
    from dmapdist.cli import stopping

    stopping._GRACE_SECONDS = 0.3
    checkpoints.SHARE_OF_RUN = 0
    checkpoints.Checkpoints._save = lambda _: time.sleep(600)


def test_sigterm_ends_a_run_that_cannot_save(command):
    stuck = Process(*command, step="lanczos: product 2", sent=signal.SIGTERM, setup=hang_while_saving)
    assert stuck.wait(30).code == 75


def test_resumes_with_other_partitions_and_chunks(source, tmp_path, expected, partitions):
    partitions(3)
    interrupt(source, tmp_path / "out.zarr")
    partitions(2)
    result = diffusion_map(POINTS, **SETTINGS, output=tmp_path / "out.zarr")
    assert result.attrs["resumed_from"] == "lanczos"
    assert result.attrs["sinkhorn_products"] <= 2
    assert_same_answer(result, expected)


def test_adaptive_kernel_resumes(tmp_path):
    settings = {"n_modes": 3, "kernel": "adaptive"}
    interrupt(POINTS, tmp_path / "out.zarr", settings)
    result = diffusion_map(POINTS, **settings, output=tmp_path / "out.zarr")
    assert result.attrs["resumed_from"] == "lanczos"
    assert_same_answer(result, diffusion_map(POINTS, **settings))


@pytest.mark.parametrize("change", ["value", "setting", "checkpoint"])
def test_nothing_changed_is_resumed_from(source, tmp_path, change):
    interrupt(source, tmp_path / "out.zarr")
    if change == "value":
        source[7, 0] += 1e-9
    if change == "checkpoint":
        file = max((tmp_path / "out.zarr.dmapdist-work/checkpoint").iterdir(), key=lambda path: path.stat().st_size)
        file.write_bytes(file.read_bytes()[:-4] + b"flip")
    settings = SETTINGS | ({"epsilon": 0.006} if change == "setting" else {})
    result = diffusion_map(source, **settings, output=tmp_path / "out.zarr")
    assert "resumed_from" not in result.attrs
    assert_same_answer(result, diffusion_map(source, **settings))


def test_rows_appended_during_a_run_are_left_for_the_next(source, tmp_path, expected):
    with at_step("survey: done", lambda: source.append(box(700, seed=1))):
        result = diffusion_map(tmp_path / "in.zarr", **SETTINGS, output=tmp_path / "out.zarr")
    assert source.shape[0] == len(POINTS) + 700
    assert_same_answer(result, expected)


def test_checkpoints_keep_to_their_share_of_the_time(source, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SHARE_OF_RUN", 0.2)
    started = time.monotonic()
    with at_step("sinkhorn: product 1", lambda: time.sleep(0.3)) as lines:
        diffusion_map(source, **SETTINGS, output=tmp_path / "out.zarr")
    costs = [float(line.split()[-2]) for line in lines if line.startswith("checkpoint: saved")]
    assert costs
    assert sum(costs[:-1]) <= 0.2 * (time.monotonic() - started)


def test_clean_removes_only_what_is_abandoned(command, tmp_path, source, capsys):
    scratch = tmp_path / "scratch"
    assert Process(*command, "--scratch", scratch, step="sort: done").wait().code == -signal.SIGKILL
    (scratch / "mine.txt").write_text("not dmapdist's")
    assert len(names(scratch)) == 2

    def clean():
        assert main(["clean", str(tmp_path), str(scratch)]) == 0

    with at_step("sort: done", clean):
        diffusion_map(source, **SETTINGS, output=tmp_path / "live.zarr", resources=Resources(scratch=scratch))
    assert capsys.readouterr().out.count("in use") == 2
    assert names(tmp_path) == ["in.zarr", "live.zarr", "scratch"]
    assert names(scratch) == ["mine.txt"]
