import numpy as np
import pytest
import scipy.sparse
from branching import branching_points
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from dmapdist import (
    InputError,
    SettingsError,
    committor,
    diffusion_map,
    fates,
    open_result,
    pseudotime,
    terminal_states,
)

Y = (-1, 0, 0)


@pytest.fixture(scope="module")
def tree():
    points, cells = branching_points(1200)
    return diffusion_map(points, kernel="adaptive", tol=1e-6), cells


def adaptive_kernel(points):
    squared = cdist(points, points, "sqeuclidean")
    ranked = np.sort(squared, axis=1)
    near = squared <= ranked[:, 15:16]
    return np.exp(-squared / np.sqrt(np.outer(ranked[:, 5], ranked[:, 5]))) * (near | near.T)


def dense_fates(kernel, time, masks):
    """The definition, for equal weights."""
    ends, u = np.column_stack(list(masks.values())), np.ones(len(kernel))
    for _ in range(200):
        u = np.sqrt(u / (kernel @ u))
    links, stops = (kernel - np.diag(kernel.diagonal())) * u, ends.any(axis=1)
    level, before = np.where(stops, time, -np.inf), None
    while not np.array_equal(level, before):
        level, before = np.minimum(time, np.maximum(level, np.where(links > 0, level, -np.inf).max(axis=1))), level
    rank = np.argsort(np.argsort(-links, axis=1), axis=1)
    steps = links * ((level >= level[:, None]) | (rank < (0.3 * (links > 0).sum(axis=1)).astype(int)[:, None]))
    return np.linalg.solve(np.eye(len(u)) - steps / steps.sum(axis=1, keepdims=True) * ~stops[:, None], ends)


@pytest.mark.parametrize("kernel, parts", [("adaptive", 1), ("adaptive", 5), ("gaussian", 3), ("precomputed", 2)])
def test_equals_a_dense_solve(kernel, parts, partitions):
    points, cells = branching_points(700, 1)
    matrix, masks = adaptive_kernel(points), cells.latest(cells.time, 5)
    del masks["fate 2"]  # a branch that traps the walk
    result = diffusion_map(
        scipy.sparse.csr_array(matrix) if kernel == "precomputed" else points, kernel=kernel, tol=1e-6
    )
    partitions(parts)
    found, expected = fates(result, masks, pseudotime=cells.time), dense_fates(matrix, cells.time, masks)
    assert found.probability.dims == ("sample", "fate") and list(found.fate) == list(masks)
    np.testing.assert_allclose(found.probability, expected, atol=1e-5)
    np.testing.assert_allclose(found.entropy, -(expected * np.log(expected.clip(1e-300))).sum(axis=1), atol=1e-3)


def test_cells_on_a_last_branch_get_its_fate_and_the_trunk_is_undecided(tree):
    result, cells = tree
    time = pseudotime(result, int(cells.time.argmin()))
    found = fates(result, cells.latest(time.values), pseudotime=time)
    committed = (cells.fate >= 0) & (cells.along > 0.3)
    assert (found.probability.values.argmax(axis=1) == cells.fate)[committed].mean() > 0.99
    assert found.entropy[cells.branch == 0].min() > 0.5 > found.entropy[committed].mean()


def test_without_a_direction_it_is_the_committor(tree):
    result, cells = tree
    first, second, *_ = cells.latest(cells.time).values()
    found = fates(result, {0: first, 1: second}).probability.sel(fate=1)
    np.testing.assert_allclose(found, committor(result, first, second), atol=1e-4)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([1, 3, 1000]))
def test_any_times_give_chances_and_only_their_order_matters(tree, seed, distinct):
    result, rng = tree[0], np.random.default_rng(seed)
    time, kinds = rng.integers(distinct, size=1200), rng.permutation(1200)
    masks = {name: kinds == name for name in range(3)}
    found = fates(result, masks, pseudotime=time).probability
    assert (found >= 0).all() and np.allclose(found.sum("fate"), 1)
    np.testing.assert_allclose(fates(result, masks, pseudotime=np.exp(time / 100)).probability, found)


def test_a_long_thin_path_with_far_terminals_converges(partitions):
    rng = np.random.default_rng(0)
    points = rng.random((6000, 2)) * [30, 1]
    result = diffusion_map(points, kernel="adaptive", n_modes=2)
    partitions(3)
    masks = {side: (points[:, 0] > 29.7) & ((points[:, 1] > 0.5) == side) for side in (False, True)}
    chances = fates(result, masks, pseudotime=points[:, 0]).probability.values[points[:, 0] < 5, 1]
    assert np.ptp(chances) < 1e-3 and 0.1 < chances[0] < 0.9


