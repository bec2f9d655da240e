// Operand policies: how each format of a gets from memory to the tensor cores. A policy has:
//
//   BYTES, DEPTH   what it takes of a stage; and how many times 32 bytes of b go with 32 of its own
//   fetch          copies one step into a stage, and clips it at the matrix's edges
//   Stream         copies the steps that need no clipping, if STREAMS says that it can
//   Fragment       16 rows of one slice in registers: `load` reads them, and `multiply` uses them
//   Held           what `load` keeps of those rows from one slice to the next
//   Factors        what a step's fp8 accumulators are multiplied by as they leave the tensor cores
#pragma once
#include "../description.cuh"
#include "ptx/ampere.cuh"

constexpr int WARPS_N = TILE_N / WARP_N, THREADS = TILE_M / WARP_M * WARPS_N * 32;
constexpr int WIDTH = TILE_N / WEIGHTS, WARP_WIDTH = WARP_N / WEIGHTS;  // in d
constexpr int ELEMENT = sizeof(Input);
constexpr int TILE_K = K_BYTES / ELEMENT;

// One tile of a dense matrix in a stage. EXTENT is its size along m or n.
template <int EXTENT, bool K_MAJOR, bool IS_B> struct DenseTile {
  static constexpr int ROW_BYTES = K_MAJOR ? K_BYTES : EXTENT * ELEMENT;
  static constexpr int ROWS = K_MAJOR ? EXTENT : TILE_K, BYTES = EXTENT * K_BYTES;
  static constexpr int THREADS_PER_ROW = ROW_BYTES / VECTOR_BYTES;
  static constexpr int ROWS_PER_PASS = THREADS / THREADS_PER_ROW, PASSES = ROWS / ROWS_PER_PASS;
  static constexpr bool STREAMS = VECTOR_BYTES == 16;
  static_assert(THREADS % THREADS_PER_ROW == 0 && ROWS % ROWS_PER_PASS == 0);

  // Eight rows of one chunk column cover all banks. Shorter rows share one line of banks.
  DEVICE static int offset(int row, int byte) {
    const int line = ROW_BYTES < 128 ? row * ROW_BYTES / 128 % (ROW_BYTES / 16) : row % 8;
    return row * ROW_BYTES + (byte ^ line * 16);
  }

  // `first` and `size` are along m or n. What lies outside the operand becomes zero.
  DEVICE static void fetch(u8* to, const Matrix<const Input>& from, int batch, int first, int size,
                           int first_k, int k) {
    const int row = threadIdx.x / THREADS_PER_ROW, byte = threadIdx.x % THREADS_PER_ROW * VECTOR_BYTES;
    const int top = (K_MAJOR ? first : first_k) + row;
    const int column = (K_MAJOR ? first_k : first) + byte / ELEMENT;
    const int rows_left = (K_MAJOR ? size : k) - top;
    const int bytes = max(0, min(VECTOR_BYTES / ELEMENT, (K_MAJOR ? k : size) - column)) * ELEMENT;
    const Input* source = from.at(batch, top, column);
    // cp.async has no 2-byte form. Those loads all start before any store waits for one.
    Packed<Input, ceil_div(2, ELEMENT)> held[PASSES] = {};
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass, source += ROWS_PER_PASS * from.row_stride) {
      const int down = pass * ROWS_PER_PASS, valid = down < rows_left ? bytes : 0;
      if constexpr (VECTOR_BYTES >= 4) {
        copy_async<VECTOR_BYTES>(__cvta_generic_to_shared(to + offset(row + down, byte)), source, valid);
      } else if (valid == 2) {
        held[pass] = load<ceil_div(2, ELEMENT)>(source);
      } else if (ELEMENT == 1 && valid) {
        held[pass].set(0, load<1>(source).bits(0));
      }
    }
#pragma unroll
    for (int pass = 0; VECTOR_BYTES == 2 && pass < PASSES; ++pass) {
      store(reinterpret_cast<Input*>(to + offset(row + pass * ROWS_PER_PASS, byte)), held[pass]);
    }
  }

  // Fetches the steps before the last, one after another, with no test of an edge: what lies outside
  // repeats the last row or column, and its accumulators are not stored.
  struct Stream {
    const Input* sources[PASSES];
    i64 step_stride;

    DEVICE Stream(const Matrix<const Input>& from, int batch, int first, int size)
        : step_stride(K_MAJOR ? TILE_K : TILE_K * from.row_stride) {
      constexpr int RUN = ceil_div(VECTOR_BYTES, ELEMENT);
      const int row = threadIdx.x / THREADS_PER_ROW, column = threadIdx.x % THREADS_PER_ROW * RUN;
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        sources[pass] = K_MAJOR ? from.at(batch, min(first + row + pass * ROWS_PER_PASS, size - 1), column)
                                : from.at(batch, row + pass * ROWS_PER_PASS, min(first + column, (size - 1) / RUN * RUN));
      }
    }

    // The `part`-th of PARTS shares of a step.
    template <int PARTS> DEVICE void fetch(u32 to, int part, bool wanted) {
      const int row = threadIdx.x / THREADS_PER_ROW, byte = threadIdx.x % THREADS_PER_ROW * VECTOR_BYTES;
#pragma unroll
      for (int pass = PASSES * part / PARTS; pass < PASSES * (part + 1) / PARTS; ++pass) {
        const int down = pass * ROWS_PER_PASS;  // the swizzle repeats every eight rows
        if (wanted) copy_async<16>(to + offset(row + down % 8, byte) + down / 8 * 8 * ROW_BYTES, sources[pass]);
        sources[pass] += step_stride;
      }
    }
  };

  // Loads the i-th 16 rows of m or n from `first`, 32 bytes deep, as mma takes them: of a, registers
  // 0 and 2 hold the first eight rows; of b, 0 and 1. All but the XOR goes into an immediate offset.
  DEVICE static void load_fragment(u32 (&fragment)[4], const u8* tile, int first, int i, int slice) {
    const int lane = threadIdx.x % 32, eight = (IS_B ? lane / 16 : lane / 8 % 2) * 8, half = IS_B ? lane / 8 % 2 : lane / 16;
    const u32 base = __cvta_generic_to_shared(tile);
    if constexpr (K_MAJOR) {
      const u32 own = offset(first + eight + lane % 8, half * 16);
      load_matrices<false>(fragment, base + (own ^ slice * 32) + i * 16 * ROW_BYTES);
    } else if constexpr (ELEMENT == 2) {
      const u32 own = offset(half * 8 + lane % 8, (first + eight) * 2);
      load_matrices<true>(fragment, base + (own ^ i * 32) + slice * 16 * ROW_BYTES);
    } else {  // ldmatrix transposes 16-bit elements alone
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const int k = (slice * 32 + (IS_B ? r % 2 : r / 2) * 16 + lane % 4 * 4) / ELEMENT;
        const int row = first + i * 16 + (IS_B ? r / 2 : r % 2) * 8 + lane / 4;
        Packed<Input, 4 / ELEMENT> word = {};
#pragma unroll
        for (int j = 0; j < 4 / ELEMENT; ++j) {
          word.set(j, load<1>(reinterpret_cast<const Input*>(tile + offset(k + j, row * ELEMENT))).bits(0));
        }
        fragment[r] = word.words[0];
      }
    }
  }
};

