"""The scikit-learn transformer."""

import numpy as np
import pandas as pd
from sklearn.datasets import make_circles
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from dmapdist import DiffusionMap


@parametrize_with_checks([DiffusionMap()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_a_pipeline_separates_rings_that_no_line_does():
    points, rings = make_circles(800, noise=0.04, factor=0.4, random_state=0)
    pipeline = make_pipeline(StandardScaler(), DiffusionMap(1, epsilon=0.03), LogisticRegression())
    assert pipeline.fit(points[:600], rings[:600]).score(points[600:], rings[600:]) == 1


def test_frames_keep_their_index():
    angles = np.linspace(0, 2 * np.pi, 100, endpoint=False)
    frame = pd.DataFrame({"time": angles}, [f"row {i}" for i in range(100)])
    model = DiffusionMap(epsilon=0.05, period=2 * np.pi)
    fitted, moved = model.fit_transform(frame), model.transform(frame[::-7])
    assert fitted.columns.tolist() == ["diffusionmap0", "diffusionmap1"]
    pd.testing.assert_frame_equal(moved, fitted[::-7], atol=1e-4)
    np.testing.assert_allclose(model.rates_, 0.5, rtol=1e-4)
