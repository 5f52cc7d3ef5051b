"""The Laplacian on 1-forms, from random samples."""

import numpy as np
import pytest
from reference import box, circle, sphere

import dmapdist


@pytest.fixture(scope="module")
def ring():
    return dmapdist.diffusion_map(circle(100_000), n_modes=24, epsilon=0.005)


def test_a_circle_has_one_hole_in_any_units(ring):
    np.testing.assert_allclose(dmapdist.hodge_spectrum(ring, 5), [0, 1, 1, 4, 4], rtol=0.05, atol=0.01)
    large = dmapdist.diffusion_map(ring.points.values * 1e3, n_modes=24, epsilon=5e3)
    np.testing.assert_allclose(dmapdist.hodge_spectrum(large, 3) * 1e6, [0, 1, 1], rtol=0.05, atol=0.01)


def test_a_torus_has_two_holes(client):
    result = dmapdist.diffusion_map(box(40_000, (2 * np.pi,) * 2), n_modes=60, epsilon=0.1, period=2 * np.pi)
    found = dmapdist.hodge_spectrum(result, 10, client=client)
    np.testing.assert_allclose(found, [0, 0] + [1] * 8, rtol=0.07, atol=0.02)


def test_a_sphere_has_none():
    result = dmapdist.diffusion_map(sphere(20_000), n_modes=48, epsilon=0.04)
    np.testing.assert_allclose(dmapdist.hodge_spectrum(result, 6), 2, rtol=0.08)


def test_the_circles_harmonic_form_is_its_unit_tangent(ring):
    points = circle(40, 1)
    field = dmapdist.hodge_fields(ring, 2, points)
    assert field.dims == ("sample", "form", "feature")
    tangent = points[:, ::-1] * [-1, 1]
    np.testing.assert_allclose(field[:, 0] * np.sign(np.vdot(field[:, 0], tangent)), tangent, atol=0.1)


def test_too_few_modes_are_refused(ring):
    with pytest.raises(dmapdist.SettingsError, match="too few"):
        dmapdist.hodge_spectrum(ring.isel(mode=[0, 1]), 2)


def doughnut(radius, count, seed):
    """Uniform by area, with a tube of radius 1."""
    random = np.random.default_rng(seed)
    angles = random.uniform(0, 2 * np.pi, (4 * count, 2))
    u, v = angles[random.random(4 * count) * (radius + 1) < radius + np.cos(angles[:, 1])][:count].T
    return np.c_[(radius + np.cos(v)) * np.cos(u), (radius + np.cos(v)) * np.sin(u), np.sin(v)]


@pytest.mark.parametrize("radius", [1.5, 4])
def test_a_curved_torus_shows_both_holes_or_is_refused(radius):
    result = dmapdist.diffusion_map(doughnut(radius, 3000, 0), n_modes=40, epsilon=0.15, tol=1e-3)
    found = dmapdist.hodge_spectrum(result).values
    assert found[1] < found[2] / 5 and found[2] == pytest.approx(2 * float(result.rate[0]), rel=0.15)
    with pytest.raises(dmapdist.SettingsError, match="cannot count the holes"):
        dmapdist.hodge_spectrum(result, frame_modes=6)
