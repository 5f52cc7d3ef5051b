"""The flow against a real Prefect server on loopback."""

import errno
import os
import runpy
import sys
from pathlib import Path

import httpx
import pytest
import zarr
from faults import at_step, background, free_port, is_listening, wait_until, write_job
from reference import box, check_against_dense

from dmapdist import InputError, open_result
from dmapdist.fit import checkpoints

FLOW = Path(__file__).parents[2] / "workflows/prefect_flow.py"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """Posts a query to the server. Nothing in this environment reports beyond it."""
    port = free_port()
    environment = {
        "PREFECT_HOME": str(tmp_path_factory.mktemp("prefect")),
        "PREFECT_API_URL": f"http://127.0.0.1:{port}/api",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
        "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
        "PREFECT_RUNNER_POLL_FREQUENCY": "2",
        "PREFECT_LOGGING_TO_API_BATCH_INTERVAL": "0.2",
        "DO_NOT_TRACK": "1",
        "NO_PROXY": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PREFECT_API_KEY", raising=False)
        for name, value in environment.items():
            patch.setenv(name, value)
        server = ["server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui"]
        with background(sys.executable, "-m", "prefect", *server), httpx.Client(timeout=60) as client:
            wait_until(lambda: is_listening(port), 180)
            url = environment["PREFECT_API_URL"]
            yield lambda kind, **query: client.post(f"{url}/{kind}/filter", json=query).raise_for_status().json()


@pytest.fixture
def job(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=box(500))
    settings = {"n_modes": 2, "epsilon": 0.02, "method": "blocks"}
    return write_job(tmp_path / "job.toml", input="in.zarr", output="out", settings=settings)


def test_retries_resume_and_bad_input_is_not_retried(api, job, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SHARE_OF_RUN", 1e9)
    flow = runpy.run_path(str(FLOW))["diffusion_map_flow"]

    def fail():
        raise OSError(errno.EIO, "The disk is away")

    with at_step("lanczos: product 2", fail):
        assert flow(job, retry_seconds=0)["resumed_from"] == "lanczos"
    check_against_dense(open_result(tmp_path / "out"), box(500))
    assert "<img" in (tmp_path / "out.html").read_text(encoding="utf-8")
    assert any(f"{tmp_path}/out.html" in artifact["data"] for artifact in api("artifacts"))
    wait_until(lambda: any("resuming in lanczos" in line["message"] for line in api("logs")))

    source = zarr.open_array(tmp_path / "in.zarr")
    source[3, 0] = float("nan")
    write_job(job, input="in.zarr", output="other")
    with pytest.raises(InputError, match="Row 3"):
        flow(job, retry_seconds=0)
    failed = wait_until(lambda: api("task_runs", task_runs={"state": {"type": {"any_": ["FAILED"]}}}))
    assert [run["run_count"] for run in failed] == [1]
    assert any("Row 3" in artifact["data"] for artifact in api("artifacts"))


def test_scheduled_run_finishes(api, job, tmp_path):
    # A sixth field counts seconds.
    with background(sys.executable, FLOW, job, "--refresh", "--cron", "* * * * * */20", cwd=tmp_path):
        done = {"state": {"type": {"any_": ["COMPLETED"]}}, "deployment_id": {"is_null_": False}}
        run, *_ = wait_until(lambda: api("flow_runs", flow_runs=done), 240, pause=1)
    assert run["auto_scheduled"]
    (artifact,) = [
        found
        for found in api("artifacts", flow_runs={"id": {"any_": [run["id"]]}})
        if found["key"] == "dmapdist-summary"
    ]
    result = open_result(tmp_path / "out")
    check_against_dense(result, box(500))
    assert f"| 1 | {float(result.rate[0]):.6g} |" in artifact["data"]
    assert os.path.basename(result.encoding["source"]) in artifact["data"]
