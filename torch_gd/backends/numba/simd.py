"""SIMD vectors of `LANES` floats for Numba, and software prefetching.

LLVM's auto-vectorizer leaves the last few dozen columns to scalar code, which is most of a typical row. Explicit
vectors avoid that, and also fix the order of every sum.

Numba's cache does not detect edits to this file: delete `__pycache__` after one.
"""

import operator
from typing import Any

import numba
from llvmlite import binding, ir
from numba import extending, types
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # its annotations count the typing context as an argument


def _get_cpu_features() -> str:
    """Return the LLVM feature string that Numba compiles for."""
    configured_features = getattr(numba.config, "CPU_FEATURES", None)  # from NUMBA_CPU_FEATURES
    try:
        return binding.get_host_cpu_features().flatten() if configured_features is None else configured_features
    except RuntimeError:  # LLVM cannot detect them on every platform
        return ""


HAS_AVX512 = "+avx512f" in _get_cpu_features()
LANES = 16 if HAS_AVX512 else 8  # with more, the kernels' accumulators would not fit in the registers
CACHE_LINE_BYTES = 64
_L1_LOCALITY = 3  # the argument of llvm.prefetch that selects the cache level
_L2_LOCALITY = 2
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


class Vector(types.Type):
    """The Numba type of `LANES` floats. It supports `+`, `-` and `*`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


def get_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Emit a pointer to the element at a flat `offset` of a C-contiguous array."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    pointer = get_element_pointer(context, builder, array_type, array, offset)
    return builder.bitcast(pointer, context.get_value_type(Vector(array_type.dtype)).as_pointer())


def _make_index_vector(indices: list[int]) -> Any:
    return ir.Constant(ir.VectorType(_INT32, len(indices)), indices)


def _emit_splat(builder: Any, scalar: Any) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, _INT32(0))
    return builder.shuffle_vector(first_lane, undefined, _make_index_vector([0] * LANES))


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    return Vector(scalar)(scalar), lambda context, builder, signature, args: _emit_splat(builder, args[0])


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Return the vector that starts at a flat `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, array, *args), align=4)

    return Vector(array.dtype)(array, types.int64), generate_code


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` at a flat `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _get_vector_pointer(context, builder, array, *args[:2]), align=4)

    return types.void(array, types.int64, Vector(array.dtype)), generate_code


def _emit_promotion(builder: Any, vector: Any, result_type: Any) -> Any:
    return vector if vector.type == result_type else builder.fpext(vector, result_type)


@intrinsic
def promote_to_float64(_: Any, vector: Any) -> Any:
    """Return `vector` with float64 lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_promotion(builder, args[0], context.get_value_type(signature.return_type))

    return Vector(types.float64)(vector), generate_code


def _emit_partial_loads(builder: Any, pointers: list[Any], lane_count: Any) -> list[Any]:
    """Emit a zero-padded load of at most `lane_count` lanes from each pointer, with one branch for all of them."""
    vector_type = pointers[0].type.pointee
    is_full = builder.icmp_signed(">=", lane_count, _INT64(LANES))
    with builder.if_else(is_full, likely=True) as (if_full, if_partial):
        with if_full:
            full_vectors = [builder.load(pointer, align=4) for pointer in pointers]
            full_block = builder.block
        with if_partial:
            lane_indices = _make_index_vector(list(range(LANES)))
            mask = builder.icmp_signed("<", lane_indices, _emit_splat(builder, builder.trunc(lane_count, _INT32)))
            masked_load = builder.module.declare_intrinsic(
                f"llvm.masked.load.v{LANES}{vector_type.element.intrinsic_name}.p0",
                fnty=ir.FunctionType(vector_type, [pointers[0].type, _INT32, mask.type, vector_type]),
            )
            zeros = vector_type(None)
            partial_vectors = [builder.call(masked_load, [pointer, _INT32(4), mask, zeros]) for pointer in pointers]
            partial_block = builder.block
    vectors = [builder.phi(vector_type) for _ in pointers]
    for vector, full_vector, partial_vector in zip(vectors, full_vectors, partial_vectors, strict=True):
        vector.add_incoming(full_vector, full_block)
        vector.add_incoming(partial_vector, partial_block)
    return vectors


