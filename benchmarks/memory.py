"""The plan's memory beside the measured peak of the same command, each in a fresh process on threads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import zarr

from benchmarks.harness import folder, report

# The samples, their features and type, the rows in a chunk, and the command's options.
CASES = {
    "pca, one chunk": (150_000, 500, "f4", 150_000, "--pca 2"),
    "pca, one chunk, limited": (150_000, 500, "f4", 150_000, "--pca 2 --memory-limit 900MB"),
    "pca": (150_000, 500, "f4", 5_000, "--pca 2"),
    "pca, many features": (8_000, 1_400, "f8", 500, "--pca 2"),
    "grid, one chunk": (10_000_000, 2, "f8", 10_000_000, "--method grid --epsilon 0.003"),
    "grid": (3_000_000, 2, "f8", 100_000, "--method grid --epsilon 0.003 --n-modes 30"),
    "grid, limited": (3_000_000, 2, "f8", 100_000, "--method grid --epsilon 0.003 --memory-limit 600MB"),
    "blocks": (40_000, 20, "f4", 10_000, "--method blocks --epsilon 0.002"),
    "blocks, limited": (40_000, 20, "f4", 10_000, "--method blocks --epsilon 0.002 --memory-limit 200MB"),
    "landmarks": (40_000, 20, "f4", 10_000, "--method landmarks --epsilon 0.01"),
    "adaptive": (150_000, 50, "f4", 150_000, "--kernel adaptive"),
    "adaptive, limited": (150_000, 50, "f4", 150_000, "--kernel adaptive --memory-limit 420MB"),
    "delays": (100_000, 10, "f8", 100_000, "--delays 20 --kernel adaptive --time 1"),
    "wide": (1_500, 30_000, "f4", 100, "--epsilon 0.02"),
}


def bench_plans() -> None:
    """CASES="grid;pca" chooses by the start of their names."""
    for name, (count, features, dtype, chunk_rows, options) in CASES.items():
        if not name.startswith(tuple(os.environ.get("CASES", "").split(";"))):
            continue
        with folder() as home:
            zarr.create_array(home / "in.zarr", data=_sheet(count, features, dtype), chunks=(chunk_rows, features))
            plan, _ = _command("plan", home, options)
            summary, peak = _command("run", home, options)
        report(
            case=repr(name), outcome=summary.get("method") or summary["error"],
            planned_mb=round(plan.get("memory_bytes", 0) / 1e6), peak_mb=round(peak / 1e6),
        )  # fmt: skip


def _sheet(count: int, features: int, dtype: str) -> np.ndarray:
    """A rectangle, turned into this many features and in the order of a slow walk."""
    steps = np.random.default_rng(0).normal(size=(count, 2)) * 0.05
    flat = (np.abs(np.cumsum(steps, axis=0) % 2 - 1) * [1.5, 1]).astype(dtype)
    return flat @ np.linalg.qr(np.random.default_rng(1).normal(size=(features, 2)))[0].T.astype(dtype)


def _command(name: str, home: Path, options: str) -> tuple[dict, int]:
    # The kernel's own record of a child's peak starts from its parent's size, so the child reports one afresh.
    script = (
        "import sys; from dmapdist.cli import main; main(sys.argv[1:]);"
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    arguments = [name, home / "in.zarr", home / "out.zarr", "--json", "--quiet", *options.split()]
    printed = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    summary, kilobytes = printed.stdout.splitlines()
    return json.loads(summary), 1024 * int(kilobytes)
