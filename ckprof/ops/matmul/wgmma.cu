// A persistent, warp-specialised product for Hopper.
//
// One thread of the first warpgroup feeds a ring of STAGES buffers through the copy engine. Two
// more warpgroups multiply, in one of two schedules:
//   cooperative   they split each tile's rows. The largest tiles fit, but the tensor cores idle
//                 during the epilogue.
//   PINGPONG      each takes every other tile, and they use the tensor cores in turns, so that
//                 one's epilogue hides behind the other's sums.
// A cluster of two blocks takes neighbouring tiles; each block fetches half of the operand that
// they share, for both. A SPARSE a arrives as whole slabs, with its metadata. Rows of a dense
// operand must start on multiples of 16 bytes; wgmma_store.cuh has the rules for d.
#include "ptx/wgmma.cuh"
#include "wgmma_store.cuh"

constexpr int LINE = 128;  // bytes in a row of shared memory: the width of the swizzle
constexpr int TILE_K = LINE / sizeof(Input);
constexpr int SLICES = SPARSE ? 2 : 4;  // wgmmas along a stage's k
constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int A_BYTES = SPARSE ? TILE_M / 64 * sizeof(Slab) : TILE_M * LINE;
constexpr int B_OFFSET = ceil_div(A_BYTES, 1024) * 1024;
static_assert(CLUSTER_M == 1 || CLUSTER_N == 1, "a multicast goes to the whole cluster");

struct Shared {
  u8 stages[STAGES][B_OFFSET + TILE_N * LINE];
  Outgoing outgoing[8];             // by multiplying warp
  u64 full[STAGES], empty[STAGES];  // mbarriers
};

// A place in the ring, and the parity of the laps before it.
struct Slot {
  int stage = 0, parity = 0;

