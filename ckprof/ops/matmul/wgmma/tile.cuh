// A block's tile of d, and how its warps hold it.
#pragma once
#include "../description.cuh"
#include "ptx/hopper.cuh"

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;           // blocks that share their operands
constexpr int TILE_GROUPS = PINGPONG ? 1 : WARPGROUPS;   // that multiply one tile
constexpr int TILE_WARPS = 4 * TILE_GROUPS;
constexpr int GROUP_ROWS = TILE_M / TILE_GROUPS;         // of a tile, for one warpgroup
constexpr int SLABS = GROUP_ROWS / 64;                   // one wgmma is 64 rows high
constexpr int WIDTH = TILE_N / WEIGHTS;                  // in d

// Sums 4j..4j+3 of a slab are two adjacent columns of the j-th eight, in rows lane / 4 and 8 below.
using Accumulators = Accumulator[SLABS][TILE_N / 2];

DEVICE int row_of(int i) { return i / 2 % 2 * 8 + threadIdx.x % 32 / 4; }
DEVICE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// This block's place in its cluster.
DEVICE u32 rank_m() { return blockIdx.x % CLUSTER_M; }
DEVICE u32 rank_n() { return blockIdx.x / CLUSTER_M % CLUSTER_N; }

// One warp's accumulators in memory, on their way to another block.
struct PartialSums {
  static constexpr int QUADS = SLABS * TILE_N / 8;
  using Quad = Packed<Accumulator, 4>;
  Quad quads[QUADS][32];

  DEVICE Quad& operator[](int i) { return quads[i][threadIdx.x % 32]; }

  DEVICE static Quad quad(const Accumulators& acc, int i) {
    const Accumulator* x = &acc[i / (TILE_N / 8)][i % (TILE_N / 8) * 4];
    const Accumulator four[4] = {x[0], x[1], x[2], x[3]};
    return pack<Accumulator>(four);
  }

  DEVICE void add_to(Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      Accumulator four[4];
      unpack(Quad((*this)[i]), four);
#pragma unroll
      for (int j = 0; j < 4; ++j) acc[i / (TILE_N / 8)][i % (TILE_N / 8) * 4 + j] += four[j];
    }
  }
};
