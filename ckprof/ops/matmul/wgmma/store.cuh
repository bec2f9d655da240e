// From a warpgroup's accumulators to d, through TMA.
//
// Each warp sends its own 16 rows out, a PIECE of columns at a time, so there is no barrier. Where d is transposed, those
// would be lines of only 32 bytes. With STORE_ROWS of 64, a warpgroup therefore shares a buffer, and each warp sends a quarter of its lines.
// Stored rows of d must start and end on multiples of 16 bytes, except under WARPS_STORE,
// where the warp itself copies each piece out. So does a warp in whose rows a group ends.
#pragma once
#include "../epilogue.cuh"
#include "operands.cuh"

constexpr int D_SLABS = SLABS / STACKED;
constexpr int PIECES = ceil_div(WIDTH, PIECE) * D_SLABS;
constexpr int OUTPUTS = PIECE / 2;  // of a piece, for one lane

// All blocks of the cooperative schedule end their tiles together, and would wait for the L2 to
// take them. So where registers allow, pieces past the buffers' room leave during the next tile's main loop.
constexpr bool MAY_DEFER = !PINGPONG && !A::USES_REGISTERS && !is_fp8<Input> && sizeof(Output) <= 2 && SLABS * TILE_N <= 256 &&
                           EPILOGUE_CLASS != EpilogueClass::GENERAL;

// A residual whose rows are those of d takes the outputs' way backwards: from the L2 through a buffer into registers.
constexpr bool STAGES_C = EPILOGUE_CLASS == EpilogueClass::RESIDUAL && !D_TRANSPOSED;

// A piece is laid out as d is stored, under TMA's swizzle.
DEVICE Output* staged(u8* buffer, int row, int column) {
  constexpr int BYTES = (D_TRANSPOSED ? STORE_ROWS : PIECE) * sizeof(Output);
  const int line = D_TRANSPOSED ? column : row, byte = (D_TRANSPOSED ? row : column) * sizeof(Output);
  return reinterpret_cast<Output*>(buffer + line * BYTES + (byte ^ line / (128 / BYTES) % (BYTES / 16) * 16));
}

DEVICE void stage_outputs(u8* buffer, int first_row, const Packed<Output, OUTPUTS>& outputs) {
  const int lane = threadIdx.x % 32;
  if constexpr (sizeof(Output) == 2) {
#pragma unroll
    for (int j = 0; j < PIECE / 16; ++j) {
      const int row = D_TRANSPOSED ? first_row + lane / 8 % 2 * 8 : lane % 16;
      const int column = j * 16 + lane / 16 * 8 + (D_TRANSPOSED ? lane % 8 : 0);
      store_matrices<D_TRANSPOSED>(address_of(staged(buffer, row, column)), outputs.words + 4 * j);
    }
  } else {
    constexpr int ADJACENT = D_TRANSPOSED ? 1 : 2;
#pragma unroll
    for (int i = 0; i < OUTPUTS; i += ADJACENT) {
      store(staged(buffer, row_of(i), column_of(i)), outputs.part<ADJACENT>(i));
    }
  }
}

// What lies outside c repeats its last row, or its last eight columns.
DEVICE const Output* near_in_c(const Matmul& p, Origin corner, int row, int column) {
  return p.c.at(corner.batch, min(corner.row + row, p.m - 1), 0) + min(corner.column + column, p.n - 8);
}

DEVICE Packed<Output, OUTPUTS> staged_c(const Matmul& p, u8* buffer, Origin corner) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int pass = 0; pass < PIECE / 16; ++pass) {
    const int row = (pass * 32 + lane) * 8 / PIECE, column = lane * 8 % PIECE;
    copy_async<16>(address_of(staged(buffer, row, column)), near_in_c(p, corner, row, column));
  }
  copy_async_commit();
  copy_async_wait<0>();
  __syncwarp();
  Packed<Output, OUTPUTS> c;
#pragma unroll
  for (int j = 0; j < PIECE / 16; ++j) {
    load_matrices<false>(reinterpret_cast<u32 (&)[4]>(c.words[4 * j]), address_of(staged(buffer, lane % 16, j * 16 + lane / 16 * 8)));
  }
  return c;
}

