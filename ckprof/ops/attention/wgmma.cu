// Attention on Hopper. A thread fetches each of q, k and v through TMA, and each of STRIPS warps takes a strip of a tile.
//
// A warpgroup issues a block's scores together with the last block's values, and works out the softmax while the latter are
// summed. That goes on from one tile into the next. Warpgroups issue in turns, so one's softmax also runs beside the others'
// products. Blocks are persistent. A head is padded with zeros to SECOND_N elements. Each of Q_BUFFERS holds a tile's queries,
// and later its outputs.
#include "ptx/wgmma.cuh"
#include "stages.cuh"
#include "tiles.cuh"

constexpr int PANELS = SECOND_N / 64, WARPGROUPS = STRIPS / 4;
constexpr int Q_PANEL = 16 * STRIPS * LINE, KV_PANEL = TILE_N * LINE;

// A tensor as TMA sees it: a head's elements, its rows, and a third axis that reaches every head of every sequence.
// In a ragged batch that axis also moves a sequence's end to the end of the rows, so TMA clips what follows it.
struct Steps {
  int batch, head, row;  // along the third axis

  DEVICE int3 at(const Attention& p, const Tile& tile, Strip first, int panel) const {
    if (RAGGED) return {64 * panel, p.seq - tile.rows + first.row, first.head * head + (tile.start + tile.rows) * row};
    return {64 * panel, first.row, tile.batch * batch + first.head * head};
  }
};
struct AllSteps { Steps q, k, v, o; };

struct Shared {
  u8 q[Q_BUFFERS][PANELS][Q_PANEL];
  u8 k[STAGES][PANELS][KV_PANEL], v[STAGES][PANELS][KV_PANEL];
  Tile tiles[Q_BUFFERS];  // of the queries. An empty one follows the last.
  Ring<Q_BUFFERS> of_q;
  Ring<STAGES> of_k, of_v;
};

// Tiles get shorter as their numbers rise, so every other round deals them to the blocks in reverse.
template <class Visit> DEVICE void for_each_tile(const Attention& p, Visit visit) {
#pragma unroll 1
  for (u32 round = 0; round * gridDim.x < p.tiles; ++round) {
    const u32 number = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (number >= p.tiles) return;
    if (const Tile tile = p[number]; tile.blocks) visit(tile);
  }
}

DEVICE void fetch_queries(const Attention& p, const TensorMap& q, Steps steps, Shared& shared) {
  RingPlace<Q_BUFFERS> at;
  for_each_tile(p, [&](const Tile& tile) {
    shared.of_q.await_empty(at);
    shared.tiles[at.stage] = tile;
    mbarrier_arrive_expecting(shared.of_q.full(at.stage), sizeof *shared.q);
#pragma unroll 4
    for (int i = 0; i < STRIPS; ++i) {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        tma_load(address_of(shared.q[at.stage][panel] + 16 * i * LINE), q, steps.at(p, tile, p.strip(tile, i), panel), shared.of_q.full(at.stage));
      }
    }
    at.next();
  });
  shared.of_q.await_empty(at);
  shared.tiles[at.stage].blocks = 0;
  mbarrier_arrive(shared.of_q.full(at.stage));
}

template <class Buffers> DEVICE void fetch_blocks(const Attention& p, const TensorMap& map, Steps steps, Buffers& buffers, const Ring<STAGES>& ring) {
  RingPlace<STAGES> at;
  for_each_tile(p, [&](const Tile& tile) {
#pragma unroll 1
    for (int block = 0; block < tile.blocks; ++block, at.next()) {
      ring.await_empty(at);
      mbarrier_arrive_expecting(ring.full(at.stage), sizeof *buffers);
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        tma_load(address_of(buffers[at.stage][panel]), map, steps.at(p, tile, {tile.kv_head, tile.first_key + block * TILE_N}, panel), ring.full(at.stage));
      }
    }
  });
}

struct Consumer {
  const Attention& p;
  const TensorMap& o;
  const Steps& steps_of_o;
  Shared& shared;
  const int warp, group = warp / 4;
  RingPlace<Q_BUFFERS> at_q = {};
  RingPlace<STAGES> at_k = {}, at_v = {};
  int storing = -1;  // the buffer of q from which TMA may still be reading outputs
  Tile tile;
  int row;  // of this warp's strip
  Softmax softmax;
  float scores[TILE_N / 2], outputs[SECOND_N / 2] = {};
  u32 weights[TILE_N / 16][4];

  DEVICE void await_turn() const { named_barrier_sync(1 + group, 256); }
  DEVICE void pass_turn() const { named_barrier_arrive(1 + (group + 1) % WARPGROUPS, 256); }

  DEVICE static void release(const Ring<STAGES>& ring, RingPlace<STAGES>& at) {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(ring.empty(at.stage));
    at.next();
  }

  DEVICE void finish_storing() {
    if (storing < 0) return;
    tma_store_wait<0>();
    __syncwarp();
    if (threadIdx.x % 32 == 0) mbarrier_arrive(shared.of_q.empty(storing));
    storing = -1;
  }

  // Returns false after the last tile.
  DEVICE bool take_tile() {
    finish_storing();
    shared.of_q.await_full(at_q);
    const Tile next = shared.tiles[at_q.stage];
    const int blocks = __shfl_sync(ALL_LANES, next.blocks, 0);
    if (!blocks) return false;
    tile = next;
    tile.blocks = blocks;
    if (!RAGGED) tile.rows = p.seq, tile.keys = p.kv_seq;  // which then need no registers
    if (!WINDOWED) tile.first_key = 0;
    row = p.strip(tile, warp).row;
    shared.of_k.await_full(at_k);
    return true;
  }

