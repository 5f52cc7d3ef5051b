"""The deployment files that can be run on one machine. ``deploy/validate.sh`` checks the others."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
import zarr
from distributed import LocalCluster, Security
from faults import write_job
from reference import box, check_against_dense

from dmapdist import open_result
from dmapdist.cli import main
from dmapdist.jobs import Job, read_job

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SETTINGS = {"n_modes": 2, "epsilon": 0.05}


def make_certificates(folder):
    subprocess.run([DEPLOY / "make-certificates.sh", folder], check=True, capture_output=True)
    return {"tls_ca_file": f"{folder}/ca.pem", "tls_cert": f"{folder}/cert.pem", "tls_key": f"{folder}/key.pem"}


def run(folder, cluster, **resources):
    zarr.create_array(folder / "in.zarr", data=box(400), overwrite=True)
    tables = {"settings": SETTINGS, "cluster": cluster, "resources": resources}
    return main(["run", "--config", write_job(folder / "job.toml", input="in.zarr", output="out.zarr", **tables)])


def test_tls_cluster_takes_only_its_own_certificates(tmp_path):
    ours, theirs = make_certificates(tmp_path / "ours"), make_certificates(tmp_path / "theirs")
    roles = {
        f"tls_{role}_{part}": ours[f"tls_{part}"]
        for role in ("scheduler", "worker", "client")
        for part in ("cert", "key")
    }
    with LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, protocol="tls://", host="127.0.0.1",
        security=Security(require_encryption=True, tls_ca_file=ours["tls_ca_file"], **roles),
        dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as cluster:  # fmt: skip
        address = {"scheduler": cluster.scheduler_address}
        assert run(tmp_path, address | theirs, worker_timeout=2) == 2
        assert run(tmp_path, address, worker_timeout=2) == 2
        assert run(tmp_path, address | ours) == 0
    check_against_dense(open_result(tmp_path / "out.zarr"), box(400))


def test_slurm_job_scripts_start_workers(tmp_path, monkeypatch):
    """Stand-ins for sbatch and scancel run dask-jobqueue's script on this machine."""
    for name, body in {
        "sbatch": 'cp "$1" job.sh; setsid bash job.sh >worker.log 2>&1 </dev/null & echo "Submitted batch job $!"',
        "scancel": 'kill -KILL -- "-$1"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    slurm = read_job(DEPLOY / "slurm/job.toml").cluster["slurm"]
    assert run(tmp_path, {"workers": 1, "slurm": slurm | {"interface": ""}}) == 2
    small = {"interface": "lo", "cores": 1, "processes": 1, "memory": "2GiB", "job_script_prologue": []}
    assert run(tmp_path, {"workers": 1, "slurm": slurm | small}, worker_timeout=90) == 0
    check_against_dense(open_result(tmp_path / "out.zarr"), box(400))
    script = (tmp_path / "job.sh").read_text()
    assert "#SBATCH -p compute" in script
    assert "tls://127.0.0.1" in script


def test_shipped_job_files_are_valid(tmp_path):
    make_certificates(tmp_path / "tls")
    assert read_job(shutil.copy(DEPLOY / "compose-job.toml", tmp_path)).cluster["scheduler"].startswith("tls://")
    assert read_job(ROOT / "workflows/job.toml").keep == 7
    config_map = next(yaml.safe_load_all((DEPLOY / "kubernetes/cronjob.yaml").read_text()))
    assert Job(**tomllib.loads(config_map["data"]["job.toml"])).keep == 7


@pytest.mark.parametrize("path", ["compose.yaml", "kubernetes/cluster.yaml"])
def test_no_scheduler_port_is_public(path):
    first = next(yaml.safe_load_all((DEPLOY / path).read_text()))
    assert all("ports" not in service for service in first.get("services", {}).values())
    assert "services" in first or first["spec"]["scheduler"]["service"]["type"] == "ClusterIP"
