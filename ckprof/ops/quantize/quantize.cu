// a = x / scale in e4m3, where a segment's scale is its largest magnitude over 448.
//
// LANES threads share a segment: a row, or under BLOCKS 128 elements of one. Each keeps RUNS runs of it
// in registers; what a row has beyond those is read twice.
#include "divisor.cuh"
#include "packed.cuh"

using Element = ELEMENT;
constexpr int RUN = 8, STRIDE = LANES * RUN;
constexpr float LARGEST = 448;

// Rounds to nearest even, and saturates. Before sm_89 there is no instruction for it.
DEVICE u32 to_e4m3(float x) {
  const u32 bits = __float_as_uint(fabsf(x) * 0x1p-120f);  // which gives it e4m3's exponent, and its subnormals
  const u32 rounded = min((bits + 0x7ffff + (bits >> 20 & 1)) >> 20, 0x7eu);
  return x != x ? 0x7f : rounded | __float_as_uint(x) >> 31 << 7;
}

DEVICE float largest_of(const Packed<Element, RUN>& run, float largest) {
  float x[RUN];
  unpack(run, x);
#pragma unroll
  for (float each : x) largest = fmaxf(largest, fabsf(each));
  return largest;
}

DEVICE float largest_of_segment(float largest) {
#pragma unroll
  for (int step = min(LANES, 32) / 2; step; step /= 2) largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, step));
  if constexpr (LANES > 32) {
    static_assert(LANES <= 32 || LANES == THREADS);
    __shared__ float of_warp[THREADS / 32];
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = largest;
    __syncthreads();
#pragma unroll
    for (float each : of_warp) largest = fmaxf(largest, each);
  }
  return largest;
}

extern "C" __global__ void __launch_bounds__(THREADS)
quantize(e4m3* a, float* scales, const Element* x, int m, int k, const Divisor across) {
  const u32 segment = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const int row = BLOCKS ? across.quotient(segment) : segment, block = BLOCKS ? across.remainder(segment) : 0;
  const int length = row >= m ? 0 : BLOCKS ? min(128, k - 128 * block) : k, own = length - lane * RUN;
  const i64 first = i64(row) * k + 128 * block + lane * RUN;
  auto fetch = [&](int at) { return load_clipped<RUN>(x + first + at, own - at); };

  Packed<Element, RUN> held[RUNS];
  float largest = 0;
#pragma unroll
  for (int i = 0; i < RUNS; ++i) held[i] = fetch(i * STRIDE);
  for (int at = RUNS * STRIDE; !BLOCKS && at < own; at += STRIDE) largest = largest_of(fetch(at), largest);
#pragma unroll
  for (int i = 0; i < RUNS; ++i) largest = largest_of(held[i], largest);
  largest = largest_of_segment(largest);
  if (largest == 0) largest = LARGEST;
  if (!lane && row < m) scales[i64(block) * m + row] = largest / LARGEST;

  const float lift = largest < 0x1p-64f ? 0x1p64f : 1, factor = LARGEST / (largest * lift);  // which could overflow
  auto finish = [&](const Packed<Element, RUN>& run, int at) {
    float values[RUN];
    unpack(run, values);
    Packed<e4m3, RUN> narrow = {};
#pragma unroll
    for (int i = 0; i < RUN; ++i) narrow.set(i, to_e4m3(values[i] * lift * factor));
    store_clipped(a + first + at, narrow, own - at);
  };
#pragma unroll
  for (int i = 0; i < RUNS; ++i) {
    if (i * STRIDE < own) finish(held[i], i * STRIDE);
  }
  for (int at = RUNS * STRIDE; !BLOCKS && at < own; at += STRIDE) finish(fetch(at), at);
}
