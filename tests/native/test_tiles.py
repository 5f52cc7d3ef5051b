"""Tile arithmetic against the kernel written out."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import kernel_matrix
from scipy.special import logsumexp

from dmapdist.native.periodic import wrap
from dmapdist.native.sharing import in_shares, lend
from dmapdist.native.tiles.exact_rows import scaled_rows
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.products import apply_strips, keep_strips, sparse_matrix
from dmapdist.native.tiles.strips import find_strips
from dmapdist.native.tiles.tiling import sort_into_tiles


@given(
    count=st.integers(1, 700),
    features=st.sampled_from([1, 3, 11]),
    width=st.sampled_from([1, 2, 8, 13, 24]),
    epsilon=st.sampled_from([1e-3, 0.05, 2.0]),
    period=st.sampled_from([0.0, 3.0]),
    precision=st.sampled_from([1e-5, 1e-12]),
    kept=st.sampled_from([0.0, 0.6, 1.0]),
)
def test_products_rows_and_sparse_form(count, features, width, epsilon, period, precision, kept):
    generator = np.random.default_rng(count)
    periods = np.resize([period, 0.0], features)
    kernel = Gaussian(epsilon, periods, precision / 1e4, precision)
    tiles = sort_into_tiles(wrap(generator.normal(size=(count, features)), periods))[1]
    exact, block = (
        kernel_matrix(tiles.points, tiles.points, epsilon, list(periods)),
        generator.uniform(1, 2, (count, width)),
    )

    strips = keep_strips(kernel, tiles, tiles.points, find_strips(kernel, tiles, None), kept)
    np.testing.assert_allclose(
        apply_strips(kernel, tiles, tiles.points, strips, block, block)[0], exact @ block, rtol=3 * precision
    )
    shift, sums = scaled_rows(kernel, tiles.points, tiles, np.ones(count), block)
    np.testing.assert_allclose(np.exp(shift)[:, None] * sums[:, 1:], exact @ block, rtol=precision)
    np.testing.assert_allclose(
        sparse_matrix(kernel, tiles.points, 1e9).toarray(), exact, rtol=4 * precision, atol=precision
    )


@pytest.mark.parametrize("period", [0.0, 3.0])
def test_rows_among_many_tiles_with_uneven_mass(period):
    generator, periods = np.random.default_rng(0), np.array([period, 0.0])
    tiles = sort_into_tiles(wrap(generator.normal(size=(60_000, 2)), periods))[1]
    mass = np.exp(5 * generator.normal(size=60_000)) * (tiles.points[:, 1] < 0.5)
    queries = 3 * generator.normal(size=(40, 2))
    shift, sums = scaled_rows(Gaussian(0.002, periods, 1e-14), queries, tiles, mass, np.empty((60_000, 0)))
    apart = queries[:, None] - tiles.points
    apart -= periods * np.rint(apart / 3)
    np.testing.assert_allclose(shift + np.log(sums[:, 0]), logsumexp(-(apart**2).sum(2) / 0.004, 1, mass), atol=1e-8)


def test_far_tiles_are_skipped():
    tiles = sort_into_tiles(np.random.default_rng(0).uniform(size=(50_000, 2)))[1]
    strips = find_strips(Gaussian(1e-5, np.zeros(2), 1e-10, 1e-5), tiles, None)
    assert strips.lines * 128 < 0.02 * 50_000**2


def test_many_features():
    tiles = sort_into_tiles(np.random.default_rng(0).normal(size=(200, 700)))[1]
    kernel, ones = Gaussian(400.0, np.zeros(700), 1e-12, 1e-5), np.ones((200, 1))
    sums = apply_strips(kernel, tiles, tiles.points, find_strips(kernel, tiles, None), ones, ones)[0]
    np.testing.assert_allclose(sums, kernel_matrix(tiles.points, tiles.points, 400.0) @ ones, rtol=1e-5)


def test_lent_threads_do_not_change_a_product():
    tiles = sort_into_tiles(np.random.default_rng(0).normal(size=(3000, 3)))[1]
    kernel, block = Gaussian(0.1, np.zeros(3)), np.random.default_rng(1).normal(size=(3000, 5))
    strips = find_strips(kernel, tiles, None)
    alone = apply_strips(kernel, tiles, tiles.points, strips, block, block)[0]
    with ThreadPoolExecutor(3) as pool, lend(pool, 3):
        partly_kept = keep_strips(kernel, tiles, tiles.points, strips, 0.6)
        shared = apply_strips(kernel, tiles, tiles.points, partly_kept, block, block)[0]
        assert in_shares(lambda rows: (rows.start, rows.stop), 100, 1e9, 16) == [(0, 32), (32, 64), (64, 100)]
    np.testing.assert_allclose(shared, alone, atol=1e-12)
