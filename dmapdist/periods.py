"""Periods as people type them, on the command line and in job files."""

import math


def period(text: str) -> float | None:
    if text.lower() == "none":
        return None
    return float(text[:-2] or 1) * math.pi if text.endswith("pi") else float(text)
