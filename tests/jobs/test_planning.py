"""The plan counts the input's chunks, and a limit holds for them."""

import json
import tracemalloc

import numpy as np
import pytest
import zarr

from dmapdist import ResourceError, Resources, diffusion_map, open_points
from dmapdist.cli import main
from dmapdist.fit.passes import pass_memory
from dmapdist.jobs import Job, plan_job
from dmapdist.runtime.connecting import open_runner


@pytest.fixture(scope="module")
def one_chunk(tmp_path_factory):
    """144 MB, of a rectangle in 600 features."""
    random, path = np.random.default_rng(0), str(tmp_path_factory.mktemp("planning") / "in.zarr")
    values = random.random((60_000, 2), np.float32) @ random.random((2, 600), np.float32)
    zarr.create_array(path, data=values, chunks=values.shape, compressors=zarr.codecs.BloscCodec(clevel=1))
    return path


def test_pass_over_a_huge_chunk_stays_within_its_estimate(one_chunk):
    points = open_points(one_chunk, pca=2)
    with open_runner(None, Resources(max_workers=2)) as runner:
        tracemalloc.start()
        points.resolved(runner.run)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        estimate = pass_memory(points, runner)
    assert estimate / 2.5 < peak <= estimate
    job = Job(one_chunk, "unused", points={"pca": 2}, settings={"epsilon": 20, "n_modes": 2})
    assert plan_job(job)["memory_bytes"] > 3e8 + peak


def test_chunk_beyond_the_limit_is_refused(one_chunk):
    with pytest.raises(ResourceError, match="smaller chunks"):
        diffusion_map(open_points(one_chunk, pca=2), resources=Resources(memory_limit="200MB"))


def test_running_out_of_memory_says_so(tmp_path, monkeypatch, capsys):
    np.save(tmp_path / "p.npy", np.random.default_rng(0).random((100, 2)))
    monkeypatch.setattr("dmapdist.fit.opening.survey_points", lambda *_: np.empty(2**50, np.uint8))
    assert main(["run", str(tmp_path / "p.npy"), str(tmp_path / "out"), "--json"]) == 65
    assert "Ran out of memory" in (error := json.loads(capsys.readouterr().out)["error"]) and "--memory-limit" in error
    with pytest.raises(ResourceError, match="Ran out of memory"):
        diffusion_map(tmp_path / "p.npy")
