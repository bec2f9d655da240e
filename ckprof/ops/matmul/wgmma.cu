// A persistent, warp-specialised product for Hopper.
//
// One thread of the first warpgroup feeds a ring of STAGES buffers through the copy engine. Two
// more warpgroups multiply, in one of two schedules:
//   cooperative   they split each tile's rows. The largest tiles fit, but the tensor cores idle
//                 during the epilogue.
//   PINGPONG      each takes every other tile, and they use the tensor cores in turns, so that
//                 one's epilogue hides behind the other's sums.
// A cluster of two blocks takes neighbouring tiles; each block fetches half of the operand that
// they share, for both. Each warp sends its own rows of d out through the copy engine, so the
// epilogue has no barrier. Rows of a, b and d must start on multiples of 16 bytes,
// and those of d must end on one too.
#include "epilogue.cuh"
#include "ptx/hopper.cuh"
#include "ptx/wgmma.cuh"

constexpr int LINE = 128;  // bytes in a row of shared memory: the width of the swizzle
constexpr int TILE_K = LINE / sizeof(Input);
constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int GROUP_ROWS = PINGPONG ? TILE_M : TILE_M / 2;  // of a tile, for one warpgroup
constexpr int SLABS = GROUP_ROWS / 64;                      // one wgmma is 64 rows high
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * LINE;
constexpr int STORE_COLUMNS = LINE / sizeof(Output), STORE_BYTES = 16 * LINE;
static_assert(CLUSTER_M == 1 || CLUSTER_N == 1, "a multicast goes to the whole cluster");

struct Shared {
  u8 stages[STAGES][STAGE_BYTES];
  u8 outgoing[8][STORE_BUFFERS][STORE_BYTES];  // by multiplying warp
  u64 full[STAGES], empty[STAGES];             // mbarriers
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

  DEVICE static void fetch(u32 to, const TensorMap& map, int batch, int first, int first_k, u32 full) {
    const int part = blockIdx.x % SHARERS * (PANEL_ROWS / SHARERS);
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

  // What to add to a descriptor for a later slab of 64, and a later 32 bytes of k.
  DEVICE static u64 step_to(int slab, int slice) {
    return (slab * 64 * LINE + slice * (K_MAJOR ? 32 : 16 * LINE)) / 16;
  }
};

using A = Operand<TILE_M, A_K_MAJOR, CLUSTER_N>;
using B = Operand<TILE_N, B_K_MAJOR, CLUSTER_M>;
using Sums = float[SLABS][TILE_N / 2];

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

DEVICE void produce(const Product& p, const Work& work, Shared& shared, const TensorMap& a,
                    const TensorMap& b) {
  Slot slot;
  for (u32 index = work.first(); index < work.total; index += work.stride()) {
    const Origin tile = work[index];
    const int a_batch = p.a.batch_stride ? tile.batch : 0, b_batch = p.b.batch_stride ? tile.batch : 0;
#pragma unroll 1
    for (u32 step = 0; step < work.steps; ++step, slot.next()) {
      const u32 stage = address_of(shared.stages[slot.stage]), full = address_of(&shared.full[slot.stage]);
      mbarrier_wait(address_of(&shared.empty[slot.stage]), slot.parity ^ 1);
      mbarrier_arrive_expecting(full, STAGE_BYTES);
      A::fetch(stage, a, a_batch, tile.row, step * TILE_K, full);
      B::fetch(stage + TILE_M * LINE, b, b_batch, tile.column, step * TILE_K, full);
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

// Sums one tile. A step's wgmmas stay in flight while the next step's are issued.
DEVICE void multiply(Sums& sums, Shared& shared, Slot& slot, u32 steps, int group) {
  if (PINGPONG) named_barrier_sync(1 + group, 256);  // wait for this group's turn
  int previous = 0;
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step, previous = slot.stage, slot.next()) {
    const u32 stage = address_of(shared.stages[slot.stage]);
    const u64 a = A::descriptor(stage + (PINGPONG ? 0 : group * GROUP_ROWS * LINE));
    const u64 b = B::descriptor(stage + TILE_M * LINE);
    mbarrier_wait(address_of(&shared.full[slot.stage]), slot.parity);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < LINE / 32; ++slice) {
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        wgmma<Input, A_K_MAJOR, B_K_MAJOR>(sums[slab], a + A::step_to(slab, slice),
                                           b + B::step_to(0, slice), step || slice);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step) release(shared, previous);
  }
  if (PINGPONG) named_barrier_arrive(2 - group, 256);  // the other group's turn
  wgmma_wait<0>();
  release(shared, previous);
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) wgmma_claim(sums[slab]);
}

// Lays a warp's 16 x STORE_COLUMNS outputs out as the copy engine's swizzle expects them.
// Outputs 4j..4j+3 are two adjacent columns of the j-th eight, in rows lane / 4 and 8 below it.
template <int N> DEVICE void stage_outputs(u8* buffer, const Packed<Output, N>& outputs) {
  const int lane = threadIdx.x % 32;
  auto at = [&](int row, int byte) { return buffer + row * LINE + (byte ^ row % 8 * 16); };
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const u32* word = outputs.words + 4 * j;
    if constexpr (sizeof(Output) == 2) {
      store_matrices(address_of(at(lane % 16, j * 32 + lane / 16 * 16)), word[0], word[1], word[2], word[3]);
    } else {
      *reinterpret_cast<uint2*>(at(lane / 4, j * 32 + lane % 4 * 8)) = {word[0], word[1]};
      *reinterpret_cast<uint2*>(at(lane / 4 + 8, j * 32 + lane % 4 * 8)) = {word[2], word[3]};
    }
  }
}

