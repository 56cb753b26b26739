// What generated CUDA source needs in order to compile as ordinary C++.
#pragma once
#include <cstdint>
#include <type_traits>
#include <utility>

#include "scheduler.h"

#define __CUDA_ARCH__ 900
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(n) __attribute__((aligned(n)))
// The standard attribute may not follow `static`, which __shared__ expands to.
#define alignas(n) __align__(n)
// One section holds all shared memory, so that the scheduler can poison it and swap blocks.
#define __shared__ static __attribute__((section("block_shared")))
#define threadIdx (emulator::current.thread)
#define blockIdx (emulator::current.block)
#define blockDim (emulator::current.block_size)
#define gridDim (emulator::current.grid_size)
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")

template <class To, class From>
inline To same_bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
  return to;
}
inline double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }

#define VECTOR_TYPES(name, T)                                                    \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };                           \
  struct name##3 { T x, y, z; };                                                 \
  struct __align__(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                     \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }             \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR_TYPES(char, signed char)
VECTOR_TYPES(uchar, unsigned char)
VECTOR_TYPES(short, short)
VECTOR_TYPES(ushort, unsigned short)
VECTOR_TYPES(int, int)
VECTOR_TYPES(uint, unsigned)
VECTOR_TYPES(longlong, long long)
VECTOR_TYPES(ulonglong, unsigned long long)
VECTOR_TYPES(float, float)
VECTOR_TYPES(double, double)

// Declared here because <cmath> would double the time that a kernel takes to compile.
#define UNARY(fn) extern "C" float fn##f(float) noexcept; extern "C" double fn(double) noexcept;
#define BINARY(fn) \
  extern "C" float fn##f(float, float) noexcept; extern "C" double fn(double, double) noexcept;
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh)
UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(erfc) UNARY(sqrt) UNARY(cbrt)
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(round) UNARY(nearbyint) UNARY(rint)
BINARY(pow) BINARY(fmod) BINARY(atan2) BINARY(hypot) BINARY(copysign) BINARY(nextafter)
BINARY(fmax) BINARY(fmin)
extern "C" float fmaf(float, float, float) noexcept;
extern "C" double fma(double, double, double) noexcept;
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __flush_to_zero(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }
inline float __expf(float x) { return exp2f(x * 1.4426950408889634f); }
extern "C" float ldexpf(float, int) noexcept;
extern "C" double ldexp(double, int) noexcept;
inline float __fadd_rn(float a, float b) { return a + b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
#define __popcll __builtin_popcountll
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __powf powf

// As on the GPU, a NaN loses against a number.
template <class A, class B, class = std::enable_if_t<std::is_arithmetic_v<A>>>
inline std::common_type_t<A, B> max(A a, B b) { return a > b || b != b ? a : b; }
template <class A, class B, class = std::enable_if_t<std::is_arithmetic_v<A>>>
inline std::common_type_t<A, B> min(A a, B b) { return a < b || b != b ? a : b; }

// A 16-bit float with `Fraction` fraction bits. It rounds to nearest, ties to even.
template <int Fraction>
struct Float16 {
  static constexpr int kDropped = 23 - Fraction, kRebias = 128 - (1 << (14 - Fraction));
  static constexpr unsigned kInfinity = 0x7fff >> Fraction << Fraction;
  static float subnormal_step() { return __builtin_ldexpf(1, kRebias - 126 - Fraction); }
  unsigned short bits;

  Float16() = default;
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  Float16(T number) {
    float x = number;
    unsigned wide = same_bits<unsigned>(fabsf(x)), narrow;
    if (wide < (kRebias + 1u) << 23) {
      narrow = rintf(fabsf(x) / subnormal_step());
    } else {
      wide -= kRebias << 23;
      narrow = (wide + (1 << (kDropped - 1)) - 1 + (wide >> kDropped & 1)) >> kDropped;
    }
    bits = x != x ? 0x7fff : min(narrow, kInfinity) | (same_bits<unsigned>(x) >> 16 & 0x8000);
  }
  operator float() const {
    unsigned size = bits & 0x7fff, rebias = size >= kInfinity ? 2 * kRebias : kRebias;
    float x = size >> Fraction ? __uint_as_float((size << kDropped) + (rebias << 23))
                               : size * subnormal_step();
    return bits >> 15 ? -x : x;
  }
  // Stock TVM's reductions keep 16-bit totals in volatile shared memory. As templates, these leave
  // the ordinary copies trivial.
  template <int Same, class = std::enable_if_t<Same == Fraction>>
  Float16(const volatile Float16<Same>& other) : bits(other.bits) {}
  template <class = void>
  void operator=(Float16 other) volatile { bits = other.bits; }
  explicit operator float() const volatile { return Float16(*this); }
  Float16 operator-() const { return -float(*this); }
#define ARITHMETIC(op) \
  friend Float16 operator op(Float16 a, Float16 b) { return float(a) op float(b); }
  ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/)
};
template <int Fraction>
struct __align__(4) Float16Pair {
  Float16<Fraction> x, y;
  Float16Pair() = default;
  Float16Pair(Float16<Fraction> x, Float16<Fraction> y) : x(x), y(y) {}
};
using half = Float16<10>;
using __half = half;
using half2 = Float16Pair<10>;
using __half2 = half2;
using nv_bfloat16 = Float16<7>;
using __nv_bfloat16 = nv_bfloat16;
using nv_bfloat162 = Float16Pair<7>;
using __nv_bfloat162 = nv_bfloat162;
#define __half2float float
#define __bfloat162float float
#define __float2half half
#define __float2half_rn half
#define __float2bfloat16 nv_bfloat16
#define __float2bfloat16_rn nv_bfloat16
#define make_half2 half2
#define __floats2half2_rn half2
#define __floats2bfloat162_rn nv_bfloat162
inline half __ushort_as_half(unsigned short bits) { return same_bits<half>(bits); }
template <int Fraction>
inline Float16Pair<Fraction> __hmax2_nan(Float16Pair<Fraction> a, Float16Pair<Fraction> b) {
  auto larger = [](float x, float y) { return x > y || x != x ? x : y; };
  return {larger(a.x, b.x), larger(a.y, b.y)};
}
template <class T> inline bool __hgt(T a, T b) { return a > b; }
template <class T> inline bool __hlt(T a, T b) { return a < b; }
#define NARROW(name, f) template <int N> inline Float16<N> name(Float16<N> x) { return f(x); }
NARROW(hexp, expf) NARROW(hexp2, exp2f) NARROW(hlog, logf) NARROW(hlog2, log2f)
NARROW(hsqrt, sqrtf) NARROW(hrsqrt, rsqrtf) NARROW(hsin, sinf) NARROW(hcos, cosf)
NARROW(htanh, tanhf) NARROW(hfloor, floorf) NARROW(hceil, ceilf) NARROW(htrunc, truncf)
NARROW(hrint, rintf) NARROW(__habs, fabsf)

