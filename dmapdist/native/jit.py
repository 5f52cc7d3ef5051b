"""The one place that sets numba's options.

numba's cache misses edits to a callee in another file. After editing a ``helper`` that another file
imports, delete the ``__pycache__`` folders.
"""

from collections.abc import Callable
from typing import Any

import numba

# Sums may be reordered so that they vectorise; NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}


def jit(function: Callable[..., Any]) -> Any:
    """Compile a serial function that releases the GIL. Dask supplies the threads."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no writable cache folder
        return numba.njit(**_OPTIONS)(function)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls, which saves building its Python wrapper."""
    options: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(**options)(function)
