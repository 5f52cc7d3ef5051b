"""Job files, their summaries, and refreshing a growing store."""

import json
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import zarr
from faults import Process, assert_same_answer, checkpoint_every_step, write_job
from reference import box, check_against_dense

from dmapdist import SettingsError, diffusion_map, open_result
from dmapdist.cli import main
from dmapdist.jobs import read_job

HEAD = 'input = "in.zarr"\noutput = "out"\n'


@pytest.fixture
def source(tmp_path):
    return zarr.create_array(tmp_path / "in.zarr", data=box(800), chunks=(300, 2))


@pytest.fixture
def command(tmp_path, source, capsys):
    """Runs a command on a job with these settings, and returns its summary."""

    def run(name, *options, **settings):
        path = write_job(tmp_path / "job.toml", input="in.zarr", output="out", settings={"n_modes": 3} | settings)
        code = main([name, "--config", path, "--json", *options])
        summary = json.loads(capsys.readouterr().out)
        assert summary["exit_code"] == code
        return summary

    return run


def test_run_from_a_file_with_overrides(command, tmp_path):
    summary = command("run", "--n-modes", "2", epsilon=0.02, period=[3, "none"])
    result = open_result(tmp_path / "out")
    check_against_dense(result, box(800), [3.0, None])
    assert summary["rate"] == result.rate.values.tolist()
    assert (summary["status"], summary["samples"], len(summary["rate"])) == ("done", 800, 2)


def test_kernel_settings_in_a_file(command, tmp_path):
    assert command("run", kernel={"name": "adaptive", "neighbors": 24})["kernel"] == "adaptive"
    assert open_result(tmp_path / "out").attrs["neighbors"] == 24


def test_failures_have_a_summary_too(command):
    assert command("run", max_products=1)["exit_code"] == 3
    assert command("run", "--no-such-option")["exit_code"] == 2
    summary = command("run", n_modes=900)
    assert (summary["status"], summary["exit_code"], summary["error_type"]) == ("failed", 65, "InputError")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "[settings]\nnmodes = 3", r"Unknown key 'nmodes' in \[settings\]. Did you mean 'n_modes'"),
        (HEAD + "epsilon = 1", r"belongs in \[settings\]"),
        (HEAD + "[setting]", "Did you mean 'settings'"),
        (HEAD + "settings = 3", "must be a table"),
        (HEAD + '[settings]\nn_modes = "3"', "n_modes must be"),
        (HEAD + '[settings]\nperiod = "tau"', "A period is"),
        (HEAD + '[resources]\nmax_workers = "2"', "max_workers must be"),
        (HEAD + '[cluster]\nworkers = 2\nscheduler = "tcp://127.0.0.1:1"', "cannot go with"),
        (HEAD + '[cluster]\ntls_cert = "absent.pem"', "no file"),
        (HEAD + '[settings.kernel]\nname = "adaptive"\nneighbours = 30', "Did you mean 'neighbors'"),
        (HEAD + "keep = 0", "keep must be"),
        (HEAD + "keep = = 1", "line 3"),
        ('input = "in.zarr"', "output is missing"),
    ],
)
def test_mistakes_in_a_job_file(tmp_path, text, message):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        read_job(tmp_path / "job.toml")


def test_job_file_saved_on_windows(tmp_path):
    text = HEAD + '[settings]\nperiod = "2pi"\n'
    (tmp_path / "job.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    job = read_job(tmp_path / "job.toml")
    assert (job.input, job.settings) == (str(tmp_path / "in.zarr"), {"period": 2 * math.pi})


def test_refresh_follows_a_growing_store(command, source, tmp_path):
    first = command("refresh")
    unchanged = command("refresh")
    assert (unchanged["status"], unchanged["output"]) == ("unchanged", first["output"])

    source.append(box(200, seed=1))
    second = command("refresh")
    latest = open_result(tmp_path / "out")
    assert latest.sizes["sample"] == 1000
    assert second["epsilon"] == first["epsilon"]
    np.testing.assert_allclose(second["rate_change"], np.subtract(second["rate"], first["rate"]))
    assert 0 < second["drift"] < 0.2
    overlaps = (latest.eigenvector.values[:800] * open_result(first["output"]).eigenvector.values).mean(axis=0)
    assert overlaps.min() > 0.9
    assert command("refresh")["status"] == "unchanged"

    (tmp_path / "out/notes.txt").write_text("mine")
    third = command("refresh", "--keep", "2", n_modes=4)
    assert third["pruned"] == [first["output"]]
    assert sorted(os.listdir(tmp_path / "out")) == [
        Path(second["output"]).name,
        Path(third["output"]).name,
        "notes.txt",
    ]


def test_killed_refresh_resumes(command, source, tmp_path):
    settings = {"epsilon": 0.02, "method": "blocks"}
    first = command("refresh", **settings)
    source.append(box(200, seed=1))
    killed = Process(
        "refresh", "--config", tmp_path / "job.toml", step="lanczos: product 2", setup=checkpoint_every_step
    )
    assert killed.wait().code == -signal.SIGKILL
    assert open_result(tmp_path / "out").encoding["source"] == first["output"]
    assert command("refresh", **settings)["resumed_from"] == "lanczos"
    assert len(os.listdir(tmp_path / "out")) == 2
    expected = diffusion_map(source, n_modes=3, **settings, like=first["output"])
    assert_same_answer(open_result(tmp_path / "out"), expected)


def test_refresh_does_not_write_into_a_single_result(command):
    command("run")
    assert "needs a folder" in command("refresh")["error"]
