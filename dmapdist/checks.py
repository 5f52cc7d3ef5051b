"""Checks on arguments."""

import math
from numbers import Integral, Real
from typing import Any

from dmapdist.errors import SettingsError


def check(name: str, value: Any, valid: bool, expected: str) -> None:
    if not valid:
        raise SettingsError(f"{name} must be {expected}, not {value!r}.")


def is_number(value: Any, least: float = -math.inf, most: float = math.inf) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and least <= float(value) <= most


def is_positive(value: Any) -> bool:
    return is_number(value, 1e-200, 1e200)


def check_whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    span = f" from {least} to {most}" if most < math.inf else f", {least} or more"
    check(name, value, isinstance(value, Integral) and is_number(value, least, most), f"a whole number{span}")
    return int(value)


def check_time(t: Any) -> float:
    check("t", t, is_number(t, 0, 1e300), "a finite number, 0 or more")
    return float(t)
