// From a warpgroup's sums to d, through the copy engine.
//
// Each warp sends its own 16 rows out, a PIECE of columns at a time, so there is no barrier.
// Stored rows of d must start and end on multiples of 16 bytes.
#pragma once
#include "epilogue.cuh"
#include "ptx/hopper.cuh"

constexpr int GROUP_ROWS = PINGPONG ? TILE_M : TILE_M / 2;  // of a tile, for one warpgroup
constexpr int SLABS = GROUP_ROWS / 64;                      // one wgmma is 64 rows high
constexpr int PIECE = sizeof(Output) == 4 ? 32 : 64;
constexpr int OUTPUTS = PIECE / 2;  // of a piece, for one lane

// Sums 4j..4j+3 of a slab are two adjacent columns of the j-th eight, in rows lane / 4 and 8 below.
using Sums = Sum[SLABS][TILE_N / 2];
using Outgoing = u8[STORE_BUFFERS][2048];

DEVICE int row_of(int i) { return i / 2 % 2 * 8 + threadIdx.x % 32 / 4; }
DEVICE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// Lays a piece out as d is stored, under the copy engine's swizzle.
DEVICE void stage_outputs(u8* buffer, const Packed<Output, OUTPUTS>& outputs) {
  constexpr int WIDTH = (D_TRANSPOSED ? 16 : PIECE) * sizeof(Output);
  const int lane = threadIdx.x % 32;
  auto at = [&](int row, int column) {
    const int line = D_TRANSPOSED ? column : row, byte = (D_TRANSPOSED ? row : column) * sizeof(Output);
    return reinterpret_cast<Output*>(buffer + line * WIDTH + (byte ^ line / (128 / WIDTH) % (WIDTH / 16) * 16));
  };
  if constexpr (sizeof(Output) == 2) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int row = D_TRANSPOSED ? lane / 8 % 2 * 8 : lane % 16;
      const int column = j * 16 + lane / 16 * 8 + (D_TRANSPOSED ? lane % 8 : 0);
      store_matrices<D_TRANSPOSED>(address_of(at(row, column)), outputs.words + 4 * j);
    }
  } else {
    constexpr int ADJACENT = D_TRANSPOSED ? 1 : 2;
#pragma unroll
    for (int i = 0; i < OUTPUTS; i += ADJACENT) store(at(row_of(i), column_of(i)), outputs.part<ADJACENT>(i));
  }
}

// A lane holds the bias of its own rows; or of two adjacent columns of every 64, which shuffles
// hand to the lanes that need them.
struct LaneBias {
  static constexpr int COUNT = BY_ROW ? 2 * SLABS : TILE_N / 64, EACH = BY_ROW ? 1 : 2;
  Packed<Bias, EACH> held[COUNT];

  DEVICE LaneBias(const Product& p, Origin corner) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int row = i / 2 * 64 + row_of(2 * i), column = i * 64 + threadIdx.x % 32 * 2;
      held[i] = load_bias<EACH>(p, {corner.batch, corner.row + row, corner.column + column});
    }
  }

  // By row, for every slab; or by column, for one piece.
  using Widened = float[BY_ROW ? COUNT : OUTPUTS / 4][EACH];

  DEVICE void widen(Widened& bias, int piece) const {
#pragma unroll
    for (int j = 0; j < sizeof bias / sizeof *bias; ++j) {
      const int eighth = piece * OUTPUTS / 4 + j;
      widen_bias(held[BY_ROW ? j : eighth / 8], bias[j]);
#pragma unroll
      for (float& x : bias[j]) x = BY_ROW ? x : __shfl_sync(ALL_LANES, x, eighth % 8 * 4 + threadIdx.x % 4);
    }
  }
};

// Finishes and stores this warp's rows, which start at `corner`.
DEVICE void store_tile(const Product& p, const TensorMap& d, const Sums& sums, const LaneBias& lane_bias,
                       Origin corner, Outgoing& buffers, int& buffer) {
#pragma unroll
  for (int piece = 0; piece < TILE_N / PIECE; ++piece) {
    LaneBias::Widened bias = {};
    if constexpr (EPILOGUE_CLASS != Epilogue::PLAIN) lane_bias.widen(bias, piece);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int row = corner.row + slab * 64, column = corner.column + piece * PIECE;
      Sum x[OUTPUTS];
#pragma unroll
      for (int i = 0; i < OUTPUTS; ++i) x[i] = sums[slab][piece * OUTPUTS + i];
      const auto outputs = finish(
          p, x, [&](int i) { return BY_ROW ? bias[2 * slab + i / 2 % 2][0] : bias[i / 4][i % 2]; },
          [&](int i) { return Origin{corner.batch, row + row_of(i), column + column_of(i)}; });

      if (elect_one()) tma_store_wait<STORE_BUFFERS - 1>();
      __syncwarp();
      stage_outputs(buffers[buffer], outputs);
      async_proxy_fence();
      __syncwarp();
      const int3 at = {D_TRANSPOSED ? row : column, D_TRANSPOSED ? column : row, corner.batch};
      if (elect_one()) tma_store(d, at, address_of(buffers[buffer]));
      buffer = (buffer + 1) % STORE_BUFFERS;
    }
  }
}
