"""The few device functions that no TE expression or schedule primitive can say."""

from __future__ import annotations

import math
import struct

import tvm_ffi
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from ..ops.compat import dtype_of
from ..ops.forms import Arithmetic, Expr, Reduction
from ..planner.plan import WARP

_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "uint32": "unsigned",
    "bool": "bool",
    "void": "void",
}


def _call(returns: str, name: str, parameters: str, body: str, *args: Expr, head: str = "") -> Expr:
    source = f"\n{head}__forceinline__ __device__ {_C_TYPES[returns]} {name}({parameters}) {{\n"
    source += "".join(f"  {line}\n" for line in body.splitlines()) + "}\n"
    return cuda_func_call(name, *args, source_code=source, return_type=returns)


def _approximate(instruction: str, exact: str, x: Expr) -> Expr:
    """One hardware instruction. Asking for it here keeps fast math away from all other code."""
    body = (
        "#ifdef __CUDACC__\n"
        f'asm("{instruction}.approx.ftz.f32 %0, %0;" : "+f"(x));\n'
        "return x;\n"
        f"#else\nreturn __flush_to_zero({exact});\n#endif"
    )
    return _call("float32", f"ts_{instruction}", "float x", body, x)


class FastFloat32(Arithmetic):
    """Within a few units in the last place; results below 1e-38 become 0."""

    def exp(self, x: Expr) -> Expr:
        return _approximate("ex2", "exp2f(x)", x * self.number(1.4426950408889634))

    def log(self, x: Expr) -> Expr:
        return _approximate("lg2", "log2f(x)", x) * self.number(0.6931471805599453)

    def reciprocal(self, x: Expr) -> Expr:
        return _approximate("rcp", "1.0f / x", x)


def arithmetic(dtype: str) -> Arithmetic:
    return FastFloat32(dtype) if dtype == "float32" else Arithmetic(dtype)


# 16-bit values travel as bits, two to a word. TVM's own bfloat16 gives invalid CUDA before sm_80,
# and its float16 casts convert one value where the hardware can convert two.
_FP16, _BF16 = "#include <cuda_fp16.h>\n", "#include <cuda_bf16.h>\n"


def widen(dtype: str, word: Expr, lane: Expr, anew: bool = False) -> Expr:
    """The float32 value of the low (`lane` 0) or high half of `word`.

    `anew` keeps the compiler from reusing an earlier result, which would need its own register.
    """
    if dtype == "float16":
        head, body = _FP16, "return __half2float(__ushort_as_half(lane ? word >> 16 : word));"
    else:
        head, body = "", "return __uint_as_float(lane ? word & 0xffff0000u : word << 16);"
    if anew:
        body = f'#ifdef __CUDACC__\nasm volatile("" : "+r"(word));\n#endif\n{body}'
    name, parameters = f"ts_from_{dtype}" + "_anew" * anew, "unsigned word, int lane"
    return _call("float32", name, parameters, body, word, lane, head=head)


def narrow(dtype: str, low: Expr, high: Expr) -> Expr:
    """Two float32 values rounded to `dtype`, in one word."""
    head, pair = (_FP16, "half2") if dtype == "float16" else (_BF16, "bfloat162")
    body = f"auto pair = __floats2{pair}_rn(low, high);\nreturn *(unsigned*)&pair;"
    return _call("uint32", f"ts_to_{dtype}", "float low, float high", body, low, high, head=head)


def larger_halves(dtype: str, first: Expr, second: Expr) -> Expr:
    """The maximum of the low halves, and of the high. As in `max`, a NaN loses to a number."""
    head, pair = (_FP16, "half2") if dtype == "float16" else (_BF16, "nv_bfloat162")
    body = f"auto pair = __hmax2(*({pair}*)&a, *({pair}*)&b);\nreturn *(unsigned*)&pair;"
    name = f"ts_max_{dtype}x2"
    return _call("uint32", name, "unsigned a, unsigned b", body, first, second, head=head)


def exact_constant(constant: tirx.FloatImm) -> Expr:
    """TVM prints a float64 with 15 decimals, which turns 1e-20 into 0. Those go as their bits."""
    value = constant.value
    if dtype_of(constant) != "float64" or math.isnan(value) or float(f"{value:.15f}") == value:
        return constant
    (bits,) = struct.unpack("q", struct.pack("d", value))
    return tirx.call_pure_extern("float64", "__longlong_as_double", tirx.const(bits, "int64"))


