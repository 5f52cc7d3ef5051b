"""The diffusion map as a scikit-learn transformer."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from dmapdist.analysis.geometry.interpolation import transform
from dmapdist.arrays import Array
from dmapdist.extras import require
from dmapdist.fit.diffusion_map import diffusion_map
from dmapdist.fit.settings import Period
from dmapdist.resources import Resources

require("sklearn", "sklearn", "DiffusionMap")

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin  # noqa: E402
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data  # noqa: E402

_FLOATS = (np.float64, np.float32)


class DiffusionMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The leading modes φ of the diffusion operator, as new features. A pandas frame gives a frame with its index.

    ``n_components`` and ``random_state`` are the ``n_modes`` and ``seed`` of ``diffusion_map``, which describes
    the other parameters. The data must fit in memory.

    Attributes
    ----------
    result_ : xarray.Dataset
        The whole result, for the functions of this package.
    embedding_ : ndarray of shape (n_samples, n_components)
    eigenvalues_, rates_ : ndarray of shape (n_components,)
    epsilon_ : float
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        epsilon: float | str = "auto",
        alpha: float | None = None,
        period: Period = None,
        kernel: Any = "auto",
        method: str = "auto",
        tol: float = 1e-4,
        min_cluster_size: int | None = None,
        random_state: Any = 0,
        resources: Resources | None = None,
    ) -> None:
        self.n_components = n_components
        self.epsilon = epsilon
        self.alpha = alpha
        self.period = period
        self.kernel = kernel
        self.method = method
        self.tol = tol
        self.min_cluster_size = min_cluster_size
        self.random_state = random_state
        self.resources = resources

    def fit(self, X: Any, y: Any = None) -> "DiffusionMap":
        settings = self.get_params(deep=False)
        count, state = settings.pop("n_components"), settings.pop("random_state")
        seed = int(state) if isinstance(state, Integral) else check_random_state(state).randint(2**31 - 1)
        points = validate_data(self, X, dtype=_FLOATS, ensure_min_samples=2)
        self.result_ = diffusion_map(points, n_modes=count, seed=seed, **settings)
        self.embedding_ = self.result_["eigenvector"].values
        self.eigenvalues_, self.rates_ = self.result_["eigenvalue"].values, self.result_["rate"].values
        self.epsilon_ = self.result_.attrs["epsilon"]
        self._n_features_out = count
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        return self._like_input(self.fit(X).embedding_.copy(), X)

    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        points = validate_data(self, X, dtype=_FLOATS, reset=False)
        return self._like_input(transform(self.result_, points, resources=self.resources)["eigenvector"].values, X)

    def _like_input(self, modes: Array, X: Any) -> Any:
        return pd.DataFrame(modes, X.index, self.get_feature_names_out()) if isinstance(X, pd.DataFrame) else modes
