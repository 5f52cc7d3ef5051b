import flowio
import numpy as np
import pytest

from dmapdist import InputError, diffusion_map, open_points, transform

EVENTS = np.random.default_rng(0).gamma(2, 50, (200, 6)).astype(np.float32)
CHANNELS, MARKERS = ["Time", "FSC-A", "Nd142Di", "Nd144Di", "Sm147Di", "Event_length"], ["", "", "CD4", "CD8", "", ""]


@pytest.fixture
def path(tmp_path):
    with open(tmp_path / "events.fcs", "wb") as stream:
        flowio.create_fcs(stream, EVENTS.ravel(), CHANNELS, MARKERS)
    return tmp_path / "events.fcs"


def test_the_markers_are_the_features(path):
    result = diffusion_map(open_points(path, arcsinh=5), n_modes=2, kernel="adaptive")
    assert list(result.feature) == ["CD4", "CD8", "Sm147Di"] and "time_step" not in result.attrs
    np.testing.assert_allclose(result.points, np.arcsinh(EVENTS[:, 2:5] / 5), rtol=1e-6)
    np.testing.assert_allclose(transform(result, path).eigenvector, result.eigenvector, atol=1e-4)


def test_columns_by_marker_or_by_channel(path):
    np.testing.assert_array_equal(open_points(path, columns=["CD8", "Nd142Di", "FSC-A"]).values, EVENTS[:, [3, 2, 1]])


def test_offsets_that_stand_only_in_the_header(path):
    path.write_bytes(path.read_bytes().replace(b"$BEGINDATA", b"$COMMENT__").replace(b"$ENDDATA", b"$REMARK_"))
    np.testing.assert_array_equal(open_points(path).values, EVENTS[:, 2:5])


@pytest.mark.parametrize("kept", [30, 300, -240])
def test_a_cut_file_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"events\.fcs"):
        open_points(path)