_OPERATORS = {
    tirx.Add: "+",
    tirx.Sub: "-",
    tirx.Mul: "*",
    tirx.Div: "/",
    tirx.EQ: "==",
    tirx.NE: "!=",
    tirx.LT: "<",
    tirx.LE: "<=",
    tirx.GT: ">",
    tirx.GE: ">=",
}


def as_written(expression: Expr) -> Expr:
    """Hides floating-point operators from TVM, which simplifies them as if they were exact: it
    makes `x != x` false, `x - x` zero, and `(x + y) - y` just `x`."""

    def hidden(node: Expr) -> Expr:
        dtype = dtype_of(node.a)
        if dtype not in ("float32", "float64"):
            return node
        name = f"ts_{type(node).__name__.lower()}_{dtype}"
        parameters = f"{_C_TYPES[dtype]} a, {_C_TYPES[dtype]} b"
        body = f"return a {_OPERATORS[type(node)]} b;"
        return _call(dtype_of(node), name, parameters, body, node.a, node.b)

    return tvm_ffi.structural_map(expression, (tuple(_OPERATORS), hidden))


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    """Evaluates both values. TVM would emit a branch, and repeat their work under it."""
    dtype = dtype_of(chosen)
    parameters = f"bool condition, {_C_TYPES[dtype]} chosen, {_C_TYPES[dtype]} otherwise"
    body = "return condition ? chosen : otherwise;"
    return _call(dtype, f"ts_select_{dtype}", parameters, body, condition, chosen, otherwise)


def true_at_run_time() -> Expr:
    """A condition that always holds, although neither TVM nor the assembler can tell."""
    return _call("bool", "ts_true_at_run_time", "", "return blockIdx.x < gridDim.x;")


def across_lanes(reduction: Reduction, value: Expr, stride: int, count: int) -> Expr:
    """Reduces over `count` lanes of a warp that lie `stride` apart; all of them get the result.

    TVM's own cross-thread reduction shuffles only neighbouring lanes, which spatial tiles lack.
    """
    if count == 1:
        return value
    assert stride * count <= WARP
    dtype = dtype_of(value)
    c_type = _C_TYPES[dtype]
    combined = "max(x, other)" if reduction.kind == "max" else "x + other"
    body = (
        "#pragma unroll\n"
        "for (int distance = first; distance < end; distance *= 2) {\n"
        f"  {c_type} other = __shfl_xor_sync(0xffffffffu, x, distance);\n"
        f"  x = {combined};\n"
        "}\nreturn x;"
    )
    name, parameters = f"ts_lanes_{reduction.kind}_{dtype}", f"{c_type} x, int first, int end"
    return _call(dtype, name, parameters, body, value, stride, stride * count)


def wait_for_earlier_kernels() -> Expr:
    """Lets the kernel be launched before the one ahead of it has drained. Else it does nothing."""
    body = (
        "#if defined(__CUDACC__) && __CUDA_ARCH__ >= 900\n"
        'asm volatile("griddepcontrol.wait;" ::: "memory");\n'
        "#endif"
    )
    return _call("void", "ts_wait_for_earlier_kernels", "", body)


def cluster_sync() -> Expr:
    """Only shared memory is published. A full release would wait for a fence over the whole GPU."""
    body = (
        "#if defined(__CUDACC__) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208\n"
        'asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");\n'
        "#elif defined(__CUDACC__)\n"  # Older compilers have only the full fence.
        'asm volatile("fence.acq_rel.cluster;" ::: "memory");\n'
        "#endif\n"
        "__cluster_barrier_arrive_relaxed();\n__cluster_barrier_wait();"
    )
    return _call("void", "ts_cluster_sync", "", body)


def cluster_done_reading() -> Expr:
    return _call("void", "ts_cluster_done_reading", "", "__cluster_barrier_arrive_relaxed();")


def cluster_wait() -> Expr:
    return _call("void", "ts_cluster_wait", "", "__cluster_barrier_wait();")


def cluster_read(element: Expr, rank: Expr) -> Expr:
    """`element` of shared memory, as block `rank` of this cluster has it."""
    dtype = dtype_of(element)
    body = f"return *({_C_TYPES[dtype]}*)__cluster_map_shared_rank(own, rank);"
    address = tirx.call_intrin("handle", "tirx.address_of", element)
    return _call(
        dtype, f"ts_cluster_read_{dtype}", "const void* own, int rank", body, address, rank
    )
