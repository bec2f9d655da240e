// The pipeline of STAGES buffers between the thread that fetches and the warps that multiply.
//
// A cluster's blocks take neighbouring tiles; each fetches its share of the operand that they have
// in common, for all. A SPARSE a arrives as whole slabs, with its metadata. Rows of a dense
// operand must start on multiples of 16 bytes.
#pragma once
#include "store.cuh"

enum { UNSPLIT, IN_CLUSTER, IN_WORKSPACE };  // where the parts of a split k are added: SPLIT_K

constexpr int LINE = 128;  // bytes in a row of shared memory: the width of the swizzle
constexpr int TILE_K = LINE / sizeof(Input);
constexpr int SLICES = SPARSE ? 2 : 4;  // wgmmas along a stage's k
constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int A_BYTES = SPARSE ? TILE_M / 64 * sizeof(Slab) : TILE_M * LINE;
constexpr int B_OFFSET = ceil_div(A_BYTES, 1024) * 1024;
static_assert(CLUSTER_M == 1 || CLUSTER_N == 1, "a multicast goes to the whole cluster");

struct Shared {
  u8 stages[STAGES][B_OFFSET + TILE_N * LINE];
  StoreBuffers store_buffers[8];                       // by multiplying warp
  u64 full[STAGES], empty[STAGES], gathered;  // mbarriers
};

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

// One operand's tile in a stage, EXTENT along m or n, fetched in equal parts by SHARERS blocks.
// It is made of panels one LINE wide: a single one if k-major, else one for every 64 of EXTENT.
template <int EXTENT, bool K_MAJOR, int SHARERS> struct Operand {
  static_assert(K_MAJOR || EXTENT % 64 == 0);
  static constexpr int PANELS = K_MAJOR ? 1 : EXTENT / 64, PANEL_ROWS = K_MAJOR ? EXTENT : TILE_K;

  DEVICE static void prefetch(const TensorMap& map) { tma_prefetch(map); }

  DEVICE static void fetch(u32 to, const TensorMap& map, int batch, int first, u32 step, u32 full) {
    const int part = blockIdx.x % SHARERS * (PANEL_ROWS / SHARERS), first_k = step * TILE_K;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const u32 target = to + (panel * PANEL_ROWS + part) * LINE;
      const int3 at = K_MAJOR ? int3{first_k, first + part, batch}
                              : int3{first + panel * 64, first_k + part, batch};
      if constexpr (SHARERS > 1) tma_multicast(target, map, at, full, (1 << SHARERS) - 1);
      else tma_load(target, map, at, full);
    }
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
  DEVICE static void prefetch(const Compressed&) {}

  DEVICE static void fetch(u32 to, const Compressed& from, int batch, int first, u32 step, u32 full) {
    constexpr int PART = A_BYTES / CLUSTER_N;
    const int part = blockIdx.x % CLUSTER_N * PART;
    const u8* source = from.at(batch, first, step).values + part;
    if constexpr (CLUSTER_N > 1) tma_multicast(to + part, source, PART, full, (1 << CLUSTER_N) - 1);
    else tma_load(to, source, PART, full);
  }

  // As for a dense operand, with rows of 64 bytes and their swizzle.
  DEVICE static u64 descriptor(u32 tile) { return (tile & 0x3ffff) / 16 | 1 << 16 | 32ull << 32 | 2ull << 62; }
  DEVICE static u64 step_to(int slab, int slice) { return (slab * sizeof(Slab) + slice * 32) / 16; }
};

using A = Either<SPARSE, SparseOperand, Operand<TILE_M, A_K_MAJOR, CLUSTER_N>>;
using B = Operand<TILE_N, B_K_MAJOR, CLUSTER_M>;
using SourceOfA = Either<SPARSE, Compressed, TensorMap>;

// The tiles that fall to this block, and its steps along k. A cluster's last tile may lie wholly
// outside d. Under SPLIT_K, `parts` blocks have one tile between them, and share out its steps.
// Where they meet in the workspace, neighbouring blocks take the same steps, to read the same operands.
struct TileScheduler {
  TileOrder<TILE_M * CLUSTER_M, TILE_N * CLUSTER_N> order;
  u32 total, parts, part, first_step, steps;

  DEVICE TileScheduler(const Product& p, int band, int splits)
      : order(p, band), total(order.tiles_per_batch() * p.batches), parts(SPLIT_K ? splits : 1),
        part(SPLIT_K == IN_WORKSPACE ? blockIdx.x / total : blockIdx.x % parts) {
    const u32 all = ceil_div(p.k, TILE_K), each = all / parts, over = all % parts;
    first_step = each * part + min(part, over);
    steps = each + (part < over);
  }

  DEVICE u32 first() const { return SPLIT_K == IN_WORKSPACE ? blockIdx.x % total : blockIdx.x / (CLUSTER * parts); }
  DEVICE u32 stride() const { return SPLIT_K ? total : gridDim.x / CLUSTER; }
  DEVICE Origin operator[](u32 index) const {
    const Origin cluster = order[index];
    return {cluster.batch, cluster.row + int(blockIdx.x % CLUSTER_M * TILE_M),
            cluster.column + int(blockIdx.x % CLUSTER_N * TILE_N)};
  }
};

DEVICE void produce(const Product& p, const TileScheduler& scheduler, Shared& shared, const SourceOfA& a,
                    const TensorMap& b) {
  PipelineState state;
  // Every other tile starts where the last ones ended, at what the L2 still holds of the operands.
  // Ping-pong is for short sums, which gain nothing by it.
  bool backwards = false;
  for (u32 index = scheduler.first(); index < scheduler.total; index += scheduler.stride(), backwards ^= !PINGPONG) {
    const Origin tile = scheduler[index];
    const int a_batch = p.a.batch_stride ? tile.batch : 0, b_batch = p.b.batch_stride ? tile.batch : 0;
    pdl_wait();
#pragma unroll 1
    for (u32 done = 0; done < scheduler.steps; ++done, state.next()) {
      const u32 step = scheduler.first_step + (backwards ? scheduler.steps - 1 - done : done);
      const u32 stage = address_of(shared.stages[state.stage]), full = address_of(&shared.full[state.stage]);
      mbarrier_wait(address_of(&shared.empty[state.stage]), state.parity ^ 1);
      mbarrier_arrive_expecting(full, A_BYTES + TILE_N * LINE);
      A::fetch(stage, a, a_batch, tile.row, step, full);
      B::fetch(stage + B_OFFSET, b, b_batch, tile.column, step, full);
    }
  }
  // The block has to outlive the others' signals to it.
#pragma unroll 1
  for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, state.next()) {
    mbarrier_wait(address_of(&shared.empty[state.stage]), state.parity ^ 1);
  }
}

// Tells every block that writes to the stage that this warp is done with it.
DEVICE void release(Shared& shared, int stage) {
  const int lane = threadIdx.x % 32;
  if (lane >= CLUSTER) return;
  if constexpr (CLUSTER > 1) mbarrier_arrive_at(address_of(&shared.empty[stage]), lane);
  else mbarrier_arrive(address_of(&shared.empty[stage]));
}
