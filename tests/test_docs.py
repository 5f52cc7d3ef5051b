"""The code in the manual and the worked examples runs."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from user_files import POPULATIONS, WRITERS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_page_runs(page):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for name, write in WRITERS.items():
        if f'"{name}"' in text:
            write(name)
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback point at the page's own line.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec"), namespace)


def test_links_lead_somewhere():
    targets = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))]
    assert [(page.name, link) for page, link in targets if not (page.parent / link).exists()] == []


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, file, *options):
        WRITERS[file](file)
        monkeypatch.setattr(sys, "argv", [name, file, *options])
        runpy.run_path(str(ROOT / "workflows" / "examples" / f"{name}.py"), run_name="__main__")
        assert plt.imread(f"{name}.png").std() > 0.05
        return capsys.readouterr().out

    return run


def test_molecular_dynamics(example):
    printed = example("molecular_dynamics", "COLVAR", "--columns", "phi", "psi", "--kt", "2.494")
    np.testing.assert_allclose([float(line.split()[-1]) for line in printed.splitlines()], POPULATIONS, atol=0.01)
