// Attention's two products by mma.sync, for one warp with FRAGMENTS times 16 queries.
#pragma once
#include "ptx/ampere.cuh"
#include "softmax.cuh"

constexpr int SLICES = ceil_div(HEAD_DIM, 16);  // of a head, which is padded with zeros
constexpr int CHUNKS = 2 * SLICES;              // of 16 bytes
// Rows in shared memory avoid bank conflicts by a swizzle, or else by an odd count of chunks, which copies take more slowly.
constexpr bool IS_SWIZZLED = CHUNKS % 8 == 0;
constexpr int PITCH = 16 * CHUNKS + (IS_SWIZZLED ? 0 : 16);

// Returns a chunk's offset.
DEVICE u32 place(u32 row, u32 chunk) { return row * PITCH + 16 * (IS_SWIZZLED ? chunk ^ row % 8 : chunk); }

// Returns the offset of the same place in a later slice.
DEVICE u32 in_slice(u32 first, int slice) { return IS_SWIZZLED ? (first ^ slice % 4 * 32) + slice / 4 * 128 : first + 32 * slice; }

// Starts to copy ROWS heads, by THREADS threads. `row_at` gives a row's address, or null for zeros; all threads call it.
template <int ROWS, int THREADS, bool IS_READ_ONCE = false, class RowAt> DEVICE void fetch_rows(u32 to, const Input* any, RowAt row_at) {
  constexpr int AT_ONCE = THREADS / CHUNKS;
  const int chunk = threadIdx.x % THREADS % CHUNKS, own = threadIdx.x % THREADS / CHUNKS;
#pragma unroll
  for (int first = 0; first < ROWS; first += AT_ONCE) {
    const Input* from = row_at(first + own);
    const bool is_real = from && chunk < HEAD_DIM / 8;
    if (own >= AT_ONCE || first + own >= ROWS) continue;
    from = is_real ? from + 8 * chunk : any;
    if constexpr (IS_READ_ONCE) copy_async_once(to + place(first + own, chunk), from, is_real ? 16 : 0);
    else copy_async<16>(to + place(first + own, chunk), from, is_real ? 16 : 0);
  }
}

// The same for `count` evenly spaced rows, and then zeros.
template <int ROWS, int THREADS> DEVICE void fetch_rows(u32 to, const Input* top, i64 stride, int count, const Input* any) {
  if constexpr (HEAD_DIM % 16 == 0 && THREADS % CHUNKS == 0 && ROWS * CHUNKS % THREADS == 0) {
    const int chunk = threadIdx.x % CHUNKS, own = threadIdx.x % THREADS / CHUNKS;
    if (count >= ROWS) {
      const Input* from = top + own * stride + 8 * chunk;
#pragma unroll
      for (int first = 0; first < ROWS; first += THREADS / CHUNKS, from += THREADS / CHUNKS * stride) {
        copy_async<16>(to + place(first + own, chunk), from, 16);
      }
      return;
    }
  }
  fetch_rows<ROWS, THREADS>(to, any, [&](int row) { return row < count ? top + row * stride : nullptr; });
}

template <int COUNT> DEVICE void multiply_16_columns(float (&sums)[COUNT], int slice, const u32 (&a)[4], const u32 (&b)[4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 columns[2] = {b[2 * half], b[2 * half + 1]};
    mma<Input>(reinterpret_cast<float (&)[4]>(sums[8 * slice + 4 * half]), a, columns);
  }
}

template <int KEYS> struct WarpAttention {
  float outputs[FRAGMENTS][8 * SLICES] = {};
  float weights[FRAGMENTS][KEYS / 2];
  Softmax softmax[FRAGMENTS];

  // q, k and v are the addresses of rows in shared memory.
  DEVICE void score(u32 q, u32 k) {
    const int lane = threadIdx.x % 32;
    q += place(lane % 16, lane / 16);
    k += place(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < FRAGMENTS * KEYS / 2; ++i) weights[i % FRAGMENTS][i / FRAGMENTS] = 0;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      u32 a[FRAGMENTS][4], b[4];
#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i) load_matrices<false>(a[i], in_slice(q, slice) + 16 * i * PITCH);
#pragma unroll
      for (int keys = 0; keys < KEYS / 16; ++keys) {
        load_matrices<false>(b, in_slice(k, slice) + 16 * keys * PITCH);
#pragma unroll
        for (int i = 0; i < FRAGMENTS; ++i) multiply_16_columns(weights[i], keys, a[i], b);
      }
    }
  }

  template <bool HAS_WINDOW> DEVICE void weigh(int fragment, Scoring scoring, const Visible& visible) {
    softmax[fragment].template weigh<HAS_WINDOW>(weights[fragment], scoring, visible);
    softmax[fragment].rescale(outputs[fragment]);
  }

  DEVICE void add_values(u32 v) {
    v += place(threadIdx.x % 16, threadIdx.x % 32 / 16);
#pragma unroll
    for (int keys = 0; keys < KEYS / 16; ++keys) {
      u32 a[FRAGMENTS][4], b[4];
#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i) round_slice(a[i], weights[i], keys);
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        load_matrices<true>(b, in_slice(v, slice) + 16 * keys * PITCH);
#pragma unroll
        for (int i = 0; i < FRAGMENTS; ++i) multiply_16_columns(outputs[i], slice, a[i], b);
      }
    }
  }
};
