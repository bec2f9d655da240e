// A GEMM of 4-bit weights with so few activations that a block holds all of its own, for the whole of k.
//
// The weights then need no pipeline in shared memory, and no barrier. A block takes TILE_M of their rows and TILE_N rows
// of activations. Its WARPS warps take the steps of k in turn, and each keeps AHEAD of them on their way to its registers.
// They read slabs, or else PyTorch's packing as it is.
#include "../epilogue.cuh"
#include "../four_bit/checkpoint.cuh"
#include "ptx/ampere.cuh"

constexpr int FRAGMENTS = TILE_M / 16, THREADS = 32 * WARPS, STEP = NibbleSlab::DEPTH;

extern "C" __global__ void __launch_bounds__(THREADS) gemm_few_rows(Matmul p, const TileOrder<TILE_M, TILE_N> order, const Checkpoint checkpoint) {
  extern __shared__ __align__(128) u8 activations[];
  __shared__ __align__(16) float sums[WARPS][TILE_N][TILE_M];
  if (!order.has(blockIdx.x)) return;
  const Origin tile = order[blockIdx.x];
  p.n = Rows::end_of_columns(tile, p.n);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, steps = ceil_div(p.k, STEP), columns = min(TILE_N, p.n - tile.column);
  const u32 shared = __cvta_generic_to_shared(activations), pitch = 2 * STEP * steps + 16;  // which avoids bank conflicts

#pragma unroll 1
  for (int column = 0; column < columns; ++column) {
    const Input* from = p.b[0].at(tile.batch, tile.column + column, 0);
    for (int term = 8 * threadIdx.x; term < STEP * steps; term += 8 * THREADS) {
      copy_async<16>(shared + column * pitch + 2 * term, from + (term < p.k ? term : 0), 2 * max(0, min(8, p.k - term)));
    }
  }
  copy_async_commit();
  Nibbles held[AHEAD][2][FRAGMENTS];
  auto fetch = [&](Nibbles (&halves)[2][FRAGMENTS], int step) {
    const u8* slab = reinterpret_cast<const u8*>(&p.a.at(tile.batch, tile.row, step));
#pragma unroll
    for (int i = 0; step < steps && i < 2 * FRAGMENTS; ++i) {
      if constexpr (IS_INT4PACK) halves[i % 2][i / 2].load(checkpoint, tile.row + i / 2 * 16, step, i % 2);
      else halves[i % 2][i / 2].load(slab, u32(tile.row) % 64 / 16 + i / 2, i % 2);
    }
  };
#pragma unroll
  for (int i = 0; i < AHEAD; ++i) fetch(held[i], warp + i * WARPS);
  copy_async_wait<0>();
  __syncthreads();

  // The tensor cores take eight rows of activations, so the last one stands in for those that are missing.
  const u32 own = shared + min(lane % 8, columns - 1) * pitch + lane / 8 * 16;
  float acc[FRAGMENTS][2][4] = {};
#pragma unroll 1
  for (int first = warp; first < steps; first += AHEAD * WARPS) {
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int step = first + i * WARPS;
      if (step >= steps) break;
      u32 a[4], b[4];
#pragma unroll
      for (int slice = 0; slice < STEP / 16; ++slice) {
        if (slice % 2 == 0) load_matrices<false>(b, own + 2 * (step * STEP + 16 * slice));
#pragma unroll
        for (int j = 0; j < FRAGMENTS; ++j) {
          held[i][slice / 4][j].unpack(a, slice % 4);
          mma<Input>(acc[j][slice % 2], a, {b[slice % 2 * 2], b[slice % 2 * 2 + 1]});
        }
      }
      fetch(held[i], step + AHEAD * WARPS);
    }
  }

#pragma unroll
  for (int i = 0; i < 4 * FRAGMENTS; ++i) {
    const int column = lane % 4 * 2 + i % 2;
    if (column < TILE_N) sums[warp][column][i / 2 * 8 + lane / 4] = acc[i / 4][0][i % 4] + acc[i / 4][1][i % 4];
  }
  __syncthreads();
  constexpr int ROWS = TILE_M / STACKED;
  for (int i = threadIdx.x; i < columns * ROWS; i += THREADS) {
    const Origin at = {tile.batch, tile.row / STACKED + i % ROWS, tile.column + i / ROWS};
    Run<1> run;
    run.fetch_bias(p, at);
    const float x[1] = {joined([&](int weight) {
      float sum = 0;
#pragma unroll
      for (const auto& of_warp : sums) sum += of_warp[i / ROWS][(i % ROWS / 16 * STACKED + weight) * 16 + i % 16];
      return sum;
    })};
    run.finish_and_store(p, x, at);
  }
}
