"""Quick versions of the convergence study's slopes."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import dmapdist

study = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "workflows" / "convergence.py")))


def test_the_generators_rates_are_the_known_ones():
    np.testing.assert_allclose(study.generator_rates(), [14.724964, 31.110509, 82.504153, 83.081069], rtol=1e-7)


def test_bias_is_second_order_only_with_sinkhorn_a_gaussian_fourth_moment_and_no_curvature():
    slopes = [curve.slope for curve in study.bias(dmapdist.diffusion_map, [2e-4, 4e-4]).values()]
    assert slopes == pytest.approx([1, 2, 1, 2, 1], abs=0.15)


def test_sampling_error_falls_as_the_root_of_the_count():
    curves = study.sampling(dmapdist.diffusion_map, [1000, 100_000], [1e-3], repeats=5)
    assert [curve.slope for curve in curves.values()] == pytest.approx([-0.5] * 3, abs=0.12)


def test_our_sinkhorn_needs_the_fewest_products(tmp_path):
    curves = study.sinkhorn(dmapdist.diffusion_map)
    plain, assa, ours = curves.values()
    assert max(ours.y[-1], assa.y[-1]) <= 1e-10 < plain.y[-1]
    assert ours.x[-1] < assa.x[-1] < plain.x[-1]
    study.plot(tmp_path / "figure.png", curves, "products", "residual", powers=False)
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
