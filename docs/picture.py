"""Draw picture.png, the README's picture, from generated points."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import dmapdist
from dmapdist import plots

random = np.random.default_rng(0)
angle = 3 * np.pi * np.sqrt(random.uniform(0.1, 2, 200_000))
radius = angle + random.uniform(-1.3, 1.3, len(angle))
spiral = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])
result = dmapdist.diffusion_map(spiral, n_modes=8, epsilon=0.2)

figure, axes = plt.subplots(1, 3, figsize=(10.5, 2.9), layout="constrained")
plots.mode(result, 1, ax=axes[0])
plots.mode(result, 6, ax=axes[1])
plots.spectrum(result, ax=axes[2])
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90, metadata={"Software": None})
