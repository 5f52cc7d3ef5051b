"""Functions of the whole operator, not only of the modes that a result keeps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array, Rows
from dmapdist.checks import check_time, check_whole
from dmapdist.errors import SettingsError
from dmapdist.progress import stage
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.chains.chain import deliver, open_chain
from dmapdist.reopened.chains.spectral import Spectral
from dmapdist.reopened.fitted import Fitted, Result, Values
from dmapdist.reopened.new_points import describe, value_columns
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Table, split_columns
from dmapdist.solvers.functions import Scalar

_MOST_COLUMNS = 256


def evolve(
    result: Result,
    values: Any,
    t: float | None = None,
    *,
    steps: int | None = None,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """P^(t/ε) applied to values: their expectation after the diffusion has run for a time ``t``.

    ``values`` has a row per sample. It may have thousands of columns, be sparse or lazy, and keeps its labels.
    Give ``steps`` instead of ``t`` for whole steps of P. That is the only form for kernels that have no ε.
    """
    fitted = Fitted.of(result, resources)
    if (t is None) == (steps is None):
        raise SettingsError("Give either t or steps.")
    if t is None:
        function = partial(_power, check_whole("steps", steps, 0))
    else:
        generator = fitted.kernel.generator(fitted.epsilon, "Give whole steps= instead of t.")
        function = partial(_of_generator, partial(_heat, check_time(t)), generator)
    given = fitted.values(values, "values")

    def work(session: Session) -> xr.DataArray:
        return _apply(session, Spectral.of(fitted, function), given, *describe(given, "evolved"), exact=False)

    return in_session(work, fitted, client, resources, output, overwrite, given.width)


def apply_function(
    result: Result,
    f: Callable[[Array], Array],
    values: Any,
    *,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """f(L) applied to values, where L = ln(P)/ε is the generator.

    ``f`` maps an array of L's eigenvalues, which are minus the rates, to real numbers: ``np.exp`` is
    ``evolve`` to t = 1, and ``lambda x: 1 / (1 - x)`` is a resolvent. Modes with μ < 1e-10 count as μ = 1e-10.
    """
    fitted = Fitted.of(result, resources)
    generator = fitted.kernel.generator(fitted.epsilon, "Use evolve with steps=.")
    if not callable(f):
        raise SettingsError(f"f must be a function of an array of eigenvalues, not {f!r}.")
    function = partial(_of_generator, f, generator)
    spectral, given = Spectral.of(fitted, function), fitted.values(values, "values")
    sizes = np.abs(function(np.array([0, 1, *fitted.eigenvalues])))
    name, spec = describe(given, "filtered")

    def work(session: Session) -> xr.DataArray:
        return _apply(session, spectral, given, name, spec._replace(units="unknown"), sizes[0] > 3 * sizes[1:].max())

    return in_session(work, fitted, client, resources, output, overwrite, given.width)


def _apply(session: Session, spectral: Spectral, given: Values, name: str, spec: Spec, exact: bool) -> xr.DataArray:
    columns_of, chain = value_columns(session, given), open_chain(session, exact)
    batches = split_columns(given.width, min(chain.most_columns, _MOST_COLUMNS))
    pieces = session.pieces(batches[0].stop)
    answer = session.answer(session.fitted.samples, pieces, {name: spec}, batches[0].stop)
    # Far samples without weight take the last step of a series exactly. Otherwise they are interpolated.
    has_last_step = spectral.series is not None and session.fitted.gaussian
    constant, earlier = spectral.before_last_step() if has_last_step else (0.0, None)
    with stage("apply") as progress:
        for columns in batches:
            values, width = columns_of(columns), columns.stop - columns.start
            applied, before = (
                chain.apply(spectral, values, width),
                earlier and partial(chain.apply, earlier, values, width),
            )
            deliver(session, answer, pieces, applied, columns, partial(_rows, name, constant, values), before)
            session.discard(applied)
            progress.advance(columns.stop / given.width)
    return answer.finish(given.labels, {})[name]


def _rows(name: str, constant: float, given: Table, piece: slice, values: Array, patched: Array) -> Rows:
    return {name: values + constant * patched[:, None] * given[piece] if patched.any() else values}


def _power(steps: int, eigenvalues: Array) -> Array:
    return np.clip(eigenvalues, -1, 1) ** float(steps)


def _heat(t: float, exponents: Array) -> Array:
    return np.exp(t * exponents)


def _of_generator(function: Scalar, generator: Scalar, eigenvalues: Array) -> Array:
    exponents = generator(eigenvalues)
    with np.errstate(all="ignore"):
        values = np.asarray(function(exponents))
    if values.shape not in (exponents.shape, ()) or values.dtype.kind not in "biuf":
        raise SettingsError("f must map an array of eigenvalues to an array of as many real numbers.")
    values = np.broadcast_to(values, exponents.shape).astype(np.float64)
    if not np.isfinite(values).all():
        raise SettingsError(
            f"f is not finite at {exponents[~np.isfinite(values)][0]:.3g}. It must be on all of L's spectrum: "
            "0, for constants, and negative numbers."
        )
    return values
