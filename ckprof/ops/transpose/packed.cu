// A transpose between PLANES long planes and their interleaved form, as of RGB pixels.
//
// A square tile would be mostly empty. Here a block takes LENGTH elements of every plane, which
// are one contiguous piece on the interleaved side, and shared memory holds them in that form.
// INTERLEAVE tells the direction. A plane's length must be a multiple of VECTOR.
#include "axes.cuh"

constexpr int RUNS = PLANES * LENGTH / VECTOR, PASSES = ceil_div(RUNS, THREADS);
constexpr int PER_16_BYTES = 16 / sizeof(Element);

struct Planes {
  Axes batches;
  Index length, plane_stride;
  u32 tiles;  // in a batch
};

// Swizzled, since the planar side steps through the tile many banks at a time.
DEVICE int place(u32 i) { return i ^ i / (8 * PER_16_BYTES) % 8 * PER_16_BYTES; }

// Where a run lies, on the PLANAR side or the other.
template <bool PLANAR> struct Item {
  Index global;
  int in_tile;
  bool exists;

  DEVICE Item(const Planes& p, Index first, int pass) {
    const u32 item = pass * THREADS + threadIdx.x;
    const int length = min(p.length - first, Index(LENGTH));
    if constexpr (PLANAR) {
      // A warp takes a piece of 128 bytes from one plane after another.
      constexpr int LANES = 128 / sizeof(Run<VECTOR>);
      const int plane = item / LANES % PLANES, along = (item / LANES / PLANES * LANES + item % LANES) * VECTOR;
      global = plane * p.plane_stride + first + along;
      in_tile = along * PLANES + plane;
      exists = along < length;
    } else {
      in_tile = item * VECTOR;
      global = first * PLANES + in_tile;
      exists = in_tile < length * PLANES;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
transpose_packed(Element* __restrict__ y, const Element* __restrict__ x, const Planes p) {
  __shared__ __align__(16) Element tile[PLANES * LENGTH];
  const Offsets batch = p.batches[blockIdx.x / p.tiles];
  const Index first = Index(blockIdx.x % p.tiles) * LENGTH;

  Run<VECTOR> runs[PASSES];
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const Item<INTERLEAVE> item(p, first, i);
    if (item.exists) runs[i] = run_at<VECTOR>(x + batch.source + item.global);
  }
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const Item<INTERLEAVE> item(p, first, i);
    if (!item.exists) continue;
    if constexpr (INTERLEAVE) {
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) tile[place(item.in_tile + j * PLANES)] = runs[i][j];
    } else {
      run_at<VECTOR>(tile + place(item.in_tile)) = runs[i];
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const Item<!INTERLEAVE> item(p, first, i);
    if (!item.exists) continue;
    Run<VECTOR> run = {};
    if constexpr (INTERLEAVE) {
      run = run_at<VECTOR>(tile + place(item.in_tile));
    } else {
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) run.set(j, tile[place(item.in_tile + j * PLANES)]);
    }
    run_at<VECTOR>(y + batch.target + item.global) = run;
  }
}
