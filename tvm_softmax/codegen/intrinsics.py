"""The few device functions that no TE expression or schedule primitive can say."""

from __future__ import annotations

from ..ops.compat import HAS_S_TIR, Expr, builtin, dtype_of, tirx
from ..support.dtypes import ITEMSIZE, register_dtype

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
C_TYPES = {
    **{"float32": "float", "float64": "double", "bool": "bool", "void": "void"},
    **{f"int{bits}": f"signed {name}" for bits, name in _INTEGERS.items()},
    **{f"uint{bits}": f"unsigned {name}" for bits, name in _INTEGERS.items()},
    **{"handle": "const void*", "void*": "void*"},
}
_HEADERS = {"half": "#include <cuda_fp16.h>\n", "bfloat16": "#include <cuda_bf16.h>\n"}
# By name. On TVM 0.19 a call cannot carry its function's source.
SOURCES: dict[str, str] = {}


def device_function(
    returns: str,
    name: str,
    parameters: str,
    body: str,
    *args: Expr,
    head: str = "",
    inlined: bool = True,
) -> Expr:
    head = "".join(header for word, header in _HEADERS.items() if word in body) + head
    # The emulator keeps all shared memory in one section, which an inline function's cannot join.
    head += "static " * ("__shared__" in body)
    head += "__forceinline__" if inlined else "__noinline__"
    source = f"\n{head} __device__ {C_TYPES[returns]} {name}({parameters}) {{\n"
    source += "".join(f"  {line}\n" for line in body.splitlines()) + "}\n"
    if HAS_S_TIR:
        from tvm.backend.cuda.op import cuda_func_call

        return cuda_func_call(name, *args, source_code=source, return_type=returns)
    SOURCES[name] = source
    return tirx.call_extern({"void": "int32", "void*": "handle"}.get(returns, returns), name, *args)


# Narrow values travel as bits, several to a word. TVM's own bfloat16 gives invalid CUDA before
# sm_80, and its float16 casts convert one value where the hardware can convert two.
def from_word(dtype: str, word: str, lane: str) -> str:
    if dtype == "float16":
        return f"__half2float(__ushort_as_half({lane} ? {word} >> 16 : {word}))"
    if dtype == "bfloat16":
        return f"__uint_as_float({lane} ? {word} & 0xffff0000u : (unsigned){word} << 16)"
    if dtype == "bool":
        return f"({word} & 255u << 8 * {lane}) != 0"
    return f"({C_TYPES[dtype]})({word} >> {8 * ITEMSIZE[dtype]} * {lane})"


def widen(dtype: str, word: Expr, lane: Expr, anew: bool = False) -> Expr:
    """Element number `lane` of `word`, in the type that registers hold it in.

    `anew` keeps the compiler from reusing an earlier result, which would need its own register.
    """
    body = f"return {from_word(dtype, 'word', 'lane')};"
    if anew:
        body = f'#ifdef __CUDACC__\nasm volatile("" : "+r"(word));\n#endif\n{body}'
    name, parameters = f"ts_from_{dtype}" + "_anew" * anew, "unsigned word, int lane"
    return device_function(register_dtype(dtype), name, parameters, body, word, lane)


