"""What a step of preparation is. Each subclass in a module of this package is one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

import xarray as xr

from dmapdist.arrays import Array
from dmapdist.inputs.options import Option, as_stored, declared_in
from dmapdist.inputs.prepare.moments import Run

if TYPE_CHECKING:
    from dmapdist.inputs.points import Points

SCALING = 50
"""The place of ``standardize``, ``feature_weights`` and ``pca`` among the steps. Delays come after all of them."""


@dataclass(frozen=True)
class Step:
    """A result stores ``given`` and ``learnt``, from which the step is made again for new data."""

    given: dict[str, Any] = field(default_factory=dict)
    """The values of its options, as JSON can hold them."""
    learnt: dict[str, Array] = field(default_factory=dict)

    NAME: ClassVar[str]
    """Under which results store it."""
    ORDER: ClassVar[int]
    OPTIONS: ClassVar[tuple[Option, ...]] = ()
    """Any of these switches it on. A format may also put it in its points' ``recipe.steps``."""
    PCA: ClassVar[int | None] = None
    """How many components are kept after it, unless ``pca`` is given."""
    TAKES_GAPS: ClassVar[bool] = False
    """Missing values reach it as NaN, instead of being refused."""
    MATCHES: ClassVar[bool] = False
    """It gets new data's features as they come, and finds its own by ``feature_labels["feature"]``."""

    def select(self, array: xr.DataArray, sample_dim: str, new_data: bool) -> xr.DataArray:
        """The part of a labelled array to read, before its cells become features."""
        return array

    def check_axes(self, names: set[str]) -> None:
        """Refuse a selection by a name that is not among the dimensions and coordinates of any array that was read."""

    def check(self, points: "Points") -> None:
        """Refuse what cannot work, before any pass. These are the points before every step."""

    def learn(self, points: "Points", run: Run) -> dict[str, Array]:
        """What ``apply`` needs, from passes over the points as the earlier steps left them."""
        return {}

    def apply(self, points: "Points", run: Run) -> "Points":
        """For the fit's points and for new ones alike."""
        return points

    def undo(self, values: Array, differences: bool) -> Array:
        """Rows of its output as rows of its input. Differences of points take no offset."""
        return values


@cache
def step_kinds() -> dict[str, type[Step]]:
    found = {item for item in declared_in(__package__) if isinstance(item, type) and issubclass(item, Step)}
    return {kind.NAME: kind for kind in sorted(found - {Step}, key=lambda kind: (kind.ORDER, kind.NAME))}


def asked_steps(options: Mapping[str, Any], brought: tuple[Step, ...] = ()) -> tuple[Step, ...]:
    """In their order: those that the options switch on, and those that a format ``brought``."""
    steps, defaults = [], {step.NAME: step.given for step in brought}
    for name, kind in step_kinds().items():
        own = [option.name for option in kind.OPTIONS if option.name in options]
        if own or name in defaults:
            given = {key: as_stored(options[key]) for key in own}
            steps.append(kind(defaults.get(name, {}) | given))
    return tuple(steps)
