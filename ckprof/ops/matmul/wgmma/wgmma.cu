// A persistent, warp-specialised product for Hopper.
//
// One thread of the first warpgroup feeds a pipeline of STAGES buffers through TMA. Two
// more warpgroups multiply, in one of two schedules:
//   cooperative   they split each tile's rows. The largest tiles fit, but the tensor cores idle
//                 during the epilogue.
//   PINGPONG      each takes every other tile, and they use the tensor cores in turns, so that
//                 one's epilogue hides behind the other's sums.
// Under PDL it starts while the kernel before it ends, and waits for that once it has set itself up.
// The headers have the rules for the operands, for d, and for SPLIT_K.
#include "ptx/wgmma.cuh"
#include "split_k.cuh"

// Sparse fp8 takes turns too, or both warpgroups would add up their partial sums at the same time.
constexpr bool TAKES_TURNS = PINGPONG || (is_fp8<Input> && SPARSE);

DEVICE void await_turn(int warp) { if (TAKES_TURNS) named_barrier_sync(1 + warp / 4, 256); }
DEVICE void pass_turn(int warp) { if (TAKES_TURNS) named_barrier_arrive(2 - warp / 4, 256); }

// A stage as one warp sees it, once its operands have landed.
struct Stage {
  int index;
  u64 a, b;
  u32 metadata[SLABS][SLICES] = {};

  DEVICE void open(Shared& shared, PipelineState& state, int warp) {
    index = state.stage;
    const int first_row = PINGPONG ? 0 : warp / 4 * (A_BYTES / 2);
    const u8* rows = shared.stages[index] + first_row;
    const u32 base = address_of(shared.stages), ahead = index * (sizeof *shared.stages / 16);
    a = A::descriptor(base + first_row) + ahead;
    b = B::descriptor(base + B_OFFSET) + ahead;
    mbarrier_wait(address_of(&shared.full[index]), state.parity);
    state.next();
#pragma unroll
    for (int i = 0; i < SPARSE * SLICES * SLABS; ++i) {
      const int slab = i % SLABS, slice = i / SLABS;
      metadata[slab][slice] = reinterpret_cast<const Slab*>(rows)[slab].lane_metadata(warp % 4 * 16, slice);
    }
  }

  DEVICE void multiply(Accumulator (&acc)[TILE_N / 2], int slab, int slice, bool accumulate) const {
    wgmma<Input, A_K_MAJOR, B_K_MAJOR, SPARSE>(acc, a + A::step_to(slab, slice), b + B::step_to(0, slice),
                                               metadata[slab][slice], accumulate);
  }
};

// Each stage's wgmmas stay in flight while the next one's are issued.
DEVICE void sum_in_place(Accumulators& acc, Shared& shared, PipelineState& state, u32 steps, int warp,
                         Epilogue& epilogue) {
  // Wgmmas in flight go on reading their metadata, which so needs two sets of registers. A narrow
  // tile's step is hardly longer than the loop's own instructions.
  constexpr int UNROLL = SPARSE || TILE_N < 64 ? 2 : 1;
  await_turn(warp);
  int previous = 0;
#pragma unroll UNROLL
  for (u32 step = 0; step < steps; ++step) {
    Stage stage;
    stage.open(shared, state, warp);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < SLICES * SLABS; ++i) {
      const int slab = i % SLABS, slice = i / SLABS;
      stage.multiply(acc[slab], slab, slice, step || slice);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step) release(shared, previous);
    previous = stage.index;
    epilogue.store_next();
  }
  pass_turn(warp);
  wgmma_wait<0>();
  release(shared, previous);
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) wgmma_claim(acc[slab]);
}

// Tensor cores keep only 13 bits of an fp8 sum, so it moves to fp32 every 128 terms, or STEPS stages.
// That goes slab by slab, which leaves the registers for a tall tile.
template <int STEPS> DEVICE void sum_stretch(Accumulators& acc, Shared& shared, PipelineState& state, int warp) {
  Stage stages[STEPS];
  Accumulator partial[TILE_N / 2];
  stages[0].open(shared, state, warp);
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    await_turn(warp);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (step && !slab) stages[step].open(shared, state, warp);
      wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) stages[step].multiply(partial, slab, slice, step || slice);
      wgmma_commit();
    }
    pass_turn(warp);
    if (slab == SLABS - 1 && STEPS == 2) {
      wgmma_wait<1>();
      release(shared, stages[0].index);
    }
    wgmma_wait<0>();
    if (slab == SLABS - 1) release(shared, stages[STEPS - 1].index);
    wgmma_claim(partial);
