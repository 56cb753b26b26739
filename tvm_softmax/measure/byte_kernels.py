"""CUDA that fills and samples buffers in place, since whole ones are slow to move."""

SOURCE = """
typedef unsigned char byte;
#define EACH(i, n) \\
  for (long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; i < n; \\
       i += gridDim.x * (long long)blockDim.x)
#ifdef __CUDACC_RTC__
typedef long long int64_t;
#endif

extern "C" __global__ void repeat(byte* out, int64_t n, const byte* pattern, int64_t period) {
  EACH(i, n) out[i] = pattern[i % period];
}
extern "C" __global__ void poison(byte* out, int64_t n) {
  EACH(i, n) out[i] = 255;
}
extern "C" __global__ void find_poison(byte* found, const byte* x, int64_t n, int width) {
  EACH(i, n) {
    int bits = 255;
    for (int k = 0; k < width; ++k) bits &= x[i * width + k];
    if (bits == 255) *found = 1;
  }
}
extern "C" __global__ void gather(byte* out, const byte* x, const int64_t* at, int64_t n) {
  EACH(i, n) out[i] = x[at[i]];
}
"""
