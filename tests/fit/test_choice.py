"""The automatic kernel and ε depend on the data and the settings alone."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from reference import box, sphere

from dmapdist import Resources, SettingsError, diffusion_map
from dmapdist.fit.choice.automatic import choose_operator, gaussian_work
from dmapdist.fit.opening import open_fitting, resolve_input
from dmapdist.fit.settings import Settings


def surveyed(source, n_modes=10, **limits):
    resources = Resources(**limits)
    points, settings, _ = resolve_input(source, None, Settings(n_modes), None, resources)
    return open_fitting(points, settings, None, resources)


def test_ten_million_points_in_the_plane_get_one_operator_on_any_machine(monkeypatch):
    """With 30 modes, the pieces that 32 threads hold at once come to 10 GB."""
    points = da.random.default_rng(0).random((10**7, 2), chunks=(10**5, 2))
    choices = []
    for threads, memory in (2, "2GB"), (32, "200GB"):
        monkeypatch.setattr("dask.system.CPU_COUNT", threads)
        with surveyed(points, n_modes=30, memory_limit=memory) as fitting:
            assert fitting.runner.threads == threads
            choices.append(choose_operator(fitting))
    few, many = choices
    assert few.kernel == many.kernel
    assert few.kernel.name == "gaussian"
    assert few.epsilon == pytest.approx(many.epsilon, rel=1e-9)


@pytest.mark.parametrize("points", [box(3000), np.hstack([sphere(60_000)] * 4)], ids=["grid", "landmarks"])
def test_the_choice_needs_neither_the_machine_nor_the_pieces(points):
    with surveyed(points) as fitting:
        blind = replace(fitting, runner=None, survey=replace(fitting.survey, pieces=None))
        choice = choose_operator(blind)
        assert choice == choose_operator(fitting)
        # So wide a kernel makes blocks dear, and the other methods are asked.
        assert gaussian_work(blind, 100 * choice.epsilon) == gaussian_work(fitting, 100 * choice.epsilon)


@pytest.mark.parametrize("method", ["auto", "sparse", "blocks"])
def test_a_neighbour_graph_is_recorded_as_sparse(method):
    result = diffusion_map(box(300), n_modes=2, kernel="adaptive", method=method)
    assert result.attrs["method"] == "sparse"
    assert (result.attrs["method_reason"] == "requested") == (method == "sparse")


def test_the_sparse_method_is_refused_for_the_gaussian():
    with pytest.raises(SettingsError, match="only kernels with a sparse matrix"):
        diffusion_map(box(300), epsilon=0.1, method="sparse")
