"""What dmapdist records in the root of a Zarr store that it writes."""

import json
from typing import Any

ROOT = "zarr.json"
IDENTITY = "dmapdist_id"
"""Differs between any two stores, so that a reader can tell when its own was replaced."""
MEMBERS = "dmapdist_members"
"""The names of the arrays that dmapdist wrote, joined by slashes. The first release recorded neither."""


def metadata(content: bytes | None) -> dict[str, Any]:
    """A ``zarr.json``, with its ``attributes``. Anything else has none."""
    try:
        return {"attributes": {}, **json.loads(content or b"{}")}
    except (TypeError, ValueError):
        return {"attributes": {}}


def members(attributes: dict[str, Any]) -> list[str]:
    return attributes[MEMBERS].split("/") if MEMBERS in attributes else []