def test_separate_pieces_copies_and_samples_without_weight():
    points, cells = branching_points(600, 2, Y)
    apart = np.random.default_rng(0).normal(size=(120, 20)) + np.repeat([[50], [-50]], 60, axis=0)
    result = diffusion_map(
        np.vstack([points, points[:50], apart]), kernel="adaptive", weights=(np.arange(770) % 20 > 0) * 1.0
    )
    masks = {name: np.append(mask, np.zeros(170, bool)) for name, mask in cells.latest(cells.time).items()}
    time = np.concatenate([cells.time, cells.time[:50], np.zeros(120)])
    found = fates(result, masks | {"apart": np.arange(770) == 655}, pseudotime=time).probability.values
    np.testing.assert_allclose(found[600:650], found[:50], atol=1e-4)
    np.testing.assert_allclose(found[650:710], np.tile([0, 0, 1], (60, 1)), atol=1e-4)
    assert np.isnan(found[710:]).all() and found[:650, 2].max() < 1e-4
    committed = (cells.fate >= 0) & (cells.along > 0.3)
    assert (found[:600].argmax(axis=1) == cells.fate)[committed].all()

    ends = terminal_states(result, int(cells.time.argmin()))
    assert sorted(np.median(cells.fate[mask.values[:600]]) for mask in ends.values()) == [0, 1]
    assert (np.isnan(fates(result, ends).entropy) == (np.arange(770) >= 650)).all()


@pytest.mark.parametrize("kernel", ["adaptive", "gaussian"])
@pytest.mark.parametrize("parents", [(-1,), Y, (-1, 0, 0, 0, 0), (-1, 0, 0, 1, 1, 2, 2, 6, 6)])
def test_terminal_states_are_the_ends(kernel, parents):
    points, cells = branching_points(1200, 3, parents)
    # Not the very first cell, so that some lie behind it.
    root = int(np.abs(cells.time - 0.15).argmin())
    ends = terminal_states(diffusion_map(points, kernel=kernel), root, labels=cells.fate)
    assert sorted(ends) == [str(fate) for fate in range(cells.fate.max() + 1)]
    for name, mask in ends.items():
        assert 10 <= mask.sum() <= 30 and (cells.fate[mask] == int(name)).all() and cells.along[mask].min() > 0.5


def test_ends_of_given_affinities():
    points, cells = branching_points(600, 5, Y)
    result = diffusion_map(scipy.sparse.csr_array(adaptive_kernel(points)), kernel="precomputed")
    assert sorted(terminal_states(result, int(cells.time.argmin()), labels=cells.fate)) == ["0", "1"]


def test_doublets_do_not_join_two_ends():
    points, cells = branching_points(900, 4, Y)
    first, second = (points[mask] for mask in cells.latest(cells.time, 8).values())
    share = np.linspace(0.1, 0.9, 8)[:, None]
    result = diffusion_map(np.vstack([points, share * first + (1 - share) * second]), kernel="adaptive")
    ends = terminal_states(result, int(cells.time.argmin()))
    assert sorted(np.median(cells.fate[mask.values[:900]]) for mask in ends.values()) == [0, 1]


def test_on_workers_and_stored(tree, client, partitions, tmp_path):
    result, cells = tree
    root = int(cells.time.argmin())
    ends = terminal_states(result, root, n_states=3, n_cells=10)
    expected = fates(result, ends)
    assert list(ends) == ["end_1", "end_2", "end_3"] and all(mask.sum() == 10 for mask in ends.values())
    partitions(3)
    terminal_states(result, root, n_states=3, n_cells=10, client=client, output=tmp_path / "ends")
    found = fates(result, open_result(tmp_path / "ends"), client=client, output=tmp_path / "fates")
    np.testing.assert_allclose(found.probability.sel(fate=list(ends)), expected.probability, atol=1e-5)


def test_refusals(tree):
    result, cells = tree
    late, none = cells.time > 3, np.zeros(1200, bool)
    with pytest.raises(SettingsError, match="must map"):
        fates(result, [late])
    with pytest.raises(InputError, match=r"'a' and 'b' have \d+ samples in common"):
        fates(result, {"a": late, "b": cells.time > 3.5})
    with pytest.raises(InputError, match="'b' holds no sample"):
        fates(result, {"a": late, "b": none})
    with pytest.raises(InputError, match="'a' has no finite pseudotime"):
        fates(result, {"a": late}, pseudotime=np.where(late, np.inf, 0))
