// Attention's two products by mma.sync, for one warp with FRAGMENTS times 16 queries.
#pragma once
#include "ptx/ampere.cuh"
#include "softmax.cuh"

constexpr int SLICES = ceil_div(HEAD_DIM, 16);  // of a head, which is padded with zeros
constexpr int CHUNKS = 2 * SLICES;              // of 16 bytes
constexpr int PITCH = 16 * CHUNKS + 16;         // of a row in shared memory: an odd count of chunks avoids bank conflicts

// Starts to copy ROWS heads, by THREADS threads. `row_at` gives a row's address, or null for zeros; all threads call it.
template <int ROWS, int THREADS, class RowAt> DEVICE void fetch_rows(u32 to, const Input* any, RowAt row_at) {
  constexpr int AT_ONCE = THREADS / CHUNKS;
  const int chunk = threadIdx.x % THREADS % CHUNKS, own = threadIdx.x % THREADS / CHUNKS;
#pragma unroll
  for (int first = 0; first < ROWS; first += AT_ONCE) {
    const Input* from = row_at(first + own);
    const bool is_real = from && chunk < HEAD_DIM / 8;
    if (own < AT_ONCE && first + own < ROWS) copy_async<16>(to + (first + own) * PITCH + 16 * chunk, is_real ? from + 8 * chunk : any, is_real ? 16 : 0);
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
        copy_async<16>(to + (first + own) * PITCH + 16 * chunk, from, 16);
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
    q += lane % 16 * PITCH + lane / 16 * 16;
    k += (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 16;
#pragma unroll
    for (int i = 0; i < FRAGMENTS * KEYS / 2; ++i) weights[i % FRAGMENTS][i / FRAGMENTS] = 0;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      u32 a[FRAGMENTS][4], b[4];
#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i) load_matrices<false>(a[i], q + 16 * i * PITCH + 32 * slice);
#pragma unroll
      for (int keys = 0; keys < KEYS / 16; ++keys) {
        load_matrices<false>(b, k + 16 * keys * PITCH + 32 * slice);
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
    v += threadIdx.x % 16 * PITCH + threadIdx.x % 32 / 16 * 16;
#pragma unroll
    for (int keys = 0; keys < KEYS / 16; ++keys) {
      u32 a[FRAGMENTS][4], b[4];
#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i) round_slice(a[i], weights[i], keys);
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        load_matrices<true>(b, v + 16 * keys * PITCH + 32 * slice);
#pragma unroll
        for (int i = 0; i < FRAGMENTS; ++i) multiply_16_columns(outputs[i], slice, a[i], b);
      }
    }
  }
};
