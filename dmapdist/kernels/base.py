"""What every kernel must say about itself. Nothing outside this folder asks which kernel it has."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Self, TypeVar

import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import SettingsError
from dmapdist.inputs.prepare.metrics import DEFAULT_METRIC, metric_named
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.operators.formula import Formula
from dmapdist.operators.neighbor_steps import NeighborSteps
from dmapdist.operators.samples import Samples
from dmapdist.operators.sparse import Graph
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout
from dmapdist.runtime.tables import Stored, Table


@dataclass(frozen=True)
class Built:
    """A kernel's sparse matrix on some samples, and what it has learnt from them, for the result to store."""

    layout: Layout
    graph: Graph
    rows: Parts | None = None
    """Variables with a row per sample, as a dict for each partition."""
    variables: dict[str, Array] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    slowness: Parts | None = None
    """How many times ε each sample's step takes."""
    volumes: Parts | None = None
    """Of each sample's kernel, by which standard weights divide."""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """``metric`` names the distance: d² is 2(1 − cos θ) for ``"cosine"``, and 2(1 − r) for ``"correlation"``."""

    name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]] = ("sparse", "blocks")
    """Those that may be asked for. "blocks" asks for exact products, which those of a sparse matrix are."""
    has_epsilon: ClassVar[bool] = True
    """Otherwise rates are per step."""
    has_points: ClassVar[bool] = True
    searches: ClassVar[bool] = False
    """Finding its entries takes a search for neighbours."""
    takes_target: ClassVar[bool] = False
    leaves_choice: ClassVar[bool] = False
    """It stands for whichever kernel suits the data."""
    epsilon_share: ClassVar[float] = 1.0
    """Of the automatic ε of a Gaussian."""

    metric: str = DEFAULT_METRIC

    def __post_init__(self) -> None:
        metric_named(self.metric)

    # Before a fit

    def take_input(self, source: Any) -> tuple[Self, Any]:
        """The kernel, with any of the input that is its own, and the source of the points."""
        return self, source

    @property
    def own_input(self) -> Any:
        """What ``take_input`` took, for the fingerprint."""
        return None

    def completed(self, dimension: Callable[[], float]) -> Self:
        """With the settings that follow from the data's intrinsic dimension."""
        return self

    @property
    def default_alpha(self) -> float | None:
        return None

    def entries_per_sample(self, within: Callable[[float], float], tol: float) -> float:
        """For the plan. ``within`` gives the number of samples within so many times √ε of a typical one."""
        raise NotImplementedError

    # The operator, of a fit and of a reopened result alike

    def gaussian(self, epsilon: float, period: Array) -> Gaussian | None:
        """If the kernel is this one, tiles, grids and landmarks apply it, and ``build`` is not called."""
        return None

    def build(self, samples: Samples, epsilon: float) -> Built:
        """With the state in ``samples.stored`` or, failing that, with one that is learnt now."""
        raise NotImplementedError

    def gaps(self, solved: Array) -> Array:
        """1 − μ, from the eigenvalues of I − P over the slowness."""
        return solved

    # In a result

    @property
    def attributes(self) -> dict[str, Any]:
        """The settings that ``from_result`` reads back."""
        return {"kernel": self.name} | {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.repr}

    @classmethod
    def from_result(cls, result: xr.Dataset) -> Self:
        return cls(**{entry.name: result.attrs[entry.name] for entry in fields(cls) if entry.repr})

    def stored_input(self, result: xr.Dataset) -> Any:
        """From which some of a result's samples can be fitted again."""
        return result["points"].data

    def is_like(self, other: "Kernel") -> bool:
        """Whether an ε means the same to both."""
        return type(self) is type(other)

    def slowness(self, stored: Callable[[str], Stored], epsilon: float) -> Table | None:
        """As in ``Built``, in the order of the result's rows."""
        return None

    def generator(self, epsilon: float, remedy: str) -> Callable[[Array], Array]:
        """From eigenvalues of the chain to those of its generator L."""
        raise SettingsError(
            f"With the {self.name} kernel P may have negative eigenvalues, so it has no "
            f"logarithm and no fractional powers. {remedy}"
        )

    def require_new_points(self) -> None:
        """Refuse them, if the kernel has no entries for points that were not fitted."""

    def extension(self, samples: Callable[[], Samples], period: Array) -> Formula | NeighborSteps | None:
        """What links other points to the samples. None leaves that to a Gaussian of the same ε."""
        return None


Kind = TypeVar("Kind", bound=type[Kernel])
_KINDS: dict[str, type[Kernel]] = {}


def register(kind: Kind) -> Kind:
    """Make a kernel known to fits and results by its ``name``."""
    _KINDS[kind.name] = kind
    return kind


def as_kernel(kernel: Kernel | str) -> Kernel:
    if isinstance(kernel, Kernel):
        # By name, since a notebook's cell may define the class again.
        if type(kernel).__qualname__ not in {kind.__qualname__ for kind in _KINDS.values()}:
            raise SettingsError(f"The kernel class {type(kernel).__name__} is unknown. The kernels are: {_names()}.")
        return kernel
    try:
        return _KINDS[kernel]()
    except (KeyError, TypeError):
        raise SettingsError(f"kernel must be one of {_names(True)}, or a kernel object, not {kernel!r}.") from None


def stored_kernel(result: xr.Dataset) -> Kernel:
    if (name := result.attrs["kernel"]) not in _KINDS:
        raise SettingsError(f"The result's kernel {name!r} is unknown. Import the file that registers it.")
    return _KINDS[name].from_result(result)


def _names(plain: bool = False) -> str:
    """``plain`` leaves out the kernels that need arguments."""
    needy = {name for name, kind in _KINDS.items() if any(entry.default is MISSING for entry in fields(kind))}
    return ", ".join(sorted(set(_KINDS) - needy if plain else _KINDS))