def narrow(dtype: str, values: list[Expr]) -> Expr:
    """One word of `values`, each rounded to `dtype`."""
    size, held = ITEMSIZE[dtype], register_dtype(dtype)
    values = [*values, *[tirx.const(0, held)] * 3][: 4 // size]
    if held == "float32":
        pair = "half2" if dtype == "float16" else "bfloat162"
        body = f"auto pair = __floats2{pair}_rn(x0, x1);\nreturn *(unsigned*)&pair;"
    else:
        lanes = (f"(x{n} & {(1 << 8 * size) - 1}u) << {8 * size * n}" for n in range(len(values)))
        body = f"return {' | '.join(lanes)};"
    parameters = ", ".join(f"{C_TYPES[held]} x{n}" for n in range(len(values)))
    return device_function("uint32", f"ts_to_{dtype}", parameters, body, *values)


def larger_halves(dtype: str, first: Expr, second: Expr) -> Expr:
    """The maximum of the low halves, and of the high. A NaN wins."""
    pair = "half2" if dtype == "float16" else "nv_bfloat162"
    body = f"auto pair = __hmax2_nan(*({pair}*)&a, *({pair}*)&b);\nreturn *(unsigned*)&pair;"
    name = f"ts_max_{dtype}x2"
    return device_function("uint32", name, "unsigned a, unsigned b", body, first, second)


def from_lane(value: Expr, lane: Expr, lanes: int) -> Expr:
    """`value` as another thread has it, among the `lanes` that this thread is one of."""
    dtype, body = dtype_of(value), "return __shfl_sync(0xffffffffu, +value, lane, lanes);"
    parameters = f"{C_TYPES[dtype]} value, int lane, int lanes"
    return device_function(dtype, f"ts_from_lane_{dtype}", parameters, body, value, lane, lanes)


def funnel(low: Expr, high: Expr, bits: Expr) -> Expr:
    """The word that starts so many `bits` into a pair of words."""
    body = "return ((unsigned long long)high << 32 | low) >> bits;"
    parameters = "unsigned low, unsigned high, int bits"
    return device_function("uint32", "ts_funnel", parameters, body, low, high, bits)


def address_of(element: Expr) -> Expr:
    return tirx.call_intrin("handle", builtin("address_of"), element)


def escape(element: Expr) -> Expr:
    """Tells the compiler that the array may be written. It makes no instruction."""
    body = '#ifdef __CUDACC__\nasm volatile("" :: "l"(array) : "memory");\n#endif'
    return device_function("void", "ts_escape", "const void* array", body, address_of(element))


def prefetch(element: Expr, wanted: Expr, cache: str) -> Expr:
    ask = f'asm volatile("prefetch.global.{cache} [%0];" :: "l"(element));'
    body, parameters = (
        f"#ifdef __CUDACC__\nif (wanted) {ask}\n#endif",
        "const void* element, bool wanted",
    )
    name = "ts_prefetch" + f"_{cache}" * (cache != "L1")
    return device_function("void", name, parameters, body, address_of(element), wanted)


def store_between(first: Expr, units: list[Expr], low: Expr, high: Expr, wanted: Expr) -> Expr:
    """Stores lanes `low` to `high` of the vector that starts at the element `first`. The parts of a
    sector must go close together in time, which separate stages would not do."""
    own, unit = dtype_of(first), dtype_of(units[0])
    size = len(units) * ITEMSIZE[unit]
    lanes, names = size // ITEMSIZE[own], [f"x{n}" for n in range(len(units))]
    halves = [f"{name} >> {bits}" for name in names for bits in (0, 16)]
    body = f"struct alignas({size}) Vector {{ {C_TYPES[unit]} units[{len(units)}]; }};\n"
    body += "if (!wanted) return;\n"
    body += f"if (low <= 0 && high >= {lanes}) *(Vector*)to = Vector{{{{{', '.join(names)}}}}};\n"
    for lane, value in enumerate(names if own == unit else halves):
        is_end = f"(low > 0 || high < {lanes}) && low <= {lane} && {lane} < high"
        body += f"if ({is_end}) (({C_TYPES[own]}*)to)[{lane}] = {value};\n"
    parameters = ["const void* to", *(f"{C_TYPES[unit]} {name}" for name in names)]
    parameters += ["int low", "int high", "bool wanted"]
    arguments = address_of(first), *units, low, high, wanted
    name = f"ts_store_between_{own}x{lanes}"
    return device_function("void", name, ", ".join(parameters), body, *arguments)


def true_at_run_time() -> Expr:
    """A condition that always holds, although neither TVM nor the assembler can tell."""
    return device_function("bool", "ts_true_at_run_time", "", "return blockIdx.x < gridDim.x;")


def own_branch(number: Expr) -> Expr:
    """The same, and no two numbers' conditions can be joined. No kernel has a second dimension."""
    test = "return blockIdx.y != number + 1u;"
    return device_function("bool", "ts_own_branch", "int number", test, number)


def wait_for_earlier_kernels() -> Expr:
    """Lets the kernel be launched before the one ahead of it has drained. Else it does nothing."""
    body = (
        "#if defined(__CUDACC__) && __CUDA_ARCH__ >= 900\n"
        'asm volatile("griddepcontrol.wait;" ::: "memory");\n'
        "#endif"
    )
    return device_function("void", "ts_wait_for_earlier_kernels", "", body)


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
    return device_function("void", "ts_cluster_sync", "", body)


def cluster_done_reading() -> Expr:
    return device_function(
        "void", "ts_cluster_done_reading", "", "__cluster_barrier_arrive_relaxed();"
    )


def cluster_wait() -> Expr:
    return device_function("void", "ts_cluster_wait", "", "__cluster_barrier_wait();")


def cluster_read(element: Expr, rank: Expr) -> Expr:
    """`element` of shared memory, as block `rank` of this cluster has it."""
    dtype = dtype_of(element)
    body = f"return *({C_TYPES[dtype]}*)__cluster_map_shared_rank(own, rank);"
    address = address_of(element)
    return device_function(
        dtype, f"ts_cluster_read_{dtype}", "const void* own, int rank", body, address, rank
    )