template <class Format> struct Operand;

struct Unscaled {
  DEVICE Unscaled(const Matmul&, Origin, int) {}
  DEVICE Accumulator applied(Accumulator sum, int, int) const { return sum; }
};

template <> struct Operand<Dense> : DenseTile<TILE_M, A_K_MAJOR, false> {
  static constexpr int DEPTH = 1;
  using Factors = Unscaled;
  struct Held {};

  struct Fragment {
    u32 values[4];

    DEVICE void load(Held&, const u8* tile, int first, int i, int slice) { load_fragment(values, tile, first, i, slice); }
    DEVICE void multiply(Accumulator (&acc)[4], const u32 (&b)[2]) const { mma<Input>(acc, values, b); }
  };
};

// One tile of an operand that arrives as whole slabs.
template <class Kind> struct SlabTile {
  static constexpr int BYTES = TILE_M / 64 * sizeof(Kind);
  static constexpr bool STREAMS = false;
  using Factors = Unscaled;

  DEVICE static void fetch(u8* to, const Slabs<Kind>& from, int batch, int first, int, int first_k, int k) {
    if (first_k >= k) return;
    const u8* source = reinterpret_cast<const u8*>(&from.at(batch, first, u32(first_k) / Kind::DEPTH));
#pragma unroll
    for (int pass = 0; pass < ceil_div(BYTES, THREADS * 16); ++pass) {
      const int byte = (pass * THREADS + threadIdx.x) * 16;
      if (byte < BYTES) copy_async<16>(__cvta_generic_to_shared(to + byte), source + byte, 16);
    }
  }

  struct Stream {
    DEVICE Stream(const Slabs<Kind>&, int, int, int) {}
    template <int PARTS> DEVICE void fetch(u32, int, bool) {}
  };
};

// A 2:4 operand takes mma.sp.
template <> struct Operand<Sparse> : SlabTile<Slab> {
  static constexpr int DEPTH = 2;
  struct Held {};

  struct Fragment {
    u32 values[4], metadata;

    DEVICE void load(Held&, const u8* tile, int first, int i, int slice) {
      const int lane = threadIdx.x % 32, row = first + i * 16;
      const Slab& slab = reinterpret_cast<const Slab*>(tile)[row / 64];
      const int at = Slab::value_offset(row % 64 + lane % 16, slice * 32 + lane / 16 * 16);
      load_matrices<false>(values, __cvta_generic_to_shared(slab.values + at));
      metadata = slab.lane_metadata(row % 64, slice);
    }
    DEVICE void multiply(Accumulator (&acc)[4], const u32 (&b)[4]) const { mma<Input>(acc, values, b, metadata); }
  };
};

template <> struct Operand<BlockScaled> : Operand<Dense> {
  // The scales of a lane's rows, for the warp whose tile has this `corner`, in the step from `first_k`.
  struct Factors {
    float of_rows[WARP_M / 8];

    DEVICE Factors(const Matmul& p, Origin corner, int first_k) {
      const int block = first_k / SCALE_BLOCK;
#pragma unroll
      for (int i = 0; i < WARP_M / 8; ++i) {
        of_rows[i] = *p.block_scale_a(block, corner.row + i * 8 + threadIdx.x % 32 / 4) * *p.block_scale_b(block, corner);
      }
    }
    DEVICE float applied(float sum, int fragment, int i) const { return sum * of_rows[2 * fragment + i / 2]; }
  };
};

#ifdef GROUP_SIZE
#include "four_bit.cuh"
#endif

using A = Operand<A_FORMAT>;
using B = DenseTile<WIDTH, B_K_MAJOR, true>;  // of each weight