// In runs of RUN elements, as far as the end of d or of the group.
template <int RUN> DEVICE void copy_out(const Matmul& p, u8* buffer, Origin corner) {
  constexpr int LENGTH = D_TRANSPOSED ? 16 : PIECE;
#pragma unroll 4
  for (int pass = 0; pass < PIECE / 2 / RUN; ++pass) {
    const int i = (pass * 32 + threadIdx.x % 32) * RUN, line = i / LENGTH, along = i % LENGTH;
    const int row = D_TRANSPOSED ? along : line, column = D_TRANSPOSED ? line : along;
    const Origin at = {corner.batch, corner.row + row, corner.column + column};
    if (at.row < Rows::end(corner, p.rows_of_d()) && at.column < Rows::end_of_columns(corner, p.n)) store(place_in_d(p, at), load<RUN>(staged(buffer, row, column)));
  }
}

// A lane holds the bias of its own rows; or of two adjacent columns of every 64, which shuffles
// hand to the lanes that need them.
struct LaneBias {
  static constexpr int COUNT = BY_ROW ? 2 * SLABS : ceil_div(WIDTH, 64), EACH = BY_ROW ? 1 : 2;
  Packed<Bias, EACH> held[COUNT];

  DEVICE LaneBias(const Matmul& p, Origin corner) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int row = i / 2 * 64 + row_of(2 * i), column = i * 64 + threadIdx.x % 32 * 2;
      held[i] = load_bias<EACH>(p, {corner.batch, corner.row + row, corner.column + column});
    }
  }

  // By row, for every slab; or by column, for the piece that starts at column `first`.
  using Widened = float[BY_ROW ? COUNT : OUTPUTS / 4][EACH];

  DEVICE void widen(Widened& bias, int first) const {
#pragma unroll
    for (int j = 0; j < sizeof bias / sizeof *bias; ++j) {
      const int eighth = first / 8 + j;
      widen_bias(held[BY_ROW ? j : eighth / 8], bias[j]);
#pragma unroll
      for (float& x : bias[j]) x = BY_ROW ? x : __shfl_sync(ALL_LANES, x, eighth % 8 * 4 + threadIdx.x % 4);
    }
  }
};

// The factors of a lane's own rows, and of two adjacent columns of every 64, as LaneBias has them.
struct LaneFactors {
  float rows[2 * SLABS], columns[ceil_div(WIDTH, 64)][2];

  DEVICE LaneFactors(const Matmul& p, Origin corner) {
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) rows[i] = Scales::of_row(p, corner.row + i / 2 * 64 + row_of(2 * i));
#pragma unroll
    for (int i = 0; i < sizeof columns / 4; ++i) columns[i / 2][i % 2] = Scales::of_column(p, corner.column + i / 2 * 64 + threadIdx.x % 32 * 2 + i % 2);
  }

  // Returns the factor of a lane's accumulator i, in the piece that starts at column `first`.
  DEVICE float of_column(int first, int i) const {
    if constexpr (!Scales::BY_COLUMN) return 1;
    const int eighth = first / 8 + i / 4;
    return __shfl_sync(ALL_LANES, columns[eighth / 8][i % 2], eighth % 8 * 4 + threadIdx.x % 4);
  }
};

