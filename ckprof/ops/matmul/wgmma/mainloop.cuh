// The main loop of every Hopper GEMM, with an operand policy, a tile scheduler and an epilogue that plug in.
//
// One thread feeds a pipeline of STAGES buffers through TMA. WARPGROUPS multiply, in one of two
// schedules:
//   cooperative   they split each tile's rows. The largest tiles fit, but the tensor cores idle
//                 during much of the epilogue.
//   PINGPONG      each of two takes every other tile, and they use the tensor cores in turns, so that
//                 one's epilogue hides behind the other's main loop.
// Under PDL it starts while the kernel before it ends, and waits for that once it has set itself up.
//
// operands.cuh and schedulers.cuh say what the first two have. An epilogue belongs to one warp, and has:
//   Buffers        the shared memory of all warps' epilogues
//   Prefetched     what it asks for before a tile's main loop, so that it has arrived by the end
//   finish_tile    takes the accumulators
//   store_next     may go on with the last tile, once a step
//   flush
#pragma once
#include "schedulers.cuh"

// Large tiles take their registers from a whole warpgroup of producers. Small ones start sooner without.
constexpr bool MOVES_REGISTERS = THREADS % 128 == 0;
constexpr int PRODUCER = MOVES_REGISTERS ? 0 : 8, FIRST_CONSUMER = MOVES_REGISTERS ? 4 : 0;  // warps

constexpr bool IS_GROUPED = Rows::END_ANYWHERE || Rows::COLUMNS_END_ANYWHERE;

using ClusterOrder = TileOrder<TILE_M * CLUSTER_M, TILE_N * CLUSTER_N>;

DEVICE Origin origin_of(const ClusterOrder& order, const Work& work) {
  const Origin cluster = order[work.tile];
  return {cluster.batch, cluster.row + int(rank_m() * TILE_M), cluster.column + int(rank_n() * WIDTH), cluster.end};
}

// Every other tile starts where the last ones ended, at what the L2 still holds of the operands.
// Ping-pong is for a short k, which gains nothing by it.
DEVICE bool goes_backwards(u32 turn) { return !PINGPONG && turn % 2; }

// Where 128 fp8 terms take several stages, both warpgroups would else add up their partial sums at once.
constexpr bool TAKES_TURNS = PINGPONG || (is_fp8<Input> && A::STEPS_IN_128 > 1);

DEVICE void await_turn(int warp) { if (TAKES_TURNS) named_barrier_sync(1 + warp / 4, 256); }
DEVICE void pass_turn(int warp) { if (TAKES_TURNS) named_barrier_arrive(2 - warp / 4, 256); }

// A cooperative warpgroup holds back its last LAG steps until the one before it has issued all of its own. That one ends
// sooner, and stores while this one sums. It pays only where one warpgroup can fill the tensor cores, and none may pass over a tile.
constexpr bool MAY_LAG = !PINGPONG && !A::USES_REGISTERS && TILE_N >= 128 && !IS_GROUPED;
constexpr int LAG = !MAY_LAG ? 0 : STAGES < 4 ? STAGES - 1 : 3;

// A stage as one warp sees it, once its operands have landed.
struct Stage {
  int index;
  u64 a, b;
  A::Fragment fragment;

  DEVICE void open(const Pipeline& pipeline, PipelineState& state, int warp) {
    index = state.stage;
    const int first_row = PINGPONG ? 0 : warp / 4 * A::GROUP_BYTES;
    const u8* rows = pipeline.stages[index] + first_row;
    const u32 base = address_of(pipeline.stages), ahead = index * (sizeof *pipeline.stages / 16);
    a = A::descriptor(base + first_row) + ahead;
    b = B::descriptor(base + B_OFFSET) + ahead;
    mbarrier_wait(pipeline.full(index), state.parity);
    state.next();
    fragment.load(rows, warp);
  }

  DEVICE void multiply(SlabAccumulators& acc, int slab, int slice, bool accumulate) const {
    constexpr int IN_LINE = A::SLICES / A::LINES;
    const u64 ahead = slice / IN_LINE * (WEIGHTS * B::BYTES / 16) + B::step_to(0, slice % IN_LINE, IN_LINE);
    fragment.multiply(acc, a, b + ahead, slab, slice, accumulate);
  }
};

