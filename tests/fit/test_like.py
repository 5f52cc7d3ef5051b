"""``like=``: the same kernel, a warm start, and modes turned to match."""

import numpy as np
import pytest
from reference import assert_matches_dense, box, circle, dense_solve

import dmapdist
from dmapdist import InputError, SettingsError, diffusion_map, open_points


def correlations(new, old):
    count = old.sizes["sample"]
    return (new.eigenvector.values[:count] * old.eigenvector.values).mean(axis=0)


@pytest.mark.parametrize("method", ["blocks", "grid"])
def test_pairs_on_a_circle_are_rotated_back(method, partitions):
    partitions(3)
    points, settings = circle(2000), {"n_modes": 4, "method": method}
    old = diffusion_map(points[:1000], epsilon=0.02, **settings)
    plain, aligned = diffusion_map(points, epsilon=0.02, **settings), diffusion_map(points, like=old, **settings)
    assert correlations(plain, old).min() < 0.9
    assert correlations(aligned, old).min() > 0.97

    dense = dense_solve(points, 0.02)
    vectors = aligned.eigenvector.values
    assert_matches_dense(aligned.assign(eigenvector=(("sample", "mode"), vectors @ aligned.rotation.values.T)), dense)
    residuals = np.sqrt(dense.stationary @ (dense.markov @ vectors - aligned.eigenvalue.values * vectors) ** 2)
    np.testing.assert_array_less(residuals, 1.05 * aligned.residual.values + 1e-5)


def test_separated_modes_only_change_sign():
    old = diffusion_map(box(900), n_modes=2, period=[None, 9.0])
    old["eigenvector"] = old.eigenvector * [-1, 1]
    other = box(1000, seed=1)
    new = diffusion_map(other, n_modes=3, like=old)
    plain = diffusion_map(other, n_modes=3, epsilon=old.attrs["epsilon"], period=[None, 9.0])
    assert new.attrs["period"] == [0, 9]
    np.testing.assert_allclose(np.abs(new.rotation), np.eye(3), atol=1e-12)
    np.testing.assert_allclose(np.abs(new.eigenvector), np.abs(plain.eigenvector), atol=1e-9)
    trend = [np.corrcoef(fit.points[:, 0], fit.eigenvector[:, 0])[0, 1] for fit in (old, new)]
    assert trend[0] * trend[1] > 0.9


def test_warm_start_saves_products():
    points, settings = box(3000), {"n_modes": 3, "epsilon": 0.005, "method": "blocks"}
    old = diffusion_map(points[:2970], **settings)
    cold, warm = diffusion_map(points, **settings), diffusion_map(points, **settings, like=old)
    np.testing.assert_allclose(warm.rate, cold.rate, atol=1e-4 * float(cold.rate.max()))
    products = [fit.attrs["sinkhorn_products"] + fit.attrs["lanczos_products"] for fit in (warm, cold)]
    assert products[0] < products[1]


def test_preparation_is_repeated_and_not_learnt_again():
    points, settings = box(900, sides=(300, 2, 0.1)), {"n_modes": 2, "epsilon": 0.3}
    old = diffusion_map(open_points(points[:600], standardize=True, pca=2), **settings)
    for source in (points, open_points(points, standardize=True, pca=2)):
        new = diffusion_map(source, n_modes=2, like=old)
        np.testing.assert_array_equal(new.points[:600], old.points)
        np.testing.assert_array_equal(new.pca_components, old.pca_components)
    with pytest.raises(SettingsError, match="another pca"):
        diffusion_map(open_points(points, pca=3), like=old)


def test_adaptive_kernel_is_kept():
    old = diffusion_map(box(1000)[:900], n_modes=2, kernel="adaptive")
    new, plain = (diffusion_map(box(1000), n_modes=2, **choice) for choice in ({"like": old}, {"kernel": "adaptive"}))
    assert new.attrs["kernel"] == "adaptive"
    np.testing.assert_allclose(new.rate, plain.rate, atol=1e-4 * float(plain.rate.max()))
    assert correlations(new, old).min() > 0.9


def test_unsuitable_references():
    with pytest.raises(InputError, match="features"):
        diffusion_map(box(300, sides=(1, 2, 3)), like=diffusion_map(box(300), n_modes=2))
    with pytest.raises(SettingsError, match="earlier result"):
        diffusion_map(box(300), like=box(300))


def test_another_metric_is_refused():
    old = diffusion_map(box(400) + 1, n_modes=2, kernel=dmapdist.GaussianKernel(metric="cosine"))
    with pytest.raises(dmapdist.SettingsError, match="metric"):
        diffusion_map(box(500) + 1, like=old, kernel=dmapdist.GaussianKernel(metric="euclidean"))


def test_transform_follows_modes_that_were_reordered():
    old = diffusion_map(circle(800), n_modes=4, epsilon=0.02)
    new = diffusion_map(circle(1600), n_modes=4, like=old).isel(mode=[2, 0, 3, 1])
    found = dmapdist.transform(new, circle(1600)[:50]).eigenvector
    np.testing.assert_allclose(found, new.eigenvector[:50], atol=0.01)
