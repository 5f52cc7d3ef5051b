"""Points from the raw counts of single cells."""

from typing import Any

from dmapdist.checks import check_whole
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.counts import COMPONENTS, TOP_GENES
from dmapdist.inputs.sources import open_points

_EVERY_GENE = 2**31 - 1


def open_counts(
    source: Any,
    *,
    layer: str | None = None,
    n_top_genes: int | None = TOP_GENES,
    pca: int = COMPONENTS,
    target_sum: float | None = None,
    **options: Any,
) -> Points:
    """The principal components of log(1 + counts at equal depth), over the most variable genes.

    They are those of scanpy's ``normalize_total``, ``log1p``, ``highly_variable_genes`` and ``pca``, from four
    passes over the matrix, which is never made dense. A fit stores all this, so ``transform`` takes raw counts too.

    Parameters
    ----------
    source
        An AnnData, in memory, ``.h5ad`` or Zarr; a 10x ``.h5`` file or folder with a ``matrix.mtx``; a SciPy matrix
        or other table of cells by genes; or a list of those.
    layer
        The AnnData's layer that holds the counts, or ``"raw"``. By default ``X``.
    n_top_genes
        How many genes to keep, by Seurat's dispersion. None keeps all.
    pca
        How many components to keep.
    target_sum
        The depth to which cells are scaled. By default the median.
    options
        Those of ``open_points``, such as ``labels`` for columns of ``obs``, and ``standardize`` to scale the genes.
    """
    genes = _EVERY_GENE if n_top_genes is None else n_top_genes
    check_whole("pca", pca, 1)
    return open_points(source, counts=True, layer=layer, n_top_genes=genes, pca=pca, target_sum=target_sum, **options)