  DEVICE void next() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  DEVICE void skip(u32 steps) {
    parity ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};

// One operand's tile in a stage, EXTENT along m or n, fetched in equal parts by SHARERS blocks.
// It is made of panels one LINE wide: a single one if k-major, else one for every 64 of EXTENT.
template <int EXTENT, bool K_MAJOR, int SHARERS> struct Operand {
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

// The tiles that fall to this block. A cluster's last tile may lie wholly outside d.
struct Work {
  TileOrder<TILE_M * CLUSTER_M, TILE_N * CLUSTER_N> order;
  u32 total, steps;

  DEVICE Work(const Product& p, int band)
      : order(p, band), total(order.tiles_per_batch() * p.batches), steps(ceil_div(p.k, TILE_K)) {}

  DEVICE static u32 first() { return blockIdx.x / CLUSTER; }
  DEVICE static u32 stride() { return gridDim.x / CLUSTER; }
  DEVICE Origin operator[](u32 index) const {
    const Origin cluster = order[index];
    return {cluster.batch, cluster.row + int(blockIdx.x % CLUSTER_M * TILE_M),
            cluster.column + int(blockIdx.x % CLUSTER_N * TILE_N)};
  }
};

DEVICE void produce(const Product& p, const Work& work, Shared& shared, const SourceOfA& a,
                    const TensorMap& b) {
  Slot slot;
  for (u32 index = work.first(); index < work.total; index += work.stride()) {
    const Origin tile = work[index];
    const int a_batch = p.a.batch_stride ? tile.batch : 0, b_batch = p.b.batch_stride ? tile.batch : 0;
#pragma unroll 1
    for (u32 step = 0; step < work.steps; ++step, slot.next()) {
      const u32 stage = address_of(shared.stages[slot.stage]), full = address_of(&shared.full[slot.stage]);
      mbarrier_wait(address_of(&shared.empty[slot.stage]), slot.parity ^ 1);
      mbarrier_arrive_expecting(full, A_BYTES + TILE_N * LINE);
      A::fetch(stage, a, a_batch, tile.row, step, full);
      B::fetch(stage + B_OFFSET, b, b_batch, tile.column, step, full);
    }
  }
}

// Tells every block that writes to the stage that this warp is done with it.
DEVICE void release(Shared& shared, int stage) {
  const int lane = threadIdx.x % 32;
  if (lane >= CLUSTER) return;
  if constexpr (CLUSTER > 1) mbarrier_arrive_at(address_of(&shared.empty[stage]), lane);
  else mbarrier_arrive(address_of(&shared.empty[stage]));
}

// Sums `steps` stages for COUNT of this warpgroup's slabs, from `from`; the last slab frees them.
// Each batch of wgmmas stays in flight while the next is issued. A dense batch is a whole stage. A
// sparse one is a slice, so that one slice's metadata can be loaded while the other's is in use.
template <int COUNT>
DEVICE void sum_stages(Sum (&sums)[COUNT][TILE_N / 2], int from, Shared& shared, Slot& slot, u32 steps, int warp) {
  constexpr int BATCH = SPARSE ? 1 : SLICES;
  const int group = warp / 4, first_slab = (PINGPONG ? 0 : group * SLABS) + from;
  const bool frees = from + COUNT == SLABS;
  if (PINGPONG) named_barrier_sync(1 + group, 256);  // wait for this group's turn
  int previous = 0;
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step, previous = slot.stage, slot.next()) {
    const u8* stage = shared.stages[slot.stage];
    const u8* rows = stage + first_slab * (A_BYTES / (TILE_M / 64));
    const u64 a = A::descriptor(address_of(rows)), b = B::descriptor(address_of(stage) + B_OFFSET);
    mbarrier_wait(address_of(&shared.full[slot.stage]), slot.parity);
#pragma unroll
    for (int first = 0; first < SLICES; first += BATCH) {
      u32 metadata[COUNT] = {};
#pragma unroll
      for (int slab = 0; slab < COUNT * SPARSE; ++slab) {
        metadata[slab] = reinterpret_cast<const Slab*>(rows)[slab].lane_metadata(warp % 4 * 16, first);
      }
      wgmma_fence();
#pragma unroll
      for (int slice = first; slice < first + BATCH; ++slice) {
#pragma unroll
        for (int slab = 0; slab < COUNT; ++slab) {
          wgmma<Input, A_K_MAJOR, B_K_MAJOR, SPARSE>(sums[slab], a + A::step_to(slab, slice),
                                                     b + B::step_to(0, slice), metadata[slab], step || slice);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (frees && step && !first) release(shared, previous);
    }
  }
  if (PINGPONG) named_barrier_arrive(2 - group, 256);  // the other group's turn
  wgmma_wait<0>();
  if (frees) release(shared, previous);
#pragma unroll
  for (int slab = 0; slab < COUNT; ++slab) wgmma_claim(sums[slab]);
}

// Tensor cores keep only 13 bits of an fp8 sum, so it moves to fp32 every 128 terms.
// That goes slab by slab, which leaves the registers for a tall tile.
DEVICE void sum_tile(Sums& sums, Shared& shared, Slot& slot, u32 steps, int warp) {
  if constexpr (!is_fp8<Input>) return sum_stages(sums, 0, shared, slot, steps, warp);
  constexpr u32 STRETCH = 1 + SPARSE;
#pragma unroll
  for (int i = 0; i < SLABS * TILE_N / 2; ++i) sums[i % SLABS][i / SLABS] = 0;
#pragma unroll 1
  for (u32 step = 0; step < steps; step += STRETCH) {
    const Slot start = slot;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      Sum partial[1][TILE_N / 2];
      sum_stages(partial, slab, shared, slot = start, min(STRETCH, steps - step), warp);
#pragma unroll
      for (int i = 0; i < TILE_N / 2; ++i) sums[slab][i] += partial[0][i];
    }
  }
}

DEVICE void consume(const Product& p, const Work& work, Shared& shared, const TensorMap& d, int warp) {
  const int group = warp / 4;
  Sums sums;
  Slot slot;
  int buffer = 0;
  u32 index = work.first();
  if (PINGPONG && group == 1) {
    named_barrier_arrive(1, 256);  // the first turn is group 0's
    index += work.stride();
    slot.skip(work.steps);
  }
  for (; index < work.total; index += (PINGPONG ? 2 : 1) * work.stride()) {
    Origin corner = work[index];
    corner.row += (PINGPONG ? 0 : group * GROUP_ROWS) + warp % 4 * 16;
    const LaneBias bias(p, corner);  // asked for now, so that it has arrived by the epilogue
    sum_tile(sums, shared, slot, work.steps, warp);
    store_tile(p, d, sums, bias, corner, shared.outgoing[warp], buffer);
    if (PINGPONG) slot.skip(work.steps);
  }
  if (elect_one()) tma_store_wait<0>();
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(384, 1)
gemm_wgmma(const __grid_constant__ SourceOfA a, const __grid_constant__ TensorMap b,
           const __grid_constant__ TensorMap d, const Product p, int band) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const Work work(p, band);

  if (threadIdx.x == 0) {
    A::prefetch(a), tma_prefetch(b), tma_prefetch(d);
    for (int stage = 0; stage < STAGES; ++stage) {
      mbarrier_init(address_of(&shared.full[stage]), 1);
      mbarrier_init(address_of(&shared.empty[stage]), (PINGPONG ? 4 : 8) * CLUSTER);
    }
    mbarrier_init_fence();
  }
  if constexpr (CLUSTER > 1) cluster_sync();
  else __syncthreads();

  if (warp < 4) {
    shrink_registers<24>();
    if (warp == 0 && elect_one()) produce(p, work, shared, a, b);
  } else {
    grow_registers<240>();
    consume(p, work, shared, d, warp - 4);
  }
  if constexpr (CLUSTER > 1) cluster_sync();  // the other block may still signal this one
}
