"""From a molecule's trajectories to its metastable states, their populations and the rates between them.

python workflows/examples/molecular_dynamics.py run*.xtc --topology system.pdb --lag 10
python workflows/examples/molecular_dynamics.py COLVAR --columns phi psi --kt 2.494
"""

import argparse
import itertools

import matplotlib.pyplot as plt

import dmapdist
from dmapdist import plots

CORE = 0.99
"""A transition counts once the molecule is this surely in the new state. Wider cores would count recrossings too."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="DCD, XTC, TRR or COLVAR files, one per run")
    parser.add_argument("--topology", help="of trajectory files")
    parser.add_argument("--select", help="atoms (default: the solute's heavy atoms)")
    parser.add_argument("--features", default="distances", choices=["aligned", "distances", "dihedrals"])
    parser.add_argument("--components", type=int, default=2, help="slow combinations of the features to keep")
    parser.add_argument("--lag", type=int, help="in frames, for unbiased runs (default with --topology: 10)")
    parser.add_argument("--columns", nargs="+", help="two or more collective variables of COLVAR files")
    parser.add_argument("--kt", type=float, help="for a biased run, in the units of the bias")
    parser.add_argument("--states", type=int, default=3)
    parser.add_argument("--picture", default="molecular_dynamics.png")
    options = parser.parse_args()

    if options.topology:
        options.lag = options.lag or 10
        molecule = options.topology, options.select, options.features
        points = dmapdist.open_frames(options.files, *molecule, tica=options.components, tica_lag=options.lag)
    else:
        # The periods come from the header. With kt, the weights undo the bias, so the modes are the unbiased system's.
        points = dmapdist.open_points(options.files, columns=options.columns, kt=options.kt)
    result = dmapdist.diffusion_map(points, n_modes=max(options.states, 6), kernel="gaussian")

    states = dmapdist.cluster(result, options.states)
    typical = dmapdist.representatives(result, states).isel(rank=0)
    for state in typical["state"].values:
        file, frame = (typical[name].sel(state=state).item() for name in ("file", "frame"))
        weight, error = (states[name].values[state] for name in ("cluster_weight", "stderr"))
        print(f"state {state}, as in frame {frame} of file {file}: error {error:.4f}, population {weight:.4f}")
    if options.lag:
        print("the slowest mode follows", dmapdist.feature_importance(result).sel(mode=1).idxmax("feature").item())
        cores = (states["membership"] > CORE).transpose("cluster", ...)
        for source, sink in itertools.permutations(range(options.states), 2):
            rate = dmapdist.transition_rate(result, cores[source], cores[sink], lag=options.lag)
            time = f"{rate.passage_time:.4g} ± {rate.passage_time_stderr:.2g} {rate.passage_time.units}"
            print(f"passage from {source} to {sink}:", "unresolved" if rate.unresolved else time)

    figure, axes = plt.subplots(2, 2, figsize=(10, 8), layout="constrained")
    dmapdist.free_energy(result, list(result["feature"].values[:2])).T.plot(ax=axes[0, 0])
    plots.spectrum(result, ax=axes[0, 1])
    plots.mode(result, 1, ax=axes[1, 0])
    plots.mode(result, 2, ax=axes[1, 1])
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