// Each part's wgmmas stay in flight while the next one's are issued.
template <class Epilogue>
DEVICE void sum_in_place(Accumulators& acc, const Pipeline& pipeline, PipelineState& state, u32 steps, int warp,
                         Epilogue& epilogue) {
  // Registers that wgmmas in flight go on reading have to alternate between two sets. A narrow
  // tile's step is hardly longer than the loop's own instructions.
  constexpr int UNROLL = A::PARTS == 1 && (A::USES_REGISTERS || TILE_N < 64) ? 2 : 1;
  constexpr int IN_PART = A::SLICES * SLABS / A::PARTS;
  // With fewer steps, a warpgroup could end its next tile before the other had come to this one's barrier.
  const bool lags = LAG && steps > STAGES;
  const u32 held_back = lags && warp >= 4 ? steps - LAG : steps;
  await_turn(warp);
  int previous = 0;
#pragma unroll UNROLL
  for (u32 step = 0; step < steps; ++step) {
    if (LAG && step == held_back) named_barrier_sync(warp / 4, 256);
    Stage stage;
    stage.open(pipeline, state, warp);
#pragma unroll
    for (int part = 0; part < A::PARTS; ++part) {
      stage.fragment.prepare(part);
      wgmma_fence();
#pragma unroll
      for (int i = part * IN_PART; i < (part + 1) * IN_PART; ++i) {
        const int slab = i % SLABS, slice = i / SLABS;
        stage.multiply(acc[slab], slab, slice, step || slice);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step && !part) pipeline.release(previous);
    }
    previous = stage.index;
    epilogue.store_next();
  }
  pass_turn(warp);
  if (lags && warp / 4 < WARPGROUPS - 1) named_barrier_arrive(1 + warp / 4, 256);
  wgmma_wait<0>();
  pipeline.release(previous);
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) wgmma_claim(acc[slab]);
}

// Tensor cores keep only 13 bits of an fp8 sum, so it moves to fp32 every 128 terms, or STEPS stages.
// That goes slab by slab, which leaves the registers for a tall tile.
template <int STEPS>
DEVICE void sum_stretch(Accumulators& acc, const Pipeline& pipeline, PipelineState& state, int warp) {
  Stage stages[STEPS];
  SlabAccumulators partial;
  stages[0].open(pipeline, state, warp);
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    await_turn(warp);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (step && !slab) stages[step].open(pipeline, state, warp);
      wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < A::SLICES; ++slice) stages[step].multiply(partial, slab, slice, step || slice);
      wgmma_commit();
    }
    pass_turn(warp);
    const A::Factors factors(pipeline.side_data[stages[0].index], slab, warp);
    if (slab == SLABS - 1 && STEPS == 2) {
      wgmma_wait<1>();
      pipeline.release(stages[0].index);
    }
    wgmma_wait<0>();
    if (slab == SLABS - 1) pipeline.release(stages[STEPS - 1].index);
    wgmma_claim(partial);
#pragma unroll
    for (int i = 0; i < TILE_N / 2; ++i) acc[slab][i] += factors.applied(partial[i], i);
    wgmma_claim(acc[slab]);  // or the additions sink below the next wgmmas, and spill
  }
}

template <class Epilogue>
DEVICE void sum_tile(Accumulators& acc, const Pipeline& pipeline, PipelineState& state, u32 steps, int warp, Epilogue& epilogue) {
  if constexpr (!is_fp8<Input>) return sum_in_place(acc, pipeline, state, steps, warp, epilogue);
  constexpr int STRETCH = A::STEPS_IN_128;
#pragma unroll
  for (int i = 0; i < SLABS * TILE_N / 2; ++i) acc[i % SLABS][i / SLABS] = 0;
#pragma unroll 1
  for (u32 left = steps; left >= STRETCH; left -= STRETCH) sum_stretch<STRETCH>(acc, pipeline, state, warp);
  if (steps % STRETCH) sum_stretch<1>(acc, pipeline, state, warp);
}

// For a warpgroup whose rows all lie past the end: it leaves the tensor cores to the other.
DEVICE void pass_over(const Pipeline& pipeline, PipelineState& state, u32 steps) {
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step, state.next()) {
    mbarrier_wait(pipeline.full(state.stage), state.parity);
    __syncwarp();
    pipeline.release(state.stage);
  }
}

template <class Scheduler, class Epilogue>
DEVICE void consume(const Matmul& p, const ClusterOrder& order, Scheduler scheduler, const Pipeline& pipeline,
                    Epilogue& epilogue, int warp) {
  // Other GEMMs can be flipped to fit few rows.
  constexpr bool MAY_IDLE = (Rows::END_ANYWHERE || A::SIDE_LANES) && Scheduler::ONLY_WHOLE_TILES && !TAKES_TURNS;
  const int group = warp / 4;
  Accumulators acc;
  PipelineState state;
  Work work;
  if (group == 1) pass_turn(warp);  // the first is group 0's
  for (u32 turn = 0; scheduler.next(work); ++turn) {
    if (PINGPONG && turn % 2 != group) {
      state.skip(work.steps);
      continue;
    }
    Origin corner = origin_of(order, work);
    corner.row += PINGPONG ? 0 : group * GROUP_ROWS;
    // The shuffle tells the compiler that the warp does not diverge.
    if (MAY_IDLE && __shfl_sync(ALL_LANES, int(corner.row >= Rows::end(corner, p.m)), 0)) {
      pass_over(pipeline, state, work.steps);
      continue;
    }
    corner.row += warp % 4 * 16 * STACKED;
    const typename Epilogue::Prefetched prefetched(p, corner);
    sum_tile(acc, pipeline, state, work.steps, warp, epilogue);
    if (scheduler.reduce(acc, corner, p, pipeline, warp)) epilogue.finish_tile(acc, prefetched, corner);
  }
  epilogue.flush();
}

