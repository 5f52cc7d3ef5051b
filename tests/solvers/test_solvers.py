"""The solvers run on plain matrices."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from reference import box, kernel_matrix

from dmapdist.solvers.graph_modes import graph_modes
from dmapdist.solvers.lanczos import Eigenproblem, Targets, lowest_modes
from dmapdist.solvers.multigrid import build_multigrid, laplacian
from dmapdist.solvers.sinkhorn import normalise
from dmapdist.solvers.space import InMemory


@given(seed=st.integers(0, 1000), copies=st.integers(1, 12), basis_blocks=st.integers(3, 6))
def test_lanczos_finds_every_copy(seed, copies, basis_blocks):
    generator = np.random.default_rng(seed)
    spectrum = np.r_[0, np.full(copies, 0.01), np.sort(generator.uniform(0.02, 1, 150))]
    rotation = np.linalg.qr(generator.normal(size=(len(spectrum),) * 2))[0]
    matrix = rotation * spectrum @ rotation.T
    problem = Eigenproblem(InMemory(), matrix.dot, rotation[:, :1])
    targets = Targets(np.full(9, 1e-11), np.full(9, 1e-7))
    modes = lowest_modes(problem, 9, lambda _: targets, max_products=300, seed=seed, basis_blocks=basis_blocks)
    np.testing.assert_allclose(modes.gaps, spectrum[1:10], atol=1e-11)
    vectors = modes.vectors[:, :9]
    np.testing.assert_allclose(
        np.linalg.norm(matrix @ vectors - vectors * modes.gaps, axis=0), modes.residuals, atol=1e-12
    )


def test_sinkhorn_needs_fewer_products_than_assa():
    points = np.random.default_rng(0).normal(size=(800, 2))
    gram, weights = kernel_matrix(points, points, 0.1), np.full((800, 1), 1 / 800)
    scaling = normalise(InMemory(), gram.dot, weights, None, target=1e-10, max_products=100)
    np.testing.assert_allclose(scaling.u * (gram @ (weights * scaling.u)), 1, rtol=2e-10)
    u, products = (gram @ weights) ** -0.5, 2
    while np.abs(np.log(u * (ku := gram @ (weights * u)))).max() > 1e-10:
        u, products = np.sqrt(1 / ku / (gram @ (weights / ku))), products + 2
    assert len(scaling.residuals) < 0.8 * products


def test_sinkhorn_on_an_indefinite_kernel():
    points = box(600)
    gram, weights = (kernel_matrix(points, points, 0.01) > 0.3).astype(float), np.full((600, 1), 1 / 600)
    assert np.linalg.eigvalsh(gram)[0] < -1
    scaling = normalise(InMemory(), gram.dot, weights, None, target=1e-10, max_products=60)
    np.testing.assert_allclose(scaling.u * (gram @ (weights * scaling.u)), 1, rtol=2e-10)


@pytest.mark.parametrize("side", [15, 90])
def test_multigrid_contracts_the_error(side):
    path = scipy.sparse.diags_array([np.ones(side - 1)] * 2, offsets=[-1, 1])
    flows, shift = scipy.sparse.csr_array(scipy.sparse.kronsum(path, path)), np.full(side**2, 1e-4)
    matrix, exact = laplacian(flows, shift), np.cumsum(np.random.default_rng(0).normal(size=(side**2, 2)), axis=0)
    error = exact - build_multigrid(flows, shift).solve(matrix @ exact)
    assert np.sum(error * (matrix @ error)) < 0.2 * np.sum(exact * (matrix @ exact))


def test_rough_modes_find_a_small_gap_below_a_narrow_spectrum():
    halves = [scipy.sparse.random_array((600, 600), density=0.1, rng=seed) for seed in (0, 1)]
    flows = scipy.sparse.block_diag(halves, "lil")
    flows[:20, -20:] = 0.1
    flows = scipy.sparse.csr_array(flows + flows.T + 60 * scipy.sparse.eye_array(1200))
    roots = np.sqrt(flows.sum(axis=1))
    exact = 1 - np.linalg.eigvalsh(flows.toarray() / np.outer(roots, roots))[-2]
    assert exact <= graph_modes(flows, 1).gaps[0] < 2 * exact
