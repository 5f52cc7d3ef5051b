"""What is particular to the landmarks method: compression, growth of rank, and the exact finish."""

import logging

import numpy as np
import pytest
from reference import check_against_dense, circle

from dmapdist import diffusion_map, transform
from dmapdist.fit.choice import costs
from dmapdist.fit.methods import landmarks as landmarks_fit


def curve(count, noise=0.0):
    angles = np.arctan2(*circle(count).T)[:, None] * np.arange(1, 7)
    points = np.hstack([np.cos(angles), np.sin(angles)]) / np.tile(np.arange(1, 7), 2)
    return points + noise * np.random.default_rng(1).normal(size=points.shape)


def test_few_landmarks_stand_in_for_all_samples():
    points = curve(2500)
    result = diffusion_map(points, epsilon=0.05, method="landmarks")
    check_against_dense(result, points)
    assert result.attrs["landmark_count"] == result.sizes["landmark"] < 400
    assert result.attrs["audit_rate_difference"] <= 1e-4


def test_transform_needs_only_the_landmarks_near_the_data():
    result, new = diffusion_map(curve(2500), epsilon=0.05, method="landmarks"), curve(3000)[2400:]
    new[-1] += 0.5
    exact = transform(result.drop_dims("landmark"), new)
    np.testing.assert_allclose(transform(result, new).eigenvector, exact.eigenvector, atol=1e-3)
    without_samples = result.assign(points=result.points * 0).sel(mode=[2, 5])
    np.testing.assert_allclose(
        transform(without_samples, new[:-1]).eigenvector, exact.eigenvector[:-1, [1, 4]], atol=1e-3
    )


def test_rank_grows_until_the_audit_passes(monkeypatch, caplog):
    monkeypatch.setattr(landmarks_fit, "first_residual", lambda _: 0.3)
    points = curve(2000)
    with caplog.at_level(logging.INFO, "dmapdist"):
        result = diffusion_map(points, epsilon=0.05, method="landmarks")
    assert "audit: missed" in caplog.text
    assert "landmark_count" in result.attrs
    check_against_dense(result, points)


@pytest.mark.parametrize(("tol", "exact_finish"), [(1e-5, True), (0.05, False)])
def test_noisy_data(tol, exact_finish):
    points = curve(2500, noise=0.08)
    result = diffusion_map(points, epsilon=0.08, method="landmarks", tol=tol)
    check_against_dense(result, points)
    assert result.attrs["method"] == ("blocks" if exact_finish else "landmarks")
    assert ("audit_rate_difference" not in result.attrs) == exact_finish


def test_auto_takes_landmarks_for_a_clean_manifold_and_never_publishes_a_miss(monkeypatch):
    result = diffusion_map(curve(60_000))
    assert (result.attrs["kernel"], result.attrs["method"]) == ("gaussian", "landmarks")
    np.testing.assert_allclose(result.rate[:4], np.array([1, 1, 4, 4]) / 12, rtol=0.05)

    monkeypatch.setattr(
        costs, "landmarks_cost", lambda job, e: costs.blocks_cost(job, e)._replace(method="landmarks", seconds=0)
    )
    points = curve(2500, noise=0.08)
    result = diffusion_map(points, epsilon=0.08, tol=1e-5)
    assert result.attrs["method"] == "blocks"
    check_against_dense(result, points)
