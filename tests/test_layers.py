"""The package keeps its shape."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import dmapdist

LAYERS = [
    "native", "solvers", "storage", "inputs", "results", "runtime", "operators", "kernels", "fit", "reopened",
    "analysis", "interfaces", "jobs", "cli",
]  # fmt: skip
PACKAGE = Path(dmapdist.__file__).parent


def imports(path):
    """But for those that only a type checker makes."""
    body = ast.parse(path.read_text(encoding="utf-8")).body
    run = [part for part in body if not (isinstance(part, ast.If) and ast.unparse(part.test) == "TYPE_CHECKING")]
    for node in ast.walk(ast.Module(run, [])):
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


def test_no_circle_of_imports():
    modules = {path.relative_to(PACKAGE.parent).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}
    modules = {name[:-1] if name[-1] == "__init__" else name: path for name, path in modules.items()}
    graph = {name: {tuple(other) for other in imports(path)} & set(modules) for name, path in modules.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(modules)


def test_no_folder_is_crowded():
    for folder in {path.parent for path in PACKAGE.rglob("*.py")}:
        assert len(list(folder.glob("[!_]*.py"))) <= 16, folder


def test_only_kernels_and_their_choice_ask_which_kernel_it_is():
    names = re.compile(r"^(gaussian|adaptive|variable|radial|precomputed)$")
    for path in PACKAGE.rglob("*.py"):
        if path.is_relative_to(PACKAGE / "kernels") or path == PACKAGE / "fit/choice/automatic.py":
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
                assert not re.search(r"\wKernel\b", ast.unparse(node.args[1])), path
            if isinstance(node, ast.Compare | ast.Match) and "kernel" in ast.unparse(node).lower():
                texts = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
                assert not any(names.match(str(text)) for text in texts), path
