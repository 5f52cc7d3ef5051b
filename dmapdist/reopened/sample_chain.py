"""The chain on the samples themselves, in partitions that stay on the workers."""

from functools import partial

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.tiling import TILE
from dmapdist.operators.absorbing import absorbing_correction
from dmapdist.operators.coarse import ever_wider_groups, model_memory
from dmapdist.reopened.layouts import load_table, store_table
from dmapdist.reopened.session import Session
from dmapdist.reopened.spectral import Spectral
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout
from dmapdist.runtime.tables import Stored, Table
from dmapdist.solvers.graph_modes import SMALL_GAP
from dmapdist.solvers.linear import solve_absorbing
from dmapdist.solvers.space import Product


class SampleChain:
    """Works with the symmetric form S = diag(s) G diag(s), s = √(w u v)."""

    def __init__(self, session: Session, layout: Layout, product: Product, gaussian: Gaussian | None = None) -> None:
        self._session, self._layout, self._product, self._gaussian = session, layout, product, gaussian
        self._space = space = layout.space
        self._mass = self.load(session.mass, 1)
        # Recomputing v from these very entries makes rows sum to 1 whatever their error.
        degree = product(self._mass)
        least = gaussian.floor * sum(space.collect(np.sum, self._mass)) * 10 / session.fitted.tol if gaussian else 0
        self._v = space.map(_reciprocal, degree, self._mass, least)
        slowness = session.slowness and self.load(session.slowness, 1)
        self._pace = slowness and space.map(np.power, slowness, -0.5)
        self._root = space.map(_root_of_product, self._mass, space.map(np.multiply, degree, slowness or 1.0))
        self._s = space.map(_root_of_product, self._mass, self._v)
        self._total = sum(space.collect(np.vdot, self._root, self._root))
        self.most_columns = session.spare_values * min(space.count, session.runner.threads) / session.fitted.count

    def apply(self, spectral: Spectral, values: Table, width: int) -> Stored:
        space, given = self._space, self.load(values, width)
        # Products may run in float32, which holds only a narrow range.
        scales = np.max(space.collect(_largest, given), axis=0).clip(1e-300)
        problem = (
            space,
            self._lazy_step if self._pace else partial(self._step, self._s),
            space.map(np.divide, self._root, np.sqrt(self._total)),
            space.map(_into_symmetric_form, given, self._root, scales),
            4 * self.most_columns / width,
        )
        if spectral.series is None or self._pace:
            return self._store(space.map(_out_of_symmetric_form, spectral.whole(*problem), self._root, scales), width)
        # A last step of P itself also reaches the samples that have no weight.
        constant, block = spectral.factored(*problem)
        image = self._product(space.map(np.multiply, block, self._s))
        return self._store(space.map(_last_step, image, self._v, scales, given, constant), width)

    def absorb(self, free: Table, source: Table, gap: float) -> Stored:
        space, is_free = self._space, self.load(free, 1)
        s = space.map(np.multiply, self._s, is_free)
        arriving = self._product(space.map(np.multiply, self.load(source, 1), self._mass))
        solution = solve_absorbing(
            space, partial(self._step, s), space.map(np.multiply, s, arriving),
            tol=self._session.fitted.tol, gap=gap, precondition=self._preconditioner(is_free, gap),
        )  # fmt: skip
        image = space.map(np.add, self._product(space.map(np.multiply, solution, s)), arriving)
        return self._store(space.map(np.multiply, image, self._v), 1)

    def load(self, table: Table, width: int) -> Parts:
        return load_table(self._session, self._layout, table, width)

    def _step(self, s: Parts, block: Parts) -> Parts:
        return self._space.map(np.multiply, self._product(self._space.map(np.multiply, block, s)), s)

    def _lazy_step(self, block: Parts) -> Parts:
        """With a variable bandwidth, a wide sample moves only once in several steps."""
        paced = self._space.map(np.multiply, block, self._pace)
        return self._space.map(_lazy, block, paced, self._step(self._s, paced), self._pace)

    def _preconditioner(self, is_free: Parts, gap: float) -> Product | None:
        space, count = self._space, self._session.fitted.count
        if self._gaussian is None or gap > SMALL_GAP or count < 1000:
            return None
        stationary = space.map(_stationary, self._root, self._total)
        free = space.map(np.multiply, stationary, is_free)
        memory = model_memory(space.runner, count)
        for groups in ever_wider_groups(space, self._layout.tiles, stationary, self._gaussian.epsilon, TILE):
            if correct := absorbing_correction(space, groups, free, self._gaussian, memory):
                return correct
        return None

    def _store(self, block: Parts, width: int) -> Stored:
        return store_table(self._session, self._layout, block, width)


def _lazy(block: Array, paced: Array, image: Array, pace: Array) -> Array:
    return block - pace * (paced - image)


def _reciprocal(degree: Array, mass: Array, least: float) -> Array:
    """NaN at samples without weight that the product does not reach."""
    return 1 / np.where((mass > 0) | (degree > least), degree, np.nan)


def _root_of_product(mass: Array, other: Array) -> Array:
    return np.sqrt(np.where(mass > 0, mass * other, 0))


def _stationary(root: Array, total: float) -> Array:
    return root**2 / total


def _largest(block: Array) -> Array:
    return np.abs(block).max(axis=0)


def _into_symmetric_form(values: Array, root: Array, scales: Array) -> Array:
    return values / scales * root


def _out_of_symmetric_form(block: Array, root: Array, scales: Array) -> Array:
    return block * scales / np.where(root > 0, root, np.nan)


def _last_step(image: Array, v: Array, scales: Array, given: Array, constant: float) -> Array:
    return image * v * scales + constant * given
