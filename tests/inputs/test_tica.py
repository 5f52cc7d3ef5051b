"""Slow combinations of features, against a dense solve and a planted one."""

import numpy as np
import pytest
import scipy.linalg
import zarr
from hypothesis import given
from hypothesis import strategies as st
from motion import hopping, relaxing, well

from dmapdist import InputError, SettingsError, diffusion_map, open_points, open_result, transform
from dmapdist.inputs import views


def prepared(source, **settings):
    points = open_points(source, **settings).resolved()
    return points, points.read(slice(0, points.count))[0]


@given(lag=st.integers(1, 12), cuts=st.lists(st.integers(1, 399), max_size=4), offset=st.sampled_from([0, 1e6]))
def test_weighted_pairs_within_trajectories(lag, cuts, offset):
    rng = np.random.default_rng(0)
    x = np.column_stack([relaxing(rng, 400, memory) for memory in (30, 10, 1)]) @ rng.normal(size=(3, 3))
    weights, runs = rng.random(400), np.searchsorted(sorted(cuts), np.arange(400), "right")
    starts = np.flatnonzero(runs[lag:] == runs[:-lag])
    both = np.cov(
        np.block([[x[starts], x[starts + lag]], [x[starts + lag], x[starts]]]).T,
        aweights=np.tile(weights[starts], 2),
        ddof=0,
    )
    correlations, axes = scipy.linalg.eigh(both[:3, 3:], both[:3, :3])
    expected = (x - x[0]) @ (axes * correlations)[:, :0:-1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(views, "_STEP_BYTES", 8 * 5 * 7)
        redundant = np.column_stack([x, x.sum(axis=1), np.ones(400)]) + offset
        _, found = prepared(redundant, weights=weights, trajectory=runs, tica=2, tica_lag=lag)
    np.testing.assert_allclose(abs(found - found[0]), abs(expected), atol=1e-6)


def test_a_wide_fast_coordinate_no_longer_hides_the_slow_one(client, tmp_path):
    rng = np.random.default_rng(0)
    slow = hopping(rng, lambda x: well(x, 2), 1, 10_000)[0][0]
    zarr.save_array(tmp_path / "x.zarr", np.column_stack([slow, 10 * relaxing(rng, 10_000, 1)]) @ [[1, 1], [1, -1]])
    points = open_points(tmp_path / "x.zarr", tica=2, tica_lag=10)
    diffusion_map(points, n_modes=2, client=client, output=tmp_path / "out.zarr")
    result = open_result(tmp_path / "out.zarr")
    assert abs(np.corrcoef(result.eigenvector[:, 0], slow)[0, 1]) > 0.96
    again = transform(result, zarr.load(tmp_path / "x.zarr")[:50])
    np.testing.assert_allclose(again.eigenvector, result.eigenvector[:50], atol=0.01)


def test_angles_do_not_depend_on_their_seam(tmp_path):
    rng, found = np.random.default_rng(0), []
    angles = np.column_stack([relaxing(rng, 2000, 30), relaxing(rng, 2000, 2)]) / 2
    header = "#! FIELDS a b" + "".join(f"\n#! SET min_{name} -pi\n#! SET max_{name} pi" for name in "ab")
    for turn in (0, 3):
        np.savetxt(tmp_path / "COLVAR", np.angle(np.exp(1j * (angles + turn))), header=header, comments="")
        points, values = prepared(tmp_path / "COLVAR", tica=4, tica_lag=3)
        np.testing.assert_allclose(np.cos(points.recipe.undo(values) - angles - turn), 1, atol=1e-9)
        found.append(abs(values))
    np.testing.assert_allclose(*found, atol=1e-7)
    result = diffusion_map(open_points(angles % (2 * np.pi), tica=2, tica_lag=3), period=2 * np.pi, n_modes=1)
    np.testing.assert_allclose(abs(result.points), found[0][:, :2], atol=1e-7)
    assert not any(result.attrs["period"])


def test_refusals():
    x = np.random.default_rng(0).normal(size=(50, 1)) * [1, 2]
    with pytest.raises(SettingsError, match="needs tica="):
        open_points(x, tica_lag=2)
    with pytest.raises(InputError, match="time steps apart"):
        open_points([x[:25], x[25:]], tica=1, tica_lag=25)
    with pytest.raises(SettingsError, match="the 1 directions"):
        prepared(x, tica=2)
