"""Metastable states and the free energy of a molecule, from PLUMED COLVAR files.

python workflows/examples/molecular_dynamics.py COLVAR --columns phi psi --kt 2.494
"""

import argparse

import matplotlib.pyplot as plt

import dmapdist
from dmapdist import plots


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="one per run")
    parser.add_argument("--columns", nargs="+", required=True, help="two or more collective variables")
    parser.add_argument("--kt", type=float, help="for a biased run, in the units of the bias")
    parser.add_argument("--states", type=int, default=3)
    parser.add_argument("--picture", default="molecular_dynamics.png")
    options = parser.parse_args()

    # The periods come from the header. With kt, the weights undo the bias, so the modes are the unbiased system's.
    points = dmapdist.open_points(options.files, columns=options.columns, kt=options.kt)
    result = dmapdist.diffusion_map(points, n_modes=max(options.states, 6), kernel="gaussian")
    states = dmapdist.cluster(result, options.states)["label"]
    for state in range(options.states):
        print(f"state {state}: population {float(result.stationary.where(states == state).sum()):.4f}")

    figure, axes = plt.subplots(2, 2, figsize=(10, 8), layout="constrained")
    dmapdist.free_energy(result, options.columns[:2]).T.plot(ax=axes[0, 0])
    plots.spectrum(result, ax=axes[0, 1])
    plots.mode(result, 1, ax=axes[1, 0])
    plots.mode(result, 2, ax=axes[1, 1])
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
