"""Vector arithmetic that numba's loops do not reach by themselves, as portable LLVM instructions.

A tile's matrix products are too small for BLAS, which spends as long repacking them as multiplying.
"""

import math
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dmapdist.arrays import Array
from dmapdist.native.jit import helper

VECTOR_BYTES = 32
# Eight running sums keep the multipliers busy. With AVX-512, a row of two vectors is a single one.
_ROWS = 8 if binding.get_host_cpu_features().get("avx512f") else 4


def aligned(shape: tuple[int, ...], dtype: Any = np.float64, make: Any = np.zeros) -> Array:
    """An array that starts on a cache line. NumPy's own may not, and then every other vector straddles two."""
    size = math.prod(shape)
    memory = make(size + 16, dtype)
    return memory[-memory.ctypes.data % 64 // memory.itemsize :][:size].reshape(shape)


@intrinsic
def _exp2(_context: Any, x: Any) -> Any:
    """2**x for x within the normal range, as arithmetic that LLVM can vectorise."""
    bits, mantissa, bias, degree = (32, 23, 127, 6) if x == types.float32 else (64, 52, 1023, 12)

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        real, integer = arguments[0].type, ir.IntType(bits)
        # Adding 1.5 × 2**mantissa rounds to a whole number and leaves it in the low bits. Any flag on an
        # instruction stops numba from adding "reassoc", which would cancel the two steps.
        magic = real(1.5 * 2.0**mantissa + bias)
        shifted = builder.fadd(arguments[0], magic, flags=("nsz",))
        fraction = builder.fsub(arguments[0], builder.fsub(shifted, magic, flags=("nsz",)), flags=("nsz",))
        series = real(math.log(2) ** degree / math.factorial(degree))
        for power in reversed(range(degree)):
            product = builder.fmul(series, fraction, flags=("contract",))
            series = builder.fadd(product, real(math.log(2) ** power / math.factorial(power)), flags=("contract",))
        scale = builder.bitcast(builder.shl(builder.bitcast(shifted, integer), integer(mantissa)), real)
        return builder.fmul(series, scale)

    return x(x), generate


class _Memory:
    """An array's data as flat memory, in rows of so many vectors, while code is generated."""

    def __init__(self, context: Any, builder: Any, array_type: Any, array: Any, vectors: int) -> None:
        self.builder, self.size = builder, array_type.dtype.bitwidth // 8
        self.data = context.make_array(array_type)(context, builder, array).data
        # Vectors go in pairs, which LLVM splits again where registers are narrow.
        joined = math.gcd(vectors, 2)
        self.vector = ir.VectorType(context.get_value_type(array_type.dtype), joined * VECTOR_BYTES // self.size)
        self.count = vectors // joined

    def element(self, place: Any, *steps: Any) -> Any:
        """The address at ``place``, a tuple of an offset and a stride for each step."""
        offset, *strides = cgutils.unpack_tuple(self.builder, place)
        for step, stride in zip(steps, strides, strict=True):
            step = stride.type(step) if isinstance(step, int) else step
            offset = self.builder.add(offset, self.builder.mul(step, stride))
        return self.builder.gep(self.data, [offset])

    def load(self, address: Any) -> list[Any]:
        return [self.builder.load(self._vector_at(address, j), align=self.size) for j in range(self.count)]

    def store(self, address: Any, values: list[Any]) -> None:
        for j, value in enumerate(values):
            self.builder.store(value, self._vector_at(address, j), align=self.size)

    def add_products(self, sums: list[Any], address: Any, values: list[Any]) -> list[Any]:
        """sums + (the scalar at the address) × values."""
        builder, zero = self.builder, self.vector(None)
        first = builder.insert_element(zero, builder.load(address), cgutils.int32_t(0))
        scalar = builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, self.vector.count)(None))
        products = [builder.fmul(scalar, value, flags=("contract",)) for value in values]
        return [builder.fadd(total, term, flags=("contract",)) for total, term in zip(sums, products, strict=True)]

    def _vector_at(self, address: Any, index: int) -> Any:
        address = self.builder.gep(address, [cgutils.intp_t(index * self.vector.count)])
        return self.builder.bitcast(address, self.vector.as_pointer())


class _Sums:
    """Running sums, which LLVM keeps in registers."""

    def __init__(self, memory: _Memory, start: Any = None) -> None:
        """They begin as the values at the address ``start``, or as zeros."""
        self.memory, self.builder = memory, memory.builder
        first = [memory.vector(None)] * memory.count if start is None else memory.load(start)
        self.slots = [cgutils.alloca_once_value(self.builder, value) for value in first]

    @property
    def values(self) -> list[Any]:
        return [self.builder.load(slot) for slot in self.slots]

    def add(self, address: Any, values: list[Any]) -> None:
        for slot, total in zip(self.slots, self.memory.add_products(self.values, address, values), strict=True):
            self.builder.store(total, slot)