#pragma unroll
    for (int i = 0; i < TILE_N / 2; ++i) acc[slab][i] += partial[i];
    wgmma_claim(acc[slab]);  // or the additions sink below the next wgmmas, and spill
  }
}

DEVICE void sum_tile(Accumulators& acc, Shared& shared, PipelineState& state, u32 steps, int warp, Epilogue& epilogue) {
  if constexpr (!is_fp8<Input>) return sum_in_place(acc, shared, state, steps, warp, epilogue);
  constexpr int STRETCH = 1 + SPARSE;
#pragma unroll
  for (int i = 0; i < SLABS * TILE_N / 2; ++i) acc[i % SLABS][i / SLABS] = 0;
#pragma unroll 1
  for (u32 left = steps; left >= STRETCH; left -= STRETCH) sum_stretch<STRETCH>(acc, shared, state, warp);
  if (steps % STRETCH) sum_stretch<1>(acc, shared, state, warp);
}

DEVICE void consume(const Product& p, const TileScheduler& scheduler, Shared& shared, const TensorMap& d, int warp) {
  const int group = warp / 4;
  Accumulators acc;
  PipelineState state;
  Epilogue epilogue(p, d, shared.store_buffers[warp]);
  u32 index = scheduler.first();
  const u32 stride = (PINGPONG ? 2 : 1) * scheduler.stride();
  if (group == 1) pass_turn(warp);  // the first is group 0's
  if (PINGPONG && group == 1) {
    index += scheduler.stride();
    state.skip(scheduler.steps);
  }
  for (; index < scheduler.total; index += stride) {
    Origin corner = scheduler[index];
    corner.row += (PINGPONG ? 0 : group * GROUP_ROWS) + warp % 4 * 16;
    pdl_wait();
    const LaneBias bias(p, corner);  // asked for now, so that it has arrived by the epilogue
    if (index + stride >= scheduler.total) pdl_launch_dependents();
    sum_tile(acc, shared, state, scheduler.steps, warp, epilogue);
    if constexpr (SPLIT_K == IN_CLUSTER) {
      if (!gather(acc, scheduler, shared, warp)) break;
    }
    if constexpr (SPLIT_K == IN_WORKSPACE) corner.batch += scheduler.part * p.batches;
    epilogue.finish_tile(acc, bias, corner);
    if (PINGPONG) state.skip(scheduler.steps);
  }
  epilogue.store_rest();
  if (elect_one()) tma_store_wait<0>();
}

#if SPLIT_K
#define IN_CLUSTERS  // of any size, so that one compilation serves every split
#else
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#endif

extern "C" __global__ void IN_CLUSTERS __launch_bounds__(384, 1)
gemm_wgmma(const __grid_constant__ SourceOfA a, const __grid_constant__ TensorMap b,
           const __grid_constant__ TensorMap d, const Product p, int band, int splits) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(in_register(shared_bytes));
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const TileScheduler scheduler(p, band, splits);

  if (threadIdx.x == 0) {
    A::prefetch(a);
    tma_prefetch(b);
    tma_prefetch(d);
    for (int stage = 0; stage < STAGES; ++stage) {
      mbarrier_init(address_of(&shared.full[stage]), 1);
      mbarrier_init(address_of(&shared.empty[stage]), TILE_WARPS * CLUSTER);
    }
    if constexpr (SPLIT_K == IN_CLUSTER) {
      mbarrier_init(address_of(&shared.gathered), 1);
      mbarrier_arrive_expecting(address_of(&shared.gathered), gathered_bytes(scheduler));
    }
    mbarrier_init_fence();
  }
  if constexpr (CLUSTER > 1) {
    cluster_arrive();
    cluster_wait();
  } else {
    __syncthreads();
  }

  if (warp < 4) {
    shrink_registers<24>();
    if (warp == 0 && elect_one()) produce(p, scheduler, shared, a, b);
  } else {
    grow_registers<240>();
    consume(p, scheduler, shared, d, warp - 4);
  }
}