inline void __syncthreads() { emulator::block_barrier(); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::exchange(mask, 0, emulator::lane()); }
inline unsigned __activemask() { return emulator::active_lanes(); }
template <class T>
inline T shuffle_from(unsigned mask, T value, int lane) {
  return same_bits<T>(emulator::exchange(mask, same_bits<uint64_t>(value), lane));
}
template <class T>
inline T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return shuffle_from(mask, value, (emulator::lane() & -width) + (lane & (width - 1)));
}
template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int flip, int = 32) {
  return shuffle_from(mask, value, emulator::lane() ^ flip);
}
template <class T>
inline T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
  int own = emulator::lane();
  return shuffle_from(mask, value, own % width + delta < width ? own + delta : own);
}
#define __cluster_barrier_arrive emulator::cluster_arrive
#define __cluster_barrier_arrive_relaxed emulator::cluster_arrive
#define __cluster_barrier_wait emulator::cluster_wait
#define __cluster_map_shared_rank emulator::in_block

template <class... Parameter, std::size_t... Index>
inline void call_unpacked(void (*kernel)(Parameter...), void** at, std::index_sequence<Index...>) {
  kernel(*static_cast<Parameter*>(at[Index])...);
}
template <class... Parameter>
inline void call_packed(void (*kernel)(Parameter...), void** arguments) {
  call_unpacked(kernel, arguments, std::index_sequence_for<Parameter...>{});
}
#define EMULATOR_ENTRY(kernel) \
  extern "C" EMULATOR_EXPORT void entry_##kernel(void** at) { call_packed(kernel, at); }
