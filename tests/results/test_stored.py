"""Results that earlier releases stored must open, whole, in every later one.

Each file in ``stored/`` is a zipped result of ``FITS`` on ``POINTS``, made by the release that introduced its format.
Never regenerate them: add files for a new format.
"""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from reference import check_against_dense, even_circle

import dmapdist

POINTS = even_circle(80) * [1.5, 1.0]
FITS = {
    "blocks": {"epsilon": 0.1, "method": "blocks"},
    "grid": {"epsilon": 0.1, "method": "grid"},
    "landmarks": {"epsilon": 0.1, "method": "landmarks"},
    "adaptive": {"kernel": "adaptive"},
}


@pytest.mark.parametrize("name", FITS)
def test_format_1_opens_and_serves(tmp_path, name):
    zipfile.ZipFile(Path(__file__).parent / "stored" / f"format-1-{name}.zip").extractall(tmp_path)
    result = dmapdist.open_result(tmp_path).load()
    assert result.attrs["format_version"] == 1
    np.testing.assert_array_equal(result.points, POINTS)
    np.testing.assert_allclose(dmapdist.transform(tmp_path, POINTS).eigenvector, result.eigenvector, atol=1e-3)
    if name != "adaptive":
        check_against_dense(result, POINTS)
