"""Libraries that only some users need."""

from importlib import import_module
from typing import Any

from dmapdist.errors import DmapError


class MissingExtraError(DmapError, ImportError):
    """An optional library is not installed."""

    exit_code = 2


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]}. Install it with: pip install 'dmapdist[{extra}]'"
        ) from error