// One warp's outputs on their way out.
template <bool DEFERS> struct StoreEpilogue {
  static constexpr int AT_ONCE = DEFERS && MAY_DEFER && STORE_BUFFERS < PIECES ? STORE_BUFFERS : PIECES;
  static constexpr int STORE_WARPS = STORE_ROWS / 16;  // that share a buffer
  using OwnBuffers = u8[STORE_BUFFERS][STORE_ROWS * PIECE * sizeof(Output)];
  using Buffers = OwnBuffers[4 * WARPGROUPS / STORE_WARPS];
  struct Prefetched {
    LaneBias bias;
    LaneFactors factors;

    DEVICE Prefetched(const Matmul& p, Origin corner) : bias(p, corner), factors(p, corner) {
      constexpr int LINES = ceil_div(WIDTH, 64);
#pragma unroll
      for (int first = 0; STAGES_C && first < 16 * SLABS * LINES; first += 32) {
        const int i = min(first + int(threadIdx.x % 32), 16 * SLABS * LINES - 1);
        prefetch_to_l2(near_in_c(p, corner, i / LINES / 16 * 64 + i / LINES % 16, i % LINES * 64));
      }
    }
  };

  const Matmul& p;
  const TensorMap& d;
  OwnBuffers& buffers;
  const u32 warp;
  Packed<Output, OUTPUTS> held[PIECES];
  Origin corner;
  int stored = PIECES, buffer = 0;

  DEVICE StoreEpilogue(const Matmul& p, const TensorMap& d, Buffers& all, u32 warp) : p(p), d(d), buffers(all[warp / STORE_WARPS]), warp(warp) {}

  // The last two pieces of a slab may overlap.
  DEVICE static int first_column(int piece) { return min(piece / D_SLABS * PIECE, WIDTH - PIECE); }
  DEVICE Origin corner_of(int piece) const {
    return {Rows::batch(corner), corner.row / STACKED + piece % D_SLABS * 64, corner.column + first_column(piece), corner.end};
  }

  // Finishes this warp's rows, which start at `first`.
  DEVICE void finish_tile(const Accumulators& acc, const Prefetched& fetched, Origin first) {
    store_rest();
    corner = first;
    LaneBias::Widened bias = {};
    float column_factors[OUTPUTS / 4][2];
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const int slab = piece % D_SLABS;
      const Origin at = corner_of(piece);
      if (EPILOGUE_CLASS != EpilogueClass::PLAIN && !slab) fetched.bias.widen(bias, first_column(piece));
      Accumulator x[OUTPUTS];
#pragma unroll
      for (int i = 0; i < OUTPUTS; ++i) {
        const int column = first_column(piece) / 2;
        x[i] = joined([&](int weight) { return STACKED == 2 ? acc[weight % SLABS][column + i] : acc[slab][column + weight * WIDTH / 2 + i]; });
        if (!slab && i % 4 < 2) column_factors[i / 4][i % 4] = fetched.factors.of_column(first_column(piece), i);
      }
      float c[OUTPUTS];
      if constexpr (STAGES_C) {
        await_buffer();
        unpack(staged_c(p, buffers[buffer], at), c);
      }
      auto bias_of = [&](int i) { return BY_ROW ? bias[2 * slab + i / 2 % 2][0] : bias[i / 4][i % 2]; };
      held[piece] = finish<STAGES_C>(
          p, x, [&](int i) { return fetched.factors.rows[2 * slab + i / 2 % 2] * column_factors[i / 4][i % 2]; },
          [&](int i) { return STAGES_C ? fmaf(c[i], p.beta, bias_of(i)) : bias_of(i); },
          [&](int i) { return Origin{at.batch, at.row + row_of(i), at.column + column_of(i)}; });
      if (piece < AT_ONCE) store_piece(piece);
    }
    stored = AT_ONCE;
  }

  DEVICE void store_next() {
    if (stored == PIECES) return;
#pragma unroll
    for (int piece = AT_ONCE; piece < PIECES; ++piece) {
      if (piece == stored) store_piece(piece);  // registers cannot be indexed
    }
    ++stored;
  }

  DEVICE void flush() {
    store_rest();
    tma_store_wait<0>();
  }

  DEVICE void store_rest() {
#pragma unroll 1
    while (stored < PIECES) store_next();
  }

  DEVICE void meet() const {
    if constexpr (STORE_WARPS > 1) named_barrier_sync(1 + WARPGROUPS + warp / 4, 128);
    else __syncwarp();
  }

  DEVICE void await_buffer() const {
    tma_store_wait<STORE_BUFFERS - 1>();
    meet();
  }

  DEVICE void store_piece(int piece) {
    const Origin at = corner_of(piece);
    // No branch here: one would keep the next piece's arithmetic from starting, at 4% of a short sum.
    await_buffer();
    const int share = warp % STORE_WARPS;
    stage_outputs(buffers[buffer], 16 * share, held[piece]);
    async_proxy_fence();
    meet();
    const int3 box = {D_TRANSPOSED ? at.row - 16 * share : at.column, D_TRANSPOSED ? at.column + share * (PIECE / 4) : at.row, at.batch};
    if constexpr (WARPS_STORE) {
      copy_out<1>(p, buffers[buffer], at);
    } else if ((Rows::END_ANYWHERE && at.row + 16 > at.end) || (Rows::COLUMNS_END_ANYWHERE && at.column + PIECE > at.end)) {
      copy_out<16 / sizeof(Output)>(p, buffers[buffer], at);
      tma_store_wait<0>();  // the wait above counts stores, and this was none
    } else {
      tma_store(d, box, address_of(buffers[buffer]) + share * 16 * PIECE * sizeof(Output));
    }
    buffer = (buffer + 1) % STORE_BUFFERS;
  }
};
