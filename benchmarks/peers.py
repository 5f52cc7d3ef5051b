"""Run a tool in a fresh process, with a time limit, and watch its memory."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import folder, peak_memory


def run_tool(name: str, points: np.ndarray, limit: float = 3600, **settings: Any) -> dict[str, Any]:
    """What ``_fitters.py`` found, with ``seconds`` and ``gb``. If ``timed_out``, both are lower bounds."""
    python = sys.executable
    if name in ("datafold", "roseland"):
        python = os.environ.get("DMAPDIST_DATAFOLD_PYTHON", "")
        if not python:
            return {"seconds": float("nan"), "gb": float("nan"), "failed": "set DMAPDIST_DATAFOLD_PYTHON"}
    with folder() as place:
        np.save(place / "in.npy", points)
        command = [python, "-P", Path(__file__).with_name("_fitters.py"), name, place / "in.npy", place / "out.npz"]
        with subprocess.Popen(
            [*command, json.dumps(settings)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            errors: list[str] = []
            threading.Thread(target=lambda: errors.extend(process.stderr), daemon=True).start()
            _wait_for(process, "started")
            alarm = threading.Timer(limit, process.kill)
            with peak_memory() as peaks:
                alarm.start()
                finished = _wait_for(process, "finished")
            timed_out = alarm.finished.is_set()
            alarm.cancel()
        if timed_out:
            return {"seconds": float(limit), "gb": peaks.child, "timed_out": True}
        if not finished or process.returncode:
            return {"seconds": float("nan"), "gb": peaks.child, "failed": (errors or ["killed"])[-1].strip()}
        return {key: value[()] for key, value in np.load(place / "out.npz").items()} | {"gb": peaks.child}


def outcome(run: dict[str, Any]) -> dict[str, Any]:
    """The figures worth printing."""
    return {key: run[key] for key in ("how", "seconds", "gb", "residual", "timed_out", "failed") if key in run}


def subspace_error(vectors: np.ndarray, exact: np.ndarray) -> float:
    """The root mean square sine of the angles from each exact function to the span of the vectors."""
    basis, wanted = (np.linalg.qr(block - block.mean(axis=0, dtype=float))[0] for block in (vectors, exact))
    return float(np.sqrt(max(1 - np.square(basis.T @ wanted).sum() / wanted.shape[1], 0)))


def _wait_for(process: subprocess.Popen, word: str) -> bool:
    return any(line.strip() == word for line in process.stdout)
