"""Run the main job on points from the unit sphere, and print its rates beside the known ones."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import zarr
from scipy.special import ive

import dmapdist

SAMPLES, EPSILON = 200_000, 0.003
DEGREES = np.array([1, 1, 1, 2, 2, 2, 2, 2])


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dmapdist").setLevel(logging.INFO)
    points = np.random.default_rng(0).normal(size=(SAMPLES, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    known = -np.log(ive(DEGREES + 0.5, 1 / EPSILON) / ive(0.5, 1 / EPSILON)) / EPSILON

    print(f"{SAMPLES:,} random points on the unit sphere. The first run also compiles the kernels.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "sphere.zarr"), Path(folder, "modes.zarr")
        zarr.create_array(source, data=points, chunks=(50_000, 3))
        rates = dmapdist.diffusion_map(source, n_modes=len(DEGREES), epsilon=EPSILON, output=output).rate.values
    print("\nmode    rate   known  difference (sampling noise)")
    for mode, (rate, exact) in enumerate(zip(rates, known, strict=True), 1):
        print(f"{mode:4}  {rate:.4f}  {exact:.4f}  {rate / exact - 1:+.2%}")


if __name__ == "__main__":
    main()