@intrinsic
def load_shifted(_: Any, X: Any, rows: Any, j: Any, shift: Any, in_bounds: Any) -> Any:
    """Return `X[i, j : j + LANES] - shift[j : j + LANES]` for each i in the tuple `rows`, in the dtype of `shift`.

    X reads as 0 beyond its last column. Pass `in_bounds=True` to skip that check if `j + LANES <= X.shape[1]`.
    """
    rows_type = types.UniTuple(types.int64, len(rows))
    result_type = types.UniTuple(Vector(shift.dtype), len(rows))

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        matrix, row_indices, column, shifts, is_in_bounds = args
        n_features = builder.extract_value(context.make_array(X)(context, builder, matrix).shape, 1)
        row_offsets = [builder.mul(builder.extract_value(row_indices, k), n_features) for k in range(len(rows))]
        pointers = [_get_vector_pointer(context, builder, X, matrix, builder.add(row, column)) for row in row_offsets]
        lane_count = builder.select(is_in_bounds, _INT64(LANES), builder.sub(n_features, column))
        vectors = _emit_partial_loads(builder, pointers, lane_count)
        shift_vector = builder.load(_get_vector_pointer(context, builder, shift, shifts, column), align=4)
        results = [builder.fsub(_emit_promotion(builder, x, shift_vector.type), shift_vector) for x in vectors]
        return context.make_tuple(builder, result_type, results)

    return result_type(X, rows_type, types.int64, shift, types.boolean), generate_code


def _emit_horizontal_sums(builder: Any, vectors: list[Any]) -> list[Any]:
    """Emit a tree reduction of each vector. At each level, two vectors share one vector addition."""
    sum_count = len(vectors)
    lanes_per_sum = LANES
    while lanes_per_sum > 1:
        lanes_per_sum //= 2
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        lanes = range(vectors[0].type.count * min(len(vectors), 2))
        halves = [_make_index_vector([lane for lane in lanes if lane // lanes_per_sum % 2 == half]) for half in (0, 1)]
        vectors = [builder.fadd(*(builder.shuffle_vector(*pair, half) for half in halves)) for pair in pairs]
    return [builder.extract_element(vectors[0], _INT32(k)) for k in range(sum_count)]


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""
    return vector.dtype(vector), lambda context, builder, signature, args: _emit_horizontal_sums(builder, args)[0]


@intrinsic
def sum_lanes_x4(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return `sum_lanes` of each of four vectors, bit for bit, in half the instructions."""
    result_type = types.UniTuple(a.dtype, 4)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_tuple(builder, result_type, _emit_horizontal_sums(builder, args))

    return result_type(a, a, a, a), generate_code


@intrinsic
def clip_lanes(_: Any, vector: Any, bound: Any) -> Any:
    """Clip each lane to [−bound, bound]. NaN propagates."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, high = args
        low = builder.fneg(high)
        x = builder.select(builder.fcmp_ordered("<", x, low), low, x)
        return builder.select(builder.fcmp_ordered(">", x, high), high, x)

    return vector(vector, bound), generate_code


def _make_prefetch(locality: int, element_count: int) -> Any:
    """Return an intrinsic that prefetches `element_count` elements from a flat offset, which may be out of bounds."""

    @intrinsic
    def prefetch(_: Any, array: Any, offset: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
            element_pointer = get_element_pointer(context, builder, array, *args)
            pointer = builder.bitcast(element_pointer, context.get_value_type(types.voidptr))
            function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
            function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
            for byte in range(0, element_count * array.dtype.bitwidth // 8, CACHE_LINE_BYTES):
                builder.call(function, [builder.gep(pointer, [_INT64(byte)]), _INT32(0), _INT32(locality), _INT32(1)])

        return types.void(array, types.int64), generate_code

    return prefetch


# Prefetching into L2 is much faster on Zen 4. Prefetching into L1 is 10% faster on Zen 5.
_DEFAULT_LOCALITY = _L1_LOCALITY if binding.get_host_cpu_name() == "znver5" else _L2_LOCALITY
prefetch_element = _make_prefetch(_DEFAULT_LOCALITY, 1)
prefetch_vector = _make_prefetch(_DEFAULT_LOCALITY, LANES)
prefetch_two_vectors = _make_prefetch(_DEFAULT_LOCALITY, 2 * LANES)
prefetch_into_l2 = _make_prefetch(_L2_LOCALITY, 1)  # for more rows than L1 holds


def _overload_operator(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply_instruction(_: Any, a: Any, b: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=["contract"])

        return a(a, b), generate_code

    @overload(operation, strict=False)
    def select_implementation(a: Any, b: Any) -> Any:
        return (lambda a, b: apply_instruction(a, b)) if isinstance(a, Vector) and a == b else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
