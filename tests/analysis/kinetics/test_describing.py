"""Which samples stand for a state, and which features make a mode."""

import numpy as np
import pandas as pd
import pytest
from motion import relaxing

import dmapdist
from dmapdist import InputError, diffusion_map, feature_importance, open_points, representatives


@pytest.mark.parametrize("reading", [{}, {"delays": 2}, {"rows": slice(100, None, 3)}])
def test_representatives_are_found_in_their_files(reading, tmp_path, client):
    """One state straddles the seam, and the other has a long tail that draws its mean away from its peak."""
    rng = np.random.default_rng(0)
    runs = [
        rng.vonmises(np.pi, 20, 3000),
        np.where(rng.random(2000) < 0.7, rng.normal(-1, 0.05, 2000), rng.random(2000)),
    ]
    for number, run in enumerate(runs):
        np.save(tmp_path / f"run{number}.npy", run[:, None])
    result = diffusion_map(open_points(tmp_path / "run*.npy", **reading), period=2 * np.pi, epsilon=0.3, n_modes=2)
    found = representatives(result, result.file, 3)
    assert (found.file == found.state).all()
    for state, peak in enumerate([np.pi, -1]):
        values = runs[state][found.frame[state]]
        np.testing.assert_array_equal(values, result.points[found.row[state].values, 0])
        assert (np.cos(values - peak) > np.cos(0.15)).all()
        assert found.path.values[state, 0].endswith(f"run{state}.npy")
    assert found.equals(representatives(result, result.file, 3, client=client))


def test_representatives_follow_the_weights():
    x = np.linspace(-3, 3, 5000)
    result = diffusion_map(x[:, None], weights=np.exp(-2 * (x - 1) ** 2), epsilon=0.1, n_modes=2)
    assert x[representatives(result, x > -2).frame.item()] == pytest.approx(1, abs=0.05)
    few = representatives(result, np.where(np.arange(5000) // 2 == 1700, 7, -1), 3)
    assert few.state.item() == 7 and sorted(few.frame[0].values) == [-1, 3400, 3401]
    with pytest.raises(InputError, match="whole numbers"):
        representatives(result, x)


def test_a_mode_is_traced_to_its_feature_even_where_they_are_uncorrelated():
    table = pd.DataFrame(
        np.random.default_rng(0).random((3000, 3)) * [0.01, 2.5, 1], columns=["noise", "long", "short"]
    )
    found = feature_importance(diffusion_map(table, kernel="gaussian", epsilon=0.02, n_modes=3))
    assert found.idxmax("feature").values.tolist() == ["long", "long", "short"]
    assert (found.where(found["rank"] == 1).max("feature") > 0.9).all()
    assert (found.sel(feature="noise") < 0.02).all()


@pytest.mark.parametrize("preparation", [{"pca": 2}, {"tica": 2, "tica_lag": 5}])
def test_features_that_a_projection_dropped_do_not_count(preparation):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(0, 0.1, (5000, 4)), columns=list("abcd")).assign(c=relaxing(rng, 5000, 20))
    result = dmapdist.diffusion_map(open_points(table, **preparation), epsilon=0.1, n_modes=2)
    found = feature_importance(result).sel(mode=1)
    assert found.sel(feature="c") > 0.9 and found.drop_sel(feature="c").max() < 0.05
