// Operand policies: how each format of a gets from memory to the tensor cores. A policy has:
//
//   Source              the kernel's parameter that says where a is
//   BYTES, SLICES       what it takes of a stage, and the number of wgmmas along a stage's k
//   GROUP_BYTES         how far one warpgroup's rows lie from the next one's
//   LINES, PARTS        a stage's depth in lines of b; and the groups in which its wgmmas are issued
//   STEPS_IN_128        the stages that hold 128 terms of 8-bit elements
//   USES_REGISTERS      whether a wgmma in flight goes on reading registers beside its accumulators
//   prefetch, warm      calls that start the first loads early
//   bytes, fetch        for the producer thread: the bytes of a step, and the copies that bring them
//   descriptor          for a consumer warp: the descriptor of its rows in the first stage
//   Fragment            what a consumer warp holds of one stage: `load` reads it, `prepare` readies a part, and `multiply` uses it
//   SideData            what a second producer warp adds to each stage, if SIDE_LANES of it are needed
//   SideFetcher         that warp's copies for one tile
//   Factors             what a partial sum is multiplied by as it leaves the tensor cores
#pragma once
#include "ptx/ampere.cuh"
#include "ptx/wgmma.cuh"
#include "tma_tile.cuh"

using SlabAccumulators = Accumulator[TILE_N / 2];

template <class Format> struct Operand;

struct NoSideData {
  static constexpr int SIDE_LANES = 0;
  struct SideData {};
  struct SideFetcher {
    DEVICE SideFetcher(const Matmul&, Origin) {}
    DEVICE void fetch(SideData&, u32) const {}
  };
  struct Factors {
    DEVICE Factors(const SideData&, int, int) {}
    DEVICE Accumulator applied(Accumulator sum, int) const { return sum; }
  };
};

template <> struct Operand<Dense> : TmaTile<TILE_M, A_K_MAJOR, CLUSTER_N, Rows::END_ANYWHERE>, NoSideData {
  using Source = TensorMap;
  static constexpr int GROUP_BYTES = GROUP_ROWS * LINE, SLICES = 4, LINES = 1, PARTS = 1, STEPS_IN_128 = 1;
  static constexpr bool USES_REGISTERS = false;

  DEVICE Operand(const TensorMap& whole, const TensorMap& edge, Maps, int batch, int first, int size)
      : TmaTile(whole, edge, multicast_of_a(), batch, first, size) {}

  struct Fragment {
    DEVICE void load(const u8*, int) {}
    DEVICE void prepare(int) {}
    DEVICE void multiply(SlabAccumulators& acc, u64 a, u64 b, int slab, int slice, bool accumulate) const {
      wgmma<Input, A_K_MAJOR, B_K_MAJOR, false>(acc, a + step_to(slab, slice, SLICES), b, 0, accumulate);
    }
  };
};

#if HAS_UP && STACKED == 2
// A stage has the gate's rows, and then the same rows of the up weight. A warpgroup takes a slab of each.
template <> struct Operand<Stacked> : NoSideData {
  using Half = TmaTile<TILE_M / 2, A_K_MAJOR, CLUSTER_N>;
  using Source = TensorMap;
  static constexpr int BYTES = 2 * Half::BYTES, GROUP_BYTES = 64 * LINE, SLICES = 4, LINES = 1, PARTS = 1, STEPS_IN_128 = 1;
  static constexpr bool USES_REGISTERS = false;

  const Half gate, up;

  DEVICE Operand(const TensorMap& whole, const TensorMap& edge, Maps of_up, int batch, int first, int size)
      : gate(whole, edge, multicast_of_a(), batch, first / 2, size / 2), up(of_up.whole, of_up.edge, multicast_of_a(), batch, first / 2, size / 2) {}

  DEVICE static void prefetch(const TensorMap& map) { Half::prefetch(map); }
  DEVICE static void warm(const Stacked::Stored& from, int batch, int first, int size, u32 step, int k, int line) {
    Half::warm(from, batch, first / 2, size / 2, step, k, line);
  }
  DEVICE static u64 descriptor(u32 tile) { return Half::descriptor(tile); }

  DEVICE int bytes() const { return 2 * gate.bytes(); }
  DEVICE void fetch(u32 to, u32 step, u32 full) const {
    gate.fetch(to, step, full);
    up.fetch(to + Half::BYTES, step, full);
  }

  struct Fragment : Operand<Dense>::Fragment {
    DEVICE void multiply(SlabAccumulators& acc, u64 a, u64 b, int slab, int slice, bool accumulate) const {
      Operand<Dense>::Fragment::multiply(acc, a + slab * Half::BYTES / 16, b, 0, slice, accumulate);
    }
  };
};
#endif

