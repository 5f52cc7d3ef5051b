"""numba's cache, on a copy of ``jit.py`` in a small package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dmapdist
from dmapdist.native import jit

HELPER = "from toy.jit import helper\n@helper\ndef step(x):\n    return x + {}\n"
LOOP = "from toy.jit import jit\nfrom toy.inner.steps import step\n@jit\ndef loop(x):\n    return step(x)\n"


@pytest.fixture
def toy(tmp_path):
    (tmp_path / "toy/inner").mkdir(parents=True)
    shutil.copy(jit.__file__, tmp_path / "toy")
    (tmp_path / "toy/inner/steps.py").write_text(HELPER.format(1))
    (tmp_path / "toy/loops.py").write_text(LOOP)
    return tmp_path / "toy"


def run(toy, **environment):
    """The loop's answer, and whether it came from the cache."""
    script = "from toy.loops import loop; print(loop(10), len(loop.stats.cache_hits))"
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | environment
    answer, hits = subprocess.check_output([sys.executable, "-Bc", script], cwd=toy.parent, env=environment).split()
    return int(answer), bool(int(hits))


def test_an_edit_to_a_helper_in_another_file_is_seen(toy):
    assert run(toy) == (11, False)
    assert run(toy) == (11, True)
    (toy / "inner/steps.py").write_text(HELPER.format(2))
    assert run(toy) == (12, False)
    assert run(toy) == (12, True)


def test_no_cache_folder_need_be_writable(toy):
    # Unlike a permission, a file in the way stops root too.
    (blocked := toy / "__pycache__").touch()
    assert run(toy, XDG_CACHE_HOME=str(blocked), HOME=str(blocked)) == (11, False)


def test_compiled_code_lives_where_edits_are_watched():
    package = Path(dmapdist.__file__).parent
    for path in package.rglob("*.py"):
        if not path.is_relative_to(package / "native"):
            assert "dmapdist.native.jit" not in path.read_text(encoding="utf-8"), path