  DEVICE void start_scores() {
    const u64 q = operand_descriptor(address_of(shared.q[at_q.stage][0] + 64 * group * LINE)), k = operand_descriptor(address_of(shared.k[at_k.stage]));
    await_turn();
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < ceil_div(HEAD_DIM, 16); ++slice) {
      const int panel = slice / 4, within = slice % 4 * 32;
      wgmma<Input, true, true, false>(scores, q + (panel * Q_PANEL + within) / 16, k + (panel * KV_PANEL + within) / 16, 0, slice > 0);
    }
    wgmma_commit();
  }

  DEVICE void start_values(bool has_outputs) {
    const u64 v = operand_descriptor(address_of(shared.v[at_v.stage]), KV_PANEL);
    shared.of_v.await_full(at_v);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < TILE_N / 16; ++slice) wgmma<Input, false>(outputs, weights[slice], v + slice * LINE, has_outputs || slice > 0);
    wgmma_commit();
  }

  // PENDING counts the products that were started after the scores.
  template <int PENDING> DEVICE void weigh(int block) {
    pass_turn();
    finish_storing();
    wgmma_wait<PENDING>();
    wgmma_claim(scores);
    release(shared.of_k, at_k);
    softmax.weigh<WINDOWED>(scores, p.scoring, p.visible(tile, row, block));
    wgmma_claim(scores);                                        // or the softmax sinks below the wait for the values
    if (block + 1 < tile.blocks) shared.of_k.await_full(at_k);  // here it keeps that wait from rising above the softmax
  }

  DEVICE void round_weights() {
#pragma unroll
    for (int slice = 0; slice < TILE_N / 16; ++slice) {
      round_slice(weights[slice], scores, slice);
      wgmma_claim(weights[slice]);  // or the arithmetic sinks below the fence
    }
  }

  DEVICE void await_values() {
    wgmma_wait<0>();
    wgmma_claim(outputs);
    release(shared.of_v, at_v);
  }

  DEVICE void store(int stage, Softmax whole) {
    const int lane = threadIdx.x % 32;
    const u32 rows = address_of(shared.q[stage][0] + 16 * warp * LINE);
    const Tile done = shared.tiles[stage];
    whole.finish();
#pragma unroll
    for (int slice = 0; slice < ceil_div(HEAD_DIM, 16); ++slice) {
      u32 pairs[4];
      whole.round_outputs(pairs, outputs, slice);
      store_matrices<false>(rows + slice / 4 * Q_PANEL + lane % 16 * LINE + ((slice % 4 * 2 + lane / 16) ^ lane % 8) * 16, pairs);
    }
    async_proxy_fence();
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) tma_store(o, steps_of_o.at(p, done, p.strip(done, warp), panel), rows + panel * Q_PANEL);
    storing = stage;
  }

  // Takes the rest of a tile whose first block is weighed. With room for it, it also weighs the next tile's, and returns true.
  DEVICE bool finish_tile() {
#pragma unroll 1
    for (int block = 1; block < tile.blocks; ++block) {
      start_scores();
      start_values(block > 1);
      weigh<1>(block);
      await_values();
      round_weights();
      softmax.rescale(outputs);
      wgmma_claim(outputs);
    }
    const int stage = at_q.stage;
    const bool has_outputs = tile.blocks > 1;
    const Softmax whole = softmax;
    softmax = {};
    at_q.next();
    if (Q_BUFFERS > 1 && take_tile()) {
      start_scores();
      start_values(has_outputs);
      weigh<1>(0);
      await_values();
      round_weights();
      store(stage, whole);
      return true;
    }
    start_values(has_outputs);
    await_values();
    store(stage, whole);
    return false;
  }

  DEVICE void run() {
    wgmma_claim(outputs);
    if (group == WARPGROUPS - 1) pass_turn();  // the first is group 0's
    while (take_tile()) {
      start_scores();
      weigh<0>(0);
      round_weights();
      while (finish_tile()) {}
    }
  }
};

// A block has this many registers for each of a warpgroup's threads, and those that fetch give up all but a few.
constexpr int REGISTERS = 512 / (WARPGROUPS + 1) / 8 * 8 * (WARPGROUPS + 1), TO_FETCH = WARPGROUPS == 2 ? 40 : 32;

extern "C" __global__ void __launch_bounds__(32 * STRIPS + 128, 1)
attention_wgmma(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                const __grid_constant__ TensorMap o, const AllSteps steps, const Attention p) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(in_register(shared_bytes));
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp == 0 && elect_one()) {
    tma_prefetch(q);
    tma_prefetch(k);
    tma_prefetch(v);
    tma_prefetch(o);
    shared.of_q.init(1, STRIPS);
    shared.of_k.init(1, STRIPS);
    shared.of_v.init(1, STRIPS);
    mbarrier_init_fence();
  }
  __syncthreads();
  if (warp < 4) {
    shrink_registers<TO_FETCH>();
    if (warp == 0 && elect_one()) fetch_queries(p, q, steps.q, shared);
    if (warp == 1 && elect_one()) fetch_blocks(p, k, steps.k, shared.k, shared.of_k);
    if (warp == 2 && elect_one()) fetch_blocks(p, v, steps.v, shared.v, shared.of_v);
  } else {
    grow_registers<(REGISTERS - TO_FETCH) / WARPGROUPS / 8 * 8>();
    Consumer{p, o, steps.o, shared, warp - 4}.run();
  }
}
