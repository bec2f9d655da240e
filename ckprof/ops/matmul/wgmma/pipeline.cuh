// The pipeline of STAGES buffers between the thread that fetches and the warps that multiply.
//
// A cluster's blocks take neighbouring tiles; each fetches its share of the operand that they have
// in common, for all. A SPARSE a arrives as whole slabs, with its metadata. Rows of a dense
// operand must start on multiples of 16 bytes.
#pragma once
#include "tile.cuh"

constexpr int LINE = 128;  // bytes in a row of shared memory: the width of the swizzle
constexpr int TILE_K = LINE / sizeof(Input);
constexpr int SLICES = SPARSE ? 2 : 4;  // wgmmas along a stage's k
constexpr int A_BYTES = SPARSE ? TILE_M / 64 * sizeof(Slab) : TILE_M * LINE;
constexpr int B_OFFSET = ceil_div(A_BYTES, 1024) * 1024;

using StageBuffers = u8[STAGES][B_OFFSET + TILE_N * LINE];
struct Barriers { u64 full[STAGES], empty[STAGES], gathered; };
struct StageScales { float rows[TILE_M], column; };

// A place in the pipeline, and the parity of the laps before it.
struct PipelineState {
  int stage = 0, parity = 0;

  DEVICE void next() {
    if (++stage == STAGES) {
      stage = 0;
      parity ^= 1;
    }
  }
  DEVICE void skip(u32 steps) {
    parity ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};

struct Pipeline {
  StageBuffers& stages;
  Barriers& barriers;
  StageScales (&scales)[STAGES];

  DEVICE u32 full(int stage) const { return address_of(&barriers.full[stage]); }
  DEVICE u32 empty(int stage) const { return address_of(&barriers.empty[stage]); }

  DEVICE void init() const {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      mbarrier_init(full(stage), SCALED_BY == Scale::BLOCK ? 1 + 32 : 1);
      mbarrier_init(empty(stage), TILE_WARPS * CLUSTER);
    }
  }

  DEVICE void await_empty(PipelineState state) const { mbarrier_wait(empty(state.stage), state.parity ^ 1); }

  // Tells every block of the cluster that this warp is done with the stage.
  DEVICE void release(int stage) const {
    const int lane = threadIdx.x % 32;
    if (lane >= CLUSTER) return;
    if constexpr (CLUSTER > 1) mbarrier_arrive_at(empty(stage), lane);
    else mbarrier_arrive(empty(stage));
  }
};

// The blocks of a cluster that fetch one operand together, each its share for all.
struct Sharers {
  u32 place;  // of this block among them
  u16 ranks;
};

DEVICE Sharers sharers_of_a() { return {rank_n(), u16(((1 << CLUSTER) - 1) / ((1 << CLUSTER_M) - 1) << rank_m())}; }
DEVICE Sharers sharers_of_b() { return {rank_m(), u16(((1 << CLUSTER_M) - 1) << rank_n() * CLUSTER_M)}; }

