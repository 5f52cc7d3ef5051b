"""The chain on the samples themselves, in partitions that stay on the workers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.tiling import TILE
from dmapdist.operators.absorbing import absorbing_correction
from dmapdist.operators.bypass import bypass, without
from dmapdist.operators.coarse import ever_wider_groups, model_memory, spans_of
from dmapdist.reopened.chains.spectral import Spectral
from dmapdist.reopened.session import Session
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.runner import Handle
from dmapdist.runtime.shuffle import Layout
from dmapdist.runtime.tables import Stored, Table
from dmapdist.solvers.graph_modes import SMALL_GAP
from dmapdist.solvers.linear import solve_absorbing
from dmapdist.solvers.space import Product


class SampleChain:
    """Works with the symmetric form S = diag(s) G diag(s), s = √(w u v)."""

    def __init__(
        self,
        session: Session,
        layout: Layout,
        product: Product,
        border: Callable[[Parts], tuple[Parts, Handle]],
        gaussian: Gaussian | None = None,
    ) -> None:
        self._session, self._layout, self._product, self._gaussian = session, layout, product, gaussian
        self._border = border
        self._space = space = layout.space
        self._mass = self.load(session.mass, 1)
        # Recomputing v from these very entries makes rows sum to 1 whatever their error.
        degree = product(self._mass)
        least = gaussian.floor * sum(space.collect(np.sum, self._mass)) * 10 / session.fitted.tol if gaussian else 0
        self._degree, self._least, self._v = degree, least, space.map(_reciprocal, degree, self._mass, least)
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
            self._lazy_step if self._pace else partial(self._step, self._product, self._s),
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
        session, space, is_free, given = self._session, self._space, self.load(free, 1), self.load(source, 1)
        product, mass, v, from_strays = self._product, self._mass, self._v, None
        if session.fitted.has_strays:
            strays = space.map(_free_strays, self.load(session.table("isolated"), 1), is_free)
            if sum(counts := space.collect(len, strays)):
                product = bypassed = bypass(space, product, self._border(strays), mass, strays)
                mass = space.map(without, mass, strays)
                v = space.map(_reciprocal, product(mass), mass, space.map(_none_at, strays, mass, self._least))
                gains = space.map(_at_strays, given, self._degree, strays, spans_of(counts), sum(counts))
                from_strays = partial(bypassed.plus_sources, parts=gains)
        arriving = product(space.map(np.multiply, given, mass))
        arriving = from_strays(arriving) if from_strays else arriving
        s = space.map(np.multiply, space.map(_root_of_product, mass, v), is_free)
        solution = solve_absorbing(
            space, partial(self._step, product, s), space.map(np.multiply, s, arriving),
            tol=session.fitted.tol, gap=gap, precondition=self._preconditioner(mass, is_free, gap),
        )  # fmt: skip
        image = space.map(np.add, product(space.map(np.multiply, solution, s)), arriving)
        return self._store(space.map(np.multiply, image, v), 1)

    def load(self, table: Table, width: int) -> Parts:
        return self._session.samples.load(self._layout, table, width)

    def _step(self, product: Product, s: Parts, block: Parts) -> Parts:
        return self._space.map(np.multiply, product(self._space.map(np.multiply, block, s)), s)

    def _lazy_step(self, block: Parts) -> Parts:
        """With a variable bandwidth, a wide sample moves only once in several steps."""
        paced = self._space.map(np.multiply, block, self._pace)
        return self._space.map(_lazy, block, paced, self._step(self._product, self._s, paced), self._pace)

    def _preconditioner(self, mass: Parts, is_free: Parts, gap: float) -> Product | None:
        space, count = self._space, self._session.fitted.count
        if self._gaussian is None or gap > SMALL_GAP or count < 1000:
            return None
        stationary = space.map(_stationary, self._root, mass, self._total)
        free = space.map(np.multiply, stationary, is_free)
        memory = model_memory(space.runner, count)
        for groups in ever_wider_groups(space, self._layout.tiles, stationary, self._gaussian.epsilon, TILE):
            if correct := absorbing_correction(space, groups, free, self._gaussian, memory):
                return correct
        return None

    def _store(self, block: Parts, width: int) -> Stored:
        return self._session.samples.store(self._layout, block, width)


def _lazy(block: Array, paced: Array, image: Array, pace: Array) -> Array:
    return block - pace * (paced - image)


def _reciprocal(degree: Array, mass: Array, least: Array | float) -> Array:
    """NaN at samples without weight that the product does not reach."""
    return 1 / np.where((mass > 0) | (degree > least), degree, np.nan)


def _root_of_product(mass: Array, other: Array) -> Array:
    return np.sqrt(np.where(mass > 0, mass * other, 0))


def _free_strays(isolated: Array, is_free: Array) -> Array:
    return np.flatnonzero(isolated * is_free)


def _none_at(strays: Array, mass: Array, least: float) -> Array:
    """The product reaches every stray, however light."""
    return without(np.full_like(mass, least), strays)


def _at_strays(source: Array, degree: Array, strays: Array, span: slice, count: int) -> Array:
    """This partition's part of Ku × source on all the strays."""
    part = np.zeros((count, 1))
    part[span] = (source * degree)[strays]
    return part


def _stationary(root: Array, mass: Array, total: float) -> Array:
    return root**2 * (mass > 0) / total


def _largest(block: Array) -> Array:
    return np.abs(block).max(axis=0)


def _into_symmetric_form(values: Array, root: Array, scales: Array) -> Array:
    return values / scales * root


def _out_of_symmetric_form(block: Array, root: Array, scales: Array) -> Array:
    return block * scales / np.where(root > 0, root, np.nan)


def _last_step(image: Array, v: Array, scales: Array, given: Array, constant: float) -> Array:
    return image * v * scales + constant * given
