"""The kernels, a file each. Importing a file registers its kernel."""

from dmapdist.kernels.adaptive import AdaptiveKernel
from dmapdist.kernels.base import Built, Kernel, as_kernel, register, stored_kernel
from dmapdist.kernels.formula import FormulaKernel
from dmapdist.kernels.gaussian import AutoKernel, GaussianKernel
from dmapdist.kernels.precomputed import PrecomputedKernel
from dmapdist.kernels.radial import RadialKernel
from dmapdist.kernels.variable import VariableKernel

__all__ = [
    "AdaptiveKernel",
    "AutoKernel",
    "Built",
    "FormulaKernel",
    "GaussianKernel",
    "Kernel",
    "PrecomputedKernel",
    "RadialKernel",
    "VariableKernel",
    "as_kernel",
    "register",
    "stored_kernel",
]