template <class Fetcher, class Scheduler>
DEVICE void produce(const Matmul& p, const ClusterOrder& order, Scheduler scheduler, const Pipeline& pipeline,
                    const Sources& from) {
  PipelineState state;
  Work work;
  for (u32 turn = 0; scheduler.next(work); ++turn) {
    const bool backwards = goes_backwards(turn);
    const Fetcher fetcher(p, origin_of(order, work), from);
#pragma unroll 1
    for (u32 done = 0; done < work.steps; ++done, state.next()) {
      fetcher.fetch(pipeline, state, work.first_step + (backwards ? work.steps - 1 - done : done));
    }
  }
  // The block has to outlive the others' signals to it.
#pragma unroll 1
  for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, state.next()) pipeline.await_empty(state);
}

// Memory would idle while the barriers are set up and TMA fetches its descriptors. Blocks that share an
// operand ask for different steps of it, since requests for one line queue up.
template <class Scheduler> DEVICE void warm_l2(const Matmul& p, const ClusterOrder& order, Scheduler scheduler, int thread) {
  constexpr u32 STEPS = TILE_M + TILE_N > 256 ? 2 : 4;
  Work work;
  if (IS_GROUPED || !scheduler.next(work)) return;  // under PDL, the groups may not be cut yet
  const Origin tile = origin_of(order, work);
  A::warm(p.part_at<A_IN_PARTS>(tile.row, p.a), tile.batch, tile.row, p.m, work.first_step + u32(tile.column) / WIDTH % STEPS, p.k, thread);
  B::warm(p.part_at<B_IN_PARTS>(tile.column, p.b[0]), tile.batch, tile.column, p.n, work.first_step * A::LINES + u32(tile.row) / TILE_M % STEPS, p.k, 255 - thread);
}

template <class Scheduler, class Epilogue>
DEVICE void run_matmul(const Matmul& p, const ClusterOrder& order, const typename Scheduler::Parameters& schedule,
                        const Sources& from, const TensorMap& d) {
  struct Shared {
    StageBuffers stages;
    typename Epilogue::Buffers buffers;
    Barriers barriers;
    A::SideData side_data[STAGES];  // the launch has room for it only where there is any
  };
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(in_register(shared_bytes));
  const Pipeline pipeline = {shared.stages, shared.barriers, shared.side_data};
  const Scheduler scheduler = {schedule};
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), consumer = warp - FIRST_CONSUMER;
  const bool is_consumer = u32(consumer) < 4 * WARPGROUPS;
  constexpr bool NEEDS_ALL = SLABS * TILE_N > 256;
  constexpr bool FETCHES_SIMPLY = Scheduler::ONLY_WHOLE_TILES && !HAS_UP && !IN_PARTS && !IS_GROUPED && !A::SIDE_LANES;
  constexpr int PRODUCER_REGISTERS = WARPGROUPS == 3 ? 32 : FETCHES_SIMPLY || NEEDS_ALL ? 24 : 40;
  constexpr int CONSUMER_REGISTERS = (512 - PRODUCER_REGISTERS) / WARPGROUPS / 8 * 8;

  if (warp == PRODUCER && elect_one()) {
    A::prefetch(from.a);
#pragma unroll
    for (int i = 0; i < 1 + HAS_UP; ++i) B::prefetch(from.b[i].whole);
    if constexpr (IN_PARTS) {
      tma_prefetch(from.second);
      tma_prefetch(from.third);
    }
    pipeline.init();
    scheduler.set_up(pipeline);
    mbarrier_init_fence();
  }
  __syncwarp();
  if constexpr (CLUSTER > 1) cluster_arrive();
  if (u32(consumer) < 8) warm_l2(p, order, scheduler, consumer * 32 + threadIdx.x % 32);  // which takes 256 threads
  if constexpr (CLUSTER > 1) cluster_wait();
  else __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  if constexpr (is_same<Rows, UncutColumnGroups>) {
    Work work;
    if (!Scheduler(scheduler).next(work) || !order.has(work.tile)) return;
  }

  if (!is_consumer) {
    if constexpr (MOVES_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
    if (A::SIDE_LANES && warp == PRODUCER + 1) {
      produce<SideFetcher>(p, order, scheduler, pipeline, from);
      copy_async_commit();
      copy_async_wait<0>();
    } else if (warp == PRODUCER && elect_one()) {
      produce<OperandFetcher>(p, order, scheduler, pipeline, from);
    }
  } else {
    if constexpr (MOVES_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
    if (!WARPS_STORE && consumer == 0 && elect_one()) tma_prefetch(d);
    Epilogue epilogue(p, d, shared.buffers, consumer);
    consume(p, order, scheduler, pipeline, epilogue, consumer);
  }
}