def _operands(context: Any, builder: Any, signature: Any, arguments: Any, vectors: int) -> list[Any]:
    """The arguments, with each array as ``_Memory``."""
    return [
        _Memory(context, builder, kind, value, vectors) if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


_PAIR, _TRIPLE = types.UniTuple(types.intp, 2), types.UniTuple(types.intp, 3)


def _block_product(height: int, vectors: int, adds: bool = False) -> Any:
    @intrinsic
    def product(_context: Any, c: Any, c_at: Any, a: Any, a_at: Any, b: Any, b_at: Any, depth: Any) -> Any:
        """c[i, :] = Σ_k a[i, k] b[k, :], for ``height`` rows of ``vectors`` machine vectors; with ``adds``, +=."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            c, c_at, a, a_at, b, b_at, depth = _operands(context, builder, signature, arguments, vectors)
            rows = [_Sums(c, c.element(c_at, i) if adds else None) for i in range(height)]
            with cgutils.for_range(builder, depth) as loop:
                right = b.load(b.element(b_at, loop.index))
                for i, row in enumerate(rows):
                    row.add(a.element(a_at, i, loop.index), right)
            for i, row in enumerate(rows):
                c.store(c.element(c_at, i), row.values)
            return context.get_dummy_value()

        return types.void(c, _PAIR, a, _TRIPLE, b, _PAIR, types.intp), generate

    return product


def _row_sum(vectors: int) -> Any:
    @intrinsic
    def sum_rows(_context: Any, c: Any, c_at: Any, a: Any, index: Any, at: Any, b: Any, b_at: Any, depth: Any) -> Any:
        """c[0, :] = Σ_k a[k] b[index[k], :]: a sparse row times a block. ``at`` places both a and index."""
        signed = index.dtype.signed

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            c, c_at, a, index, at, b, b_at, depth = _operands(context, builder, signature, arguments, vectors)
            sums = _Sums(c)
            with cgutils.for_range(builder, depth) as loop:
                row = (builder.sext if signed else builder.zext)(
                    builder.load(index.element(at, loop.index)), depth.type
                )
                sums.add(a.element(at, loop.index), b.load(b.element(b_at, row)))
            c.store(c.element(c_at, 0), sums.values)
            return context.get_dummy_value()

        return types.void(c, _PAIR, a, index, _PAIR, b, _PAIR, types.intp), generate

    return sum_rows


def _outer_update(vectors: int) -> Any:
    @intrinsic
    def update(_context: Any, c: Any, c_at: Any, a: Any, a_at: Any, b: Any, b_at: Any, depth: Any) -> Any:
        """c[k, :] += a[k] b[0, :]."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            c, c_at, a, a_at, b, b_at, depth = _operands(context, builder, signature, arguments, vectors)
            row = b.load(b.element(b_at, 0))
            with cgutils.for_range(builder, depth) as loop:
                target = c.element(c_at, loop.index)
                c.store(target, c.add_products(c.load(target), a.element(a_at, loop.index), row))
            return context.get_dummy_value()

        return types.void(c, _PAIR, a, _PAIR, b, _PAIR, types.intp), generate

    return update


# Each array comes with (offset, a stride for each of its loop indices), in elements. Nothing is bounds-checked.
exp2: Any = _exp2
_multiply_rows, _add_to_rows = _block_product(_ROWS, 2), _block_product(_ROWS, 2, adds=True)
_multiply_8x1, add_product_4x2 = _block_product(8, 1), _block_product(4, 2, adds=True)
multiply_1x1, multiply_1x2, multiply_1x4 = _block_product(1, 1), _block_product(1, 2), _block_product(1, 4)
sum_rows_2, sum_rows_4, sum_rows_6 = _row_sum(2), _row_sum(4), _row_sum(6)
add_outer_1, add_outer_2, add_outer_4 = _outer_update(1), _outer_update(2), _outer_update(4)


@helper
def multiply(c: Array, a: Array, row_stride: int, depth_stride: int, b: Array, height: int, depth: int) -> None:
    """c = a b, for a height that is a multiple of 8 and a width of whole machine vectors."""
    width, lanes = b.shape[1], VECTOR_BYTES // b.itemsize
    paired = width - width % (2 * lanes)
    # A deep product goes in slices whose part of b stays in the fastest cache.
    step = depth if depth <= 256 else 48
    for k in range(0, depth, step):
        for j in range(0, paired, 2 * lanes):
            for i in range(0, height, _ROWS):
                c_at, a_at = (i * width + j, width), (i * row_stride + k * depth_stride, row_stride, depth_stride)
                if k == 0:
                    _multiply_rows(c, c_at, a, a_at, b, (j, width), step)
                else:
                    _add_to_rows(c, c_at, a, a_at, b, (k * width + j, width), min(step, depth - k))
    for i in range(0, height if paired < width else 0, 8):
        at = (i * row_stride, row_stride, depth_stride)
        _multiply_8x1(c, (i * width + paired, width), a, at, b, (paired, width), depth)
