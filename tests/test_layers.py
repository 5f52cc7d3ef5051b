"""Imports go one way."""

import ast
from pathlib import Path

import pytest

import dmapdist

LAYERS = [
    "native", "solvers", "storage", "inputs", "results", "runtime", "operators", "kernels", "fit", "reopened",
    "analysis", "interfaces", "jobs", "cli",
]  # fmt: skip
PACKAGE = Path(dmapdist.__file__).parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield node.module.split(".")
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_from_below(layer):
    above = set(LAYERS[LAYERS.index(layer) + 1 :])
    banned = {"dask", "distributed", "zarr", "xarray", "fsspec"} if layer in ("native", "solvers") else set()
    for path in (PACKAGE / layer).rglob("*.py"):
        for name in imports(path):
            assert name[0] not in banned, path
            assert name[0] != "dmapdist" or not above & set(name[1:2]), path
