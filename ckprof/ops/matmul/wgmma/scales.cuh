// The scales that one lane needs, fetched before it needs them.
#pragma once
#include "../epilogue.cuh"
#include "tile.cuh"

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

// For the main loop, where a step is a block of k, and a tile lies within one block of n. Each lane loads
// the scale of one of its warp's rows during the step before, from a line that the L2 was asked for earlier still.
struct BlockScales {
  static constexpr int AHEAD = 8;  // steps
  const Product& p;
  const int direction;
  int step;
  const float *of_row, *of_column;
  float next_row, next_column, current[2 * SLABS];

  DEVICE BlockScales(const Product& p, Origin corner, int first_step, int direction) : p(p), direction(direction), step(first_step) {
    if constexpr (SCALED_BY != Scale::BLOCK) return;
    const int lane = threadIdx.x % 32;
    of_row = p.block_scale_a(0, corner.row + lane / 16 % SLABS * 64 + lane % 16);
    of_column = p.block_scale_b(0, corner);
    fetch();
    prefetch_to_l2(of_column + within(step + 8 * lane * direction));
    prefetch_to_l2(row_at(step + (1 + lane % AHEAD) * direction));
  }

  DEVICE void advance() {
    if constexpr (SCALED_BY != Scale::BLOCK) return;
    const float own = next_row * next_column;
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) current[i] = __shfl_sync(ALL_LANES, own, i * 8 + threadIdx.x % 32 / 4);
    step += direction;
    fetch();
    prefetch_to_l2(row_at(step + AHEAD * direction));
  }

  DEVICE float applied(float sum, int slab, int i) const { return SCALED_BY == Scale::BLOCK ? sum * current[2 * slab + i / 2 % 2] : sum; }

  DEVICE u32 within(int block) const { return max(0, min(block, (p.k - 1) / SCALE_BLOCK)); }
  DEVICE const float* row_at(int block) const { return of_row + u64(within(block)) * u32(p.all_rows); }

  DEVICE void fetch() {
    next_row = *row_at(step);
    next_column = of_column[within(step)];
  }
};
