"""From raw counts to pseudotime, terminal states and fates.

python workflows/examples/single_cell.py counts.h5ad --labels cell_type --root stem
"""

import argparse

import matplotlib.pyplot as plt

import dmapdist
from dmapdist import plots


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", help="an .h5ad file, an AnnData Zarr store, or 10x's .h5 file or folder")
    parser.add_argument("--root", required=True, help="where development starts: a cell's name, or one of the labels")
    parser.add_argument("--labels", help="a column of obs with the cell types, which then name the fates")
    parser.add_argument("--layer", help="the layer with the raw counts (default: X)")
    parser.add_argument("--picture", default="single_cell.png")
    parser.add_argument("--save", help="write each cell's pseudotime and fates to this CSV file")
    options = parser.parse_args()

    # Cells vary in density too much for one kernel width.
    counts = dmapdist.open_counts(options.counts, layer=options.layer, labels=options.labels)
    result = dmapdist.diffusion_map(counts, kernel="adaptive")
    is_type = options.labels and (result[options.labels] == options.root).any()
    root = result[options.labels] == options.root if is_type else options.root
    ends = dmapdist.terminal_states(result, root, labels=options.labels)
    fates = dmapdist.fates(result, ends)
    for name, share in fates.probability.mean("cell").to_series().items():
        print(f"{name}: {share:.1%} of the cells' prospects")

    panels = {"cells": options.labels, "pseudotime": ends.pseudotime, "undecided": fates.entropy}
    panels |= {f"fate: {name}": fates.probability.sel(fate=name) for name in ends}
    rows = -(-len(panels) // 3)
    figure = plt.figure(figsize=(15, 4 * rows), layout="constrained")
    for number, (title, color) in enumerate(panels.items(), 1):
        ax = plots.embedding(result, color=color, ax=figure.add_subplot(rows, 3, number))
        ax.set_title(title, parse_math=False)
    figure.savefig(options.picture)
    if options.save:
        table = fates.probability.to_pandas().add_prefix("fate ")
        table.assign(pseudotime=ends.pseudotime, entropy=fates.entropy).to_csv(options.save)


if __name__ == "__main__":
    main()
