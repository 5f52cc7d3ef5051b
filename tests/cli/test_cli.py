"""The command line, as a real process where that matters."""

import subprocess
import sys

import numpy as np
import pytest
import zarr
from reference import box, check_against_dense

from dmapdist import open_result
from dmapdist.cli import main


@pytest.fixture
def paths(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=box(800), chunks=(300, 2))
    return [str(tmp_path / "in.zarr"), str(tmp_path / "out.zarr")]


def test_run_on_local_workers(paths):
    options = ["--n-modes", "3", "--epsilon", "0.02", "--period", "3", "none", "--workers", "2"]
    done = subprocess.run([sys.executable, "-m", "dmapdist", "run", *paths, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "residual" in done.stderr
    assert "\r" not in done.stderr
    result = open_result(paths[1])
    check_against_dense(result, box(800), [3.0, None])
    np.testing.assert_allclose(
        [float(line.split()[1]) for line in done.stdout.splitlines()[1:]], result.rate, rtol=1e-6
    )


def test_run_on_several_inputs(tmp_path):
    files = [str(tmp_path / name) for name in ("a.npy", "b.npy")]
    for file, half in zip(files, np.split(box(800), 2), strict=True):
        np.save(file, half)
    assert main(["run", *files, str(tmp_path / "out"), "--epsilon", "0.02"]) == 0
    check_against_dense(result := open_result(tmp_path / "out"), box(800), None)
    assert result.file.values.tolist() == [0] * 400 + [1] * 400


def test_run_on_an_existing_cluster(paths, client):
    assert main(["run", *paths, "--scheduler", client.scheduler.address, "--period", "1pi"]) == 0
    check_against_dense(open_result(paths[1]), box(800), np.pi)


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--epsilon", "-1"], 2, "epsilon must be"),
        (["--epsilon", "wide"], 2, "--epsilon"),
        (["--memory-limit", "lots"], 2, "memory_limit"),
        (["--n-modes", "900"], 65, "there are 800"),
        (["--max-products", "1"], 3, "did not converge"),
    ],
)
def test_errors_are_one_line(paths, capsys, options, code, message):
    assert main(["run", *paths, "--quiet", *options]) == code
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_wrong_path_creates_nothing(tmp_path, capsys):
    assert main(["run", str(tmp_path / "typo.zarr"), str(tmp_path / "out.zarr")]) == 65
    assert "typo.zarr" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_help_imports_no_numerical_library():
    code = "import sys, dmapdist.cli; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
