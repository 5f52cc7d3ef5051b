import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

from dmapdist import InputError, diffusion_map, transfer_labels

POINTS, DIGITS = load_digits(return_X_y=True)
POINTS = POINTS + 0.01 * np.random.default_rng(0).normal(size=POINTS.shape)  # so that no distances tie
KNOWN = np.arange(len(POINTS)) < 900


@pytest.fixture(scope="module")
def reference():
    named = xr.DataArray(POINTS[KNOWN], {"cell": [f"c{i}" for i in range(900)]}, ("cell", "pixel"))
    return diffusion_map(named, kernel="adaptive")


def test_beats_plain_neighbours_with_either_kernel(reference):
    found = transfer_labels(reference, DIGITS[KNOWN], POINTS[~KNOWN])
    plain = KNeighborsClassifier(15).fit(POINTS[KNOWN], DIGITS[KNOWN]).score(POINTS[~KNOWN], DIGITS[~KNOWN])
    right = found.label.values == DIGITS[~KNOWN]
    assert right.mean() > plain + 0.01
    assert found.probability[right].mean() > 0.9 and found.probability[~right].mean() < 0.7
    np.testing.assert_allclose(found.membership.sum("category"), 1)
    other = transfer_labels(diffusion_map(POINTS[KNOWN], kernel="gaussian"), DIGITS[KNOWN], POINTS[~KNOWN])
    np.testing.assert_allclose(other.membership, found.membership, atol=1e-6)


def test_a_type_without_labels_is_novel(reference):
    labels = pd.Series(DIGITS[KNOWN].astype(str), reference.cell.values, "category")
    found = transfer_labels(reference, labels.where(labels != "0").iloc[::-1], POINTS[~KNOWN])
    zero = DIGITS[~KNOWN] == 0
    assert "0" not in found.category and (found.label == DIGITS[~KNOWN].astype(str))[~zero].mean() > 0.95
    assert roc_auc_score(zero, found.novelty) > 0.94 and 0.9 < found.novelty[~zero].median() < 1.3


def test_novelty_grows_with_distance_and_copies_vote_by_number():
    points = np.vstack([np.random.default_rng(0).normal(size=(300, 2)), np.zeros((300, 2))])
    labels = np.repeat(["around", "few", "many"], [300, 100, 200])
    found = transfer_labels(diffusion_map(points, kernel="adaptive"), labels, [[0.0, 0], [5, 0], [50, 0], [5e4, 0]])
    assert (np.diff(found.novelty) > 0).all() and list(found.label) == ["many", *["around"] * 3]
    assert found.membership[0].sel(category="many") == pytest.approx(2 * found.membership[0].sel(category="few"))


def test_on_workers_and_stored(reference, client, partitions, tmp_path):
    labels = DIGITS[KNOWN].astype(str)
    expected = transfer_labels(reference, labels, POINTS[~KNOWN])
    partitions(3)
    found = transfer_labels(reference, labels, POINTS[~KNOWN], client=client, output=tmp_path / "labels")
    assert (found.label.values == expected.label.values).all()
    np.testing.assert_allclose(found.membership, expected.membership, atol=1e-9)
    assert np.median(found.novelty / expected.novelty) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "labels, message",
    [
        ("type", "keeps no label 'type'"),
        (["a"] * 5, "900 samples"),
        (np.arange(900) / 7, "categories"),
        ([None] * 900, "No sample"),
    ],
)
def test_refusals(reference, labels, message):
    with pytest.raises(InputError, match=message):
        transfer_labels(reference, labels, POINTS[:3])