// One tile of an operand that arrives as whole slabs.
template <class Kind> struct SlabTile : NoSideData {
  using Source = Slabs<Kind>;
  static constexpr int BYTES = TILE_M / 64 * sizeof(Kind), GROUP_BYTES = BYTES / TILE_GROUPS;

  const Source& from;
  const Multicast multicast;
  const int batch, first;

  DEVICE SlabTile(const Source& from, const TensorMap&, Maps, int batch, int first, int)
      : from(from), multicast(multicast_of_a()), batch(batch), first(first) {}

  DEVICE static void prefetch(const Source&) {}

  DEVICE int bytes() const { return BYTES; }

  DEVICE void fetch(u32 to, u32 step, u32 full) const {
    constexpr int SHARE = BYTES / CLUSTER_N;
    const int share = multicast.place * SHARE;
    const u8* source = reinterpret_cast<const u8*>(&from.at(batch, first, step)) + share;
    if constexpr (CLUSTER_N > 1) tma_multicast(to + share, source, SHARE, full, multicast.ranks);
    else tma_load(to, source, SHARE, full);
  }
};

// A 2:4 operand has its metadata in each slab.
template <> struct Operand<Sparse> : SlabTile<Slab> {
  using SlabTile::SlabTile;
  static constexpr int SLICES = 2, LINES = 1, PARTS = 1, STEPS_IN_128 = 2;
  static constexpr bool USES_REGISTERS = true;

  template <class... Any> DEVICE static void warm(const Any&...) {}

  // It is like a dense operand's, with rows of 64 bytes and their swizzle.
  DEVICE static u64 descriptor(u32 tile) { return (tile & 0x3ffff) / 16 | 1 << 16 | 32ull << 32 | 2ull << 62; }

  struct Fragment {
    u32 metadata[SLABS][SLICES];

    DEVICE void load(const u8* rows, int warp) {
#pragma unroll
      for (int i = 0; i < SLICES * SLABS; ++i) {
        const int slab = i % SLABS, slice = i / SLABS;
        metadata[slab][slice] = reinterpret_cast<const Slab*>(rows)[slab].lane_metadata(warp % 4 * 16, slice);
      }
    }
    DEVICE void prepare(int) {}
    template <class T = Input>
    DEVICE void multiply(SlabAccumulators& acc, u64 a, u64 b, int slab, int slice, bool accumulate) const {
      wgmma<T, A_K_MAJOR, B_K_MAJOR, true>(acc, a + (slab * sizeof(Slab) + slice * 32) / 16, b, metadata[slab][slice], accumulate);
    }
  };
};

// Block scales travel with their stage, since a step is a block of k, and a tile lies within one block of n.
// A warp of their own fetches them: TMA would need m to be a multiple of 4, and groups to start on one.
template <> struct Operand<BlockScaled> : Operand<Dense> {
  using Operand<Dense>::Operand;
  static constexpr int SIDE_LANES = 32;
  struct SideData { float rows[TILE_M], column; };

  struct SideFetcher {
    const float *rows, *column;  // of the first step
    const u32 all_rows;
    const int inside;  // rows, from this lane's first on

    DEVICE SideFetcher(const Matmul& p, Origin tile)
        : rows(p.block_scale_a(0, tile.row + threadIdx.x % 32)), column(p.block_scale_b(0, tile)), all_rows(p.all_rows),
          inside(Rows::end(tile, p.m) - tile.row - threadIdx.x % 32) {}

    DEVICE void fetch(SideData& scales, u32 step) const {
      const u32 to = address_of(scales.rows) + threadIdx.x % 32 * 4;
      const float* from = rows + u64(step) * all_rows;
#pragma unroll
      for (int row = 0; row < TILE_M; row += 32) copy_async<4>(to + 4 * row, from + row, row < inside ? 4 : 0);
      if (threadIdx.x % 32 == 0) copy_async<4>(address_of(&scales.column), column + step, 4);
    }
  };

  // The scales of a lane's two rows in one slab.
  struct Factors {
    float of_rows[2];

    DEVICE Factors(const SideData& scales, int slab, int warp) {
      const float* rows = scales.rows + warp / 4 * GROUP_ROWS + slab * 64 + warp % 4 * 16;
#pragma unroll
      for (int i = 0; i < 2; ++i) of_rows[i] = rows[row_of(2 * i)] * scales.column;
    }
    DEVICE float applied(float sum, int i) const { return sum * of_rows[i / 2 % 2]; }
  };
};

#ifdef GROUP_SIZE
#include "four_bit.cuh"
#endif

using A = Operand<A_FORMAT>;
using B = TmaTile<WIDTH, B_K_MAJOR, CLUSTER_M, Rows::COLUMNS_END_ANYWHERE>;  // one line of one weight
