"""Vector arithmetic that numba's loops do not reach by themselves, as portable LLVM instructions.

A tile's matrix products are too small for BLAS, which spends as long repacking them as multiplying.
After editing this file, delete numba's cache: it does not notice changes here.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

VECTOR_BYTES = 32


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


def _block_product(height: int, vectors: int) -> Any:
    """Make a product of ``height`` rows by ``vectors`` machine vectors whose sums stay in registers."""

    @intrinsic
    def multiply(_context: Any, c: Any, c_at: Any, a: Any, a_at: Any, b: Any, b_at: Any, depth: Any) -> Any:
        """c[i, :] = Σ_k a[i, k] b[k, :] on flat memory.

        ``c_at`` and ``b_at`` are (offset, row stride); ``a_at`` is (offset, stride of i, stride of k).
        """
        pair, triple = types.UniTuple(types.intp, 2), types.UniTuple(types.intp, 3)
        size = c.dtype.bitwidth // 8
        lanes = VECTOR_BYTES // size

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector = ir.VectorType(context.get_value_type(c.dtype), lanes)
            data = [context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in (0, 2, 4)]
            places = [cgutils.unpack_tuple(builder, arguments[i]) for i in (1, 3, 5)]

            def address(operand: int, *steps: Any) -> Any:
                offset, *strides = places[operand]
                for step, stride in zip(steps, strides, strict=True):
                    offset = builder.add(
                        offset, builder.mul(stride.type(step) if isinstance(step, int) else step, stride)
                    )
                return builder.gep(data[operand], [offset])

            def vector_at(pointer: Any, index: int) -> Any:
                return builder.bitcast(builder.gep(pointer, [cgutils.intp_t(index * lanes)]), vector.as_pointer())

            sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in range(vectors)] for _ in range(height)]
            with cgutils.for_range(builder, arguments[6]) as loop:
                right = [builder.load(vector_at(address(2, loop.index), j), align=size) for j in range(vectors)]
                for i in range(height):
                    first = builder.insert_element(
                        vector(None), builder.load(address(1, i, loop.index)), cgutils.int32_t(0)
                    )
                    left = builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, lanes)(None))
                    for j in range(vectors):
                        product = builder.fmul(left, right[j], flags=("contract",))
                        builder.store(builder.fadd(builder.load(sums[i][j]), product, flags=("contract",)), sums[i][j])
            for i in range(height):
                for j in range(vectors):
                    builder.store(builder.load(sums[i][j]), vector_at(address(0, i), j), align=size)
            return context.get_dummy_value()

        return types.void(c, pair, a, triple, b, pair, types.intp), generate

    return multiply


exp2: Any = _exp2
multiply_4x2 = _block_product(4, 2)
multiply_8x1 = _block_product(8, 1)
