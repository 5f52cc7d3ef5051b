"""The one place that sets numba's options. All compiled code lives in this folder."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# Sums may be reordered so that they vectorise; NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
# By content, so that a cache outlives the copying of an image. An editor's hidden files are no sources.
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("[!.]*.py"))))).digest()


def jit(function: Callable[..., Any]) -> Any:
    """Compile a serial function that releases the GIL. Dask supplies the threads."""
    try:
        compiled: Any = numba.njit(cache=True, **_OPTIONS)(function)
        # numba watches only the function's own file, and would miss an edit to a helper or constant in another.
        index = compiled._cache._cache_file
        index._source_stamp = (index._source_stamp, _SOURCES)
    except (RuntimeError, AttributeError):  # no writable cache folder, or compiling is switched off
        return numba.njit(**_OPTIONS)(function)
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls, which saves building its Python wrapper."""
    options: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(**options)(function)