// Each lane holds two adjacent columns of every 64; shuffles hand them to the lanes that need them.
using LaneBias = Packed<Output, 2>[TILE_N / 64];

DEVICE void fetch_bias(float (&bias)[2], const LaneBias& held, int eighth) {
  widen_bias(held[eighth / 8], bias);
#pragma unroll
  for (float& x : bias) x = __shfl_sync(ALL_LANES, x, eighth % 8 * 4 + threadIdx.x % 4);
}

// Finishes and stores this warp's rows, which start at `corner`.
DEVICE void store_tile(const Product& p, const TensorMap& d, const Sums& sums, const LaneBias& lane_bias,
                       Origin corner, u8 (&buffers)[STORE_BUFFERS][STORE_BYTES], int& buffer) {
  constexpr int OUTPUTS = STORE_COLUMNS / 2;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int piece = 0; piece < TILE_N / STORE_COLUMNS; ++piece) {
    float bias[OUTPUTS / 4][2] = {};
    if constexpr (EPILOGUE_CLASS != Epilogue::PLAIN) {
#pragma unroll
      for (int j = 0; j < OUTPUTS / 4; ++j) fetch_bias(bias[j], lane_bias, piece * OUTPUTS / 4 + j);
    }
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int row = corner.row + slab * 64, column = corner.column + piece * STORE_COLUMNS;
      float x[OUTPUTS];
#pragma unroll
      for (int i = 0; i < OUTPUTS; ++i) x[i] = sums[slab][piece * OUTPUTS + i];
      finish(p, x, [&](int i) { return bias[i / 4][i % 2]; }, [&](int i) {
        return Origin{corner.batch, row + i / 2 % 2 * 8 + lane / 4, column + i / 4 * 8 + lane % 4 * 2 + i % 2};
      });
      const auto outputs = pack<Output>(x);

      if (elect_one()) tma_store_wait<STORE_BUFFERS - 1>();
      __syncwarp();
      stage_outputs(buffers[buffer], outputs);
      async_proxy_fence();
      __syncwarp();
      if (elect_one()) tma_store(d, {column, row, corner.batch}, address_of(buffers[buffer]));
      buffer = (buffer + 1) % STORE_BUFFERS;
    }
  }
}

DEVICE void consume(const Product& p, const Work& work, Shared& shared, const TensorMap& d, int warp) {
  const int group = warp / 4, lane = threadIdx.x % 32;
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
    LaneBias bias;  // asked for now, so that it has arrived by the epilogue
#pragma unroll
    for (int i = 0; i < TILE_N / 64; ++i) bias[i] = load_bias<2>(p, corner.column + i * 64 + lane * 2);
    multiply(sums, shared, slot, work.steps, group);
    store_tile(p, d, sums, bias, corner, shared.outgoing[warp], buffer);
    if (PINGPONG) slot.skip(work.steps);
  }
  if (elect_one()) tma_store_wait<0>();
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(384, 1)
gemm_wgmma(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
           const __grid_constant__ TensorMap d, const Product p, int band) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const Work work(p, band);

  if (threadIdx.x == 0) {
    tma_prefetch(a), tma_prefetch(b), tma_prefetch(d);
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
