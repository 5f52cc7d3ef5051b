"""The batch script requeues at its time limit and after a passing failure, but not after scancel."""

import os
import signal
from pathlib import Path

import pytest
from faults import background, wait_until

SCRIPT = Path(__file__).parents[2] / "deploy/slurm/submit.sbatch"
STAND_INS = {
    "dmapdist": "trap 'sleep 0.1; exit 75' TERM; touch started; until [[ -s code ]]; do sleep .02; done; exit $(<code)",
    "scontrol": 'echo "$@" >requeued',
}


@pytest.mark.parametrize(
    ("event", "code", "requeued"),
    [("scancel", 75, False), ("time limit", 75, True), (None, 75, True), (None, 65, False), (None, 0, False)],
)
def test_requeueing(tmp_path, event, code, requeued):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    with background("bash", SCRIPT, cwd=tmp_path, env=environment) as job:
        wait_until((tmp_path / "started").exists)
        if event == "scancel":
            os.killpg(job.pid, signal.SIGTERM)
        elif event:
            job.send_signal(signal.Signals["SIG" + SCRIPT.read_text().partition("--signal=B:")[2].partition("@")[0]])
        else:
            (tmp_path / "code").write_text(str(code))
        assert job.wait(30) == code
    assert (tmp_path / "requeued").exists() == requeued
