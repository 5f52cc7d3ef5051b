"""One whole fit by a named tool, as a process of its own: ``NAME POINTS.npy OUT.npz SETTINGS_JSON``.

It imports only NumPy and the tool, so that it also runs in datafold's environment. A small fit comes first,
so compilation is not timed.
"""

import json
import sys
import time

import numpy as np


def dmapdist_fit(points, n_modes, **settings):
    import dmapdist

    result = dmapdist.diffusion_map(points, n_modes=n_modes, **settings)
    found = {
        "vectors": result.eigenvector.values,
        "rates": result.rate.values,
        "residual": result.residual.values.max(),
    }
    found["how"] = f"{result.attrs['kernel']}/{result.attrs['method']}"
    return lambda: found | ({"neighbors": result.neighbor.values} if "neighbor" in result else {})


def scanpy_fit(points, n_modes):
    import anndata
    import scanpy

    scanpy.settings.n_jobs = 2
    cells = anndata.AnnData(points)
    # Below 8,192 samples scanpy would search exactly, and the warm-up would compile nothing.
    scanpy.pp.neighbors(cells, use_rep="X", transformer="pynndescent" if 2000 < len(points) < 8192 else None)
    scanpy.tl.diffmap(cells, n_comps=n_modes + 1)

    def describe():
        graph = scanpy.Neighbors(cells)
        graph.compute_transitions()
        symmetric, vectors = graph.transitions_sym.astype(float), cells.obsm["X_diffmap"][:, 1:].astype(float)
        residual = np.linalg.norm(symmetric @ vectors - vectors * cells.uns["diffmap_evals"][1:], axis=0).max()
        distances = cells.obsp["distances"]
        columns = np.diff(distances.indptr).min()
        neighbors = distances.indices[distances.indptr[:-1, None] + np.arange(columns)]
        return {"vectors": vectors, "residual": residual, "neighbors": neighbors}

    return describe


def sklearn_fit(points, n_modes, solver=None):
    from scipy.sparse.csgraph import laplacian
    from sklearn.manifold import SpectralEmbedding

    model = SpectralEmbedding(n_modes, n_neighbors=15, eigen_solver=solver, random_state=0, n_jobs=2).fit(points)

    def describe():
        matrix, roots = laplacian(model.affinity_matrix_, normed=True, return_diag=True)
        vectors = model.embedding_ * roots[:, None]
        vectors /= np.linalg.norm(vectors, axis=0)
        images = matrix @ vectors
        residual = np.linalg.norm(images - vectors * (vectors * images).sum(axis=0), axis=0).max()
        return {"vectors": model.embedding_, "residual": residual}

    return describe


def sklearn_amg_fit(points, n_modes):
    return sklearn_fit(points, n_modes, "amg")


def pydiffmap_fit(points, n_modes):
    from pydiffmap.diffusion_map import DiffusionMap

    model = DiffusionMap.from_sklearn(n_evecs=n_modes, epsilon="bgh").fit(points)
    return lambda: {"vectors": model.evecs}


def datafold_fit(points, n_modes):
    from datafold.dynfold import DiffusionMaps
    from datafold.pcfold import GaussianKernel, PCManifold

    cloud = PCManifold(points.astype(float))
    cloud.optimize_parameters(random_state=0)
    kernel = GaussianKernel(cloud.kernel.epsilon, distance={"cut_off": cloud.cut_off})
    model = DiffusionMaps(kernel, n_eigenpairs=n_modes + 1).fit(np.asarray(cloud))
    return lambda: {"vectors": model.eigenvectors_[:, 1:]}


def roseland_fit(points, n_modes, epsilon, landmarks):
    from datafold.dynfold import Roseland
    from datafold.pcfold import GaussianKernel

    kernel = GaussianKernel(epsilon / 2, distance={"cut_off": 4 * epsilon**0.5})
    chosen = points[: min(landmarks, len(points) // 2)].astype(float)
    model = Roseland(kernel, n_svdtriplet=n_modes + 1, landmarks=chosen).fit(points.astype(float))
    return lambda: {"vectors": model.svdvec_left_[:, 1:]}


def nystrom_fit(points, n_modes, epsilon, landmarks):
    """dask-ml gives its embedding only to the clusterer that it is handed."""
    import dask.array
    from dask_ml.cluster import SpectralClustering
    from sklearn.base import BaseEstimator

    class Catch(BaseEstimator):
        def fit(self, embedding):
            self.embedding, self.labels_ = np.asarray(embedding), None

    catch = Catch()
    settings = {"gamma": 0.5 / epsilon, "n_components": min(landmarks, len(points) // 2), "random_state": 0}
    SpectralClustering(n_modes + 1, assign_labels=catch, **settings).fit(dask.array.from_array(points, (20_000, -1)))
    return lambda: {"vectors": catch.embedding}


def main():
    name, source, output, settings = sys.argv[1:]
    fit, points, settings = globals()[f"{name}_fit"], np.load(source), json.loads(settings)
    warm_up = settings.pop("warm_up", {})
    for rows in (3000, 30_000) if name == "dmapdist" else (3000,):
        fit(points[:: max(len(points) // rows, 1)].copy(), **settings | warm_up)
    print("started", flush=True)
    start = time.perf_counter()
    describe = fit(points, **settings)
    seconds = time.perf_counter() - start
    print("finished", flush=True)
    np.savez(output, seconds=seconds, **describe())


if __name__ == "__main__":
    main()
