"""What ``dmapdist compile`` covers."""

import subprocess
import sys

SCRIPT = """
import gc
import numpy as np
import dmapdist
from dmapdist.cli import main
from dmapdist.fit.choice import costs

def compiled():
    loops = [item for item in gc.get_objects() if type(item).__name__ == "CPUDispatcher"]
    return {(loop.py_func.__name__, types) for loop in loops for types in loop.signatures}

assert main(["compile"]) == 0
before = compiled()
costs.count_partitions = lambda *_: 2
points = np.random.default_rng(1).normal(size=(5000, 3))
points /= np.linalg.norm(points, axis=1, keepdims=True)
for settings in {"method": "blocks"}, {"method": "grid"}, {"method": "landmarks"}, {"kernel": "adaptive"}:
    dmapdist.diffusion_map(points.astype("f4"), n_modes=3, **settings)
assert len(before) > 20 and compiled() == before, compiled() - before
"""


def test_later_fits_need_no_other_loops():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
