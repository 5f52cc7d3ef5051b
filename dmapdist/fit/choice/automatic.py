"""Choose the kernel and ε, from the data and the settings alone."""

from dataclasses import dataclass, replace

from dmapdist.errors import BandwidthError
from dmapdist.fit.choice import costs
from dmapdist.fit.choice.bandwidth import leaves_bulk_apart, lonely_share
from dmapdist.fit.fitting import Fitting, Unaffordable
from dmapdist.kernels import AdaptiveKernel, GaussianKernel, Kernel
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.operators.grid import GRID_DIMENSIONS, Resolution

# Past this, a fixed width leaves too many samples without neighbours for any affordable number of them.
_MOST_GAUSSIAN_DIMENSIONS = 4.5
# Thin tails leave a smaller share of the samples alone than this, or fewer than this many.
_HEAVY_TAIL, _FEW_STRAYS = 0.003, 20
# The Gaussian's cost is fair up to this many seconds on one core, plus this multiple of the adaptive kernel's.
_FAIR_SECONDS, _FAIR_MULTIPLE = 10.0, 5.0
# Below this share of the fair cost, blocks are too cheap for a pilot of the landmarks to matter.
_PILOT_SHARE = 1 / 3
# A grid lives on one worker, so it must not be much larger than the adaptive kernel's solve.
_FAIR_BYTES, _FAIR_BYTES_PER_SAMPLE = 4e9, 500
_ALWAYS_BRIDGES = "every width that connects the samples also bridges what their neighbours keep apart"
# Where the gaps are hardly wider than the spacing of the samples, the usual number of neighbours spans them too.
_NEIGHBOURS_NEAR_A_BRIDGE = 8


@dataclass(frozen=True)
class Choice:
    """The operator to solve. It depends on the data and the settings, never on the machine."""

    kernel: Kernel
    kernel_reason: str
    epsilon: float | None = None
    epsilon_reason: str = "the kernel has none, so rates are per step"


def may_change_kernel(fitting: Fitting) -> bool:
    settings = fitting.settings
    return (
        settings.kernel_object.leaves_choice and settings.epsilon == settings.method == "auto" and not settings.target
    )


def fair_work(fitting: Fitting) -> float:
    return _FAIR_SECONDS + _FAIR_MULTIPLE * costs.adaptive_work(fitting)


def gaussian_work(fitting: Fitting, epsilon: float) -> float:
    """Seconds on one core, by the grid or blocks or, if those are dear, by landmarks."""
    work, axes = costs.blocks_work(fitting, epsilon)[1], fitting.survey.axes(epsilon)
    if len(axes) <= GRID_DIMENSIONS:
        resolution = Resolution(Gaussian(epsilon, fitting.period), axes, fitting.settings.tol)
        size, fair_bytes = (
            costs.grid_size(fitting, resolution),
            _FAIR_BYTES + _FAIR_BYTES_PER_SAMPLE * fitting.survey.count,
        )
        is_fair = costs.grid_memory(*size, fitting.settings.n_modes) <= fair_bytes
        return min(work, sum(costs.grid_work(fitting, resolution, *size))) if is_fair else work
    worth_a_pilot = work > _PILOT_SHARE * fair_work(fitting)
    return min(work, costs.landmarks_work(fitting, epsilon)[0]) if worth_a_pilot else work


def choose_operator(fitting: Fitting) -> Choice:
    settings, kernel, reason = fitting.settings, fitting.settings.kernel_object, "requested"
    if not kernel.has_epsilon:
        return Choice(kernel, reason)
    if kernel.leaves_choice:
        reason = "the settings call for a fixed width"
        if may_change_kernel(fitting):
            if objection := _objection_to_gaussian(fitting):
                neighbors = _NEIGHBOURS_NEAR_A_BRIDGE if objection is _ALWAYS_BRIDGES else AdaptiveKernel.neighbors
                return Choice(AdaptiveKernel(neighbors, metric=kernel.metric), objection)
            reason = "one width connects the samples at a fair cost"
        kernel = GaussianKernel(metric=kernel.metric)
    if settings.epsilon == "auto":
        epsilon, why = fitting.width.epsilon * kernel.epsilon_share, fitting.width.reason
    else:
        epsilon, why = _checked_epsilon(fitting, float(settings.epsilon)), "requested"
    return Choice(kernel.completed(lambda: fitting.profile.dimension(epsilon)), reason, epsilon, why)


def choose_again(fitting: Fitting, choice: Choice, error: Unaffordable | BandwidthError, attempt: int) -> Choice:
    """After a solve has shown the choice to be wrong. The error is raised if the choice was the user's."""
    adaptive = AdaptiveKernel(metric=choice.kernel.metric)
    if isinstance(error, Unaffordable):
        return Choice(adaptive, str(error))
    if fitting.settings.epsilon != "auto" or not (error.suggested and choice.epsilon):
        raise error
    too_narrow = error.suggested > choice.epsilon
    evidence = f"epsilon {choice.epsilon:.3g} " + ("left too many strays" if too_narrow else "lost modes in rounding")
    many_features = len(fitting.survey.axes(choice.epsilon)) > GRID_DIMENSIONS
    if too_narrow and may_change_kernel(fitting) and (attempt > 1 or many_features):
        return Choice(adaptive, evidence)
    return replace(choice, epsilon=error.suggested, epsilon_reason=evidence)


def _objection_to_gaussian(fitting: Fitting) -> str | None:
    epsilon = fitting.balanced_epsilon
    if leaves_bulk_apart(fitting.profile, epsilon):
        return "the density varies too much for one width to connect the samples"
    if (dimension := fitting.profile.dimension(epsilon)) > _MOST_GAUSSIAN_DIMENSIONS:
        return f"the samples fill about {dimension:.0f} dimensions, too many for one width"
    lonely = lonely_share(fitting.profile, epsilon)
    if lonely > max(_HEAVY_TAIL, _FEW_STRAYS / fitting.profile.distinct_count):
        return f"heavy tails leave {lonely:.1%} of the samples without a neighbour at one width"
    if fitting.width.always_bridges:
        return _ALWAYS_BRIDGES
    if (gaussian := gaussian_work(fitting, fitting.width.epsilon)) > fair_work(fitting):
        return f"a fixed width would cost about {gaussian / costs.adaptive_work(fitting):.0f} times as much"
    return None


def _checked_epsilon(fitting: Fitting, epsilon: float) -> float:
    every_row_is_seen = len(fitting.survey.sample.rows) == fitting.survey.weighted_count <= 4096
    if every_row_is_seen and fitting.profile.neighbours(epsilon).max() < 1e-8:
        raise fitting.too_narrow(epsilon, "samples have no neighbours")
    return epsilon