// One operand's tile in a stage, EXTENT along m or n, fetched in equal shares by SHARERS blocks.
// It is made of panels one LINE wide: a single one if k-major, else one for every 64 of EXTENT.
//
// TMA is slow to fill whole rows past a matrix's edge, so that is never asked of it: `edge` has a box
// that ends with the last row. The stage keeps stale data there, whose sums are not stored.
// No box can end with a group, whose last share so runs on into the next group's rows.
template <int EXTENT, bool K_MAJOR, int SHARERS, bool WHOLE_SHARES = false> struct Operand {
  static_assert(K_MAJOR || EXTENT % 64 == 0);
  static constexpr int PANELS = K_MAJOR ? 1 : EXTENT / 64, PANEL_ROWS = K_MAJOR ? EXTENT : TILE_K;
  static constexpr int SHARE = PANEL_ROWS / SHARERS;
  using Source = TensorMap;

  const TensorMap &whole, &edge;
  const Sharers sharers;
  const int batch, first, inside;  // of the tile's EXTENT, so many lie in the matrix

  DEVICE Operand(const TensorMap& whole, const TensorMap& edge, Sharers sharers, int batch, int first, int size)
      : whole(whole), edge(edge), sharers(sharers), batch(batch), first(first), inside(rounded(max(0, min(EXTENT, size - first)))) {}

  DEVICE static int rounded(int rows) { return WHOLE_SHARES ? ceil_div(rows, SHARE) * SHARE : rows; }

  DEVICE static void prefetch(const TensorMap& map) { tma_prefetch(map); }

  DEVICE int bytes() const { return (K_MAJOR ? inside : ceil_div(inside, 64) * TILE_K) * LINE; }

  DEVICE void fetch(u32 to, u32 step, u32 full) const {
    const int share = sharers.place * SHARE, first_k = step * TILE_K;
    const TensorMap& map = K_MAJOR && inside < share + SHARE ? edge : whole;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      if ((K_MAJOR ? share : panel * 64) >= inside) break;
      const u32 target = to + (panel * PANEL_ROWS + share) * LINE;
      const int3 at = K_MAJOR ? int3{first_k, first + share, batch} : int3{first + panel * 64, first_k + share, batch};
      if constexpr (SHARERS > 1) tma_multicast(target, map, at, full, sharers.ranks);
      else tma_load(target, map, at, full);
    }
  }

  // Asks the L2 for a step's lines, one for each of 256 threads.
  DEVICE static void warm(const Matrix<const Input>& from, int batch, int first, int size, u32 step, int k, int line) {
    const int across = first + (K_MAJOR ? line : line % PANELS * 64), along = step * TILE_K + (K_MAJOR ? 0 : line / PANELS);
    if (line >= EXTENT || across >= size || along >= k) return;
    prefetch_to_l2(K_MAJOR ? from.at(batch, across, along) : from.at(batch, along, across));
  }

  // A wgmma descriptor counts in 16 bytes: the address, the step between panels, the step between
  // groups of eight rows. Its top bits select the 128-byte swizzle.
  DEVICE static u64 descriptor(u32 tile) {
    constexpr u64 PANEL_STEP = K_MAJOR ? 1 : PANEL_ROWS * LINE / 16, GROUP_STEP = 8 * LINE / 16;
    return (tile & 0x3ffff) / 16 | PANEL_STEP << 16 | GROUP_STEP << 32 | 1ull << 62;
  }

  // What to add to a descriptor for a later slab of 64, and a later slice of k.
  DEVICE static u64 step_to(int slab, int slice) {
    return (slab * 64 * LINE + slice * (K_MAJOR ? LINE : TILE_K * LINE) / SLICES) / 16;
  }
};

struct SparseOperand {
  using Source = Compressed;

  const Compressed& from;
  const Sharers sharers;
  const int batch, first;

  DEVICE SparseOperand(const Compressed& from, const TensorMap&, Sharers sharers, int batch, int first, int)
      : from(from), sharers(sharers), batch(batch), first(first) {}

  DEVICE static void prefetch(const Compressed&) {}
  template <class... Any> DEVICE static void warm(const Any&...) {}

  DEVICE int bytes() const { return A_BYTES; }

  DEVICE void fetch(u32 to, u32 step, u32 full) const {
    constexpr int SHARE = A_BYTES / CLUSTER_N;
    const int share = sharers.place * SHARE;
    const u8* source = from.at(batch, first, step).values + share;
    if constexpr (CLUSTER_N > 1) tma_multicast(to + share, source, SHARE, full, sharers.ranks);
    else tma_load(to, source, SHARE, full);
  }

  // As for a dense operand, with rows of 64 bytes and their swizzle.
  DEVICE static u64 descriptor(u32 tile) { return (tile & 0x3ffff) / 16 | 1 << 16 | 32ull << 32 | 2ull << 62; }
  DEVICE static u64 step_to(int slab, int slice) { return (slab * sizeof(Slab) + slice * 32) / 16; }
};

using A = Either<SPARSE, SparseOperand, Operand<TILE_M, A_K_MAJOR, CLUSTER_N, GROUPED>>;
using B = Operand<WIDTH, B_K_MAJOR, CLUSTER_M>;

struct Sources {
  const A::Source& a;
  const TensorMap &a_edge, &b, &b_edge, &up, &up_edge;
};

// Fills the stages of one tile.
struct OperandFetcher {
  const A a;
  const B b, up;

  DEVICE OperandFetcher(const Product& p, Origin tile, const Sources& from)
      : a(from.a, from.a_edge, sharers_of_a(), p.a.batch_stride ? tile.batch : 0, tile.row, GROUPED ? tile.end : p.m),
        b(from.b, from.b_edge, sharers_of_b(), p.b.batch_stride ? tile.batch : 0, tile.column, p.n),
        up(from.up, from.up_edge, b.sharers, b.batch, tile.column, p.n) {}

  DEVICE void fetch(const Pipeline& pipeline, PipelineState state, u32 step) const {
    const u32 stage = address_of(pipeline.stages[state.stage]), full = pipeline.full(state.stage);
    pipeline.await_empty(state);
    mbarrier_arrive_expecting(full, a.bytes() + SUMS * b.bytes());
    a.fetch(stage, step, full);
    b.fetch(stage + B_OFFSET, step, full);
    if (GATED) up.fetch(stage + B_OFFSET + WIDTH * LINE, step, full);
  }
};
