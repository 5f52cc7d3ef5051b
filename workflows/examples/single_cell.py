"""Diffusion components and pseudotime for the cells of an .h5ad file that has X_pca.

python workflows/examples/single_cell.py cells.h5ad --root AAACATACAACCAC-1 --color cell_type
"""

import argparse

import anndata
import matplotlib.pyplot as plt

import dmapdist
from dmapdist import plots


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--root", help="the name of the cell where pseudotime starts (default: an end of mode 1)")
    parser.add_argument("--color", help="a column of obs")
    parser.add_argument("--picture", default="single_cell.png")
    parser.add_argument("--save", help="write the cells with their modes and pseudotime to this .h5ad file")
    options = parser.parse_args()

    # Only X_pca and the names are read. Cells vary in density too much for one kernel width.
    points = dmapdist.open_points(options.file, labels=options.color)
    result = dmapdist.diffusion_map(points, kernel="adaptive")
    root = options.root or result.eigenvector.sel(mode=1).idxmin().item()
    pseudotime = dmapdist.pseudotime(result, root)
    print(f"{result.sizes['cell']:,} cells, from {root} to {pseudotime.idxmax().item()}")

    figure, axes = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
    plots.embedding(result, color=options.color, ax=axes[0])
    plots.embedding(result, color=pseudotime, ax=axes[1])
    figure.savefig(options.picture)
    if options.save:
        adata = dmapdist.to_anndata(result, anndata.read_h5ad(options.file))
        adata.obs["pseudotime"] = pseudotime.values
        adata.write_h5ad(options.save)


if __name__ == "__main__":
    main()
