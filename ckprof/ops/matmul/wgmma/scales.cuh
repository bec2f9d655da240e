// The scales that one lane needs, fetched before it needs them.
#pragma once
#include "../epilogue.cuh"
#include "pipeline.cuh"
#include "ptx/ampere.cuh"

// For the epilogue: those of its own rows, and of two adjacent columns of every 64, as LaneBias has them.
struct LaneFactors {
  float rows[2 * SLABS], columns[ceil_div(WIDTH, 64)][2];

  DEVICE LaneFactors(const Product& p, Origin corner) {
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) rows[i] = row_factor(p, corner.row + i / 2 * 64 + row_of(2 * i));
#pragma unroll
    for (int i = 0; i < sizeof columns / 4; ++i) columns[i / 2][i % 2] = column_factor(p, corner.column + i / 2 * 64 + threadIdx.x % 32 * 2 + i % 2);
  }

  // For a lane's sum i of the piece that starts at column `first`.
  DEVICE float of_column(int first, int i) const {
    if constexpr (SCALED_BY != Scale::ROW) return 1;
    const int eighth = first / 8 + i / 4;
    return __shfl_sync(ALL_LANES, columns[eighth / 8][i % 2], eighth % 8 * 4 + threadIdx.x % 4);
  }
};

// Block scales travel with their stage, as a step is a block of k, and a tile lies within one block of n.
// A warp of their own fetches them: TMA would need m to be a multiple of 4, and groups to start on one.
struct ScaleFetcher {
  const float *rows, *column;  // of the first step
  const u32 all_rows;
  const int inside;  // rows, from this lane's first on

  DEVICE ScaleFetcher(const Product& p, Origin tile, const Sources&)
      : rows(p.block_scale_a(0, tile.row + threadIdx.x % 32)), column(p.block_scale_b(0, tile)), all_rows(p.all_rows),
        inside((GROUPED ? tile.end : p.m) - tile.row - threadIdx.x % 32) {}

  DEVICE void fetch(const Pipeline& pipeline, PipelineState state, u32 step) const {
    StageScales& scales = pipeline.scales[state.stage];
    const u32 to = address_of(scales.rows) + threadIdx.x % 32 * 4;
    const float* from = rows + u64(step) * all_rows;
    pipeline.await_empty(state);
#pragma unroll
    for (int row = 0; row < TILE_M; row += 32) copy_async<4>(to + 4 * row, from + row, row < inside ? 4 : 0);
    if (threadIdx.x % 32 == 0) copy_async<4>(address_of(&scales.column), column + step, 4);
    mbarrier_arrive_after_copies(pipeline.full(state.stage));
  }
};

// Those of a lane's two rows in one slab.
struct BlockScales {
  float of_rows[2] = {1, 1};

  DEVICE BlockScales(const StageScales& scales, int slab, int warp) {
    if constexpr (SCALED_BY != Scale::BLOCK) return;
    const float* rows = scales.rows + warp / 4 * GROUP_ROWS + slab * 64 + warp % 4 * 16;
#pragma unroll
    for (int i = 0; i < 2; ++i) of_rows[i] = rows[row_of(2 * i)] * scales.column;
  }

  DEVICE float applied(float sum, int i) const { return sum * of_rows[i / 2 % 2]; }
};
