// Attention on Hopper. One thread feeds q, k and v through TMA, and each of WARPGROUPS warpgroups takes 64 queries of one head.
//
// A warpgroup issues a block's scores together with the last block's values, and works out the softmax while the latter are
// summed. Warpgroups issue in turns, so one's softmax also runs beside the others' products. Blocks are persistent.
// A head is padded with zeros to SECOND_N elements. Each of Q_BUFFERS holds a tile's queries, and later its outputs.
#include "ptx/wgmma.cuh"
#include "stages.cuh"
#include "tiles.cuh"

constexpr int PANELS = SECOND_N / 64, WARPS = 4 * WARPGROUPS;
constexpr int Q_PANEL = 64 * LINE, KV_PANEL = TILE_N * LINE;

// A tensor as TMA sees it: a head's elements, its rows, and a third axis that reaches every head of every sequence.
// In a ragged batch that axis also moves a sequence's end to the end of the rows, so TMA clips what follows it.
struct Steps {
  int batch, head, row;  // along the third axis

  DEVICE int3 at(const Attention& p, const Tile& tile, int head_number, int row_number, int panel) const {
    if (RAGGED) return {64 * panel, p.seq - tile.rows + row_number, head_number * head + (tile.start + tile.rows) * row};
    return {64 * panel, row_number, tile.batch * batch + head_number * head};
  }
};
struct AllSteps { Steps q, k, v, o; };

struct Shared {
  u8 q[Q_BUFFERS][WARPGROUPS][PANELS][Q_PANEL];
  u8 k[STAGES][PANELS][KV_PANEL], v[STAGES][PANELS][KV_PANEL];
  Ring<Q_BUFFERS> of_q;
  Ring<STAGES> of_k, of_v;
};

DEVICE int head_of(const Tile& tile, int group) { return tile.head + (TILE_HEADS > 1 ? group : 0); }
DEVICE int row_of(const Tile& tile, int group) { return tile.first_row + (TILE_HEADS > 1 ? 0 : 64 * group); }

// Tiles get shorter as their numbers rise, so every other round deals them to the blocks in reverse.
template <class Visit> DEVICE void for_each_tile(const Attention& p, Visit visit) {
#pragma unroll 1
  for (u32 round = 0; round * gridDim.x < p.tiles(); ++round) {
    const u32 number = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (number >= p.tiles()) return;
    const Tile tile = p[number];
    if (!tile.is_empty()) visit(tile);
  }
}

DEVICE void produce(const Attention& p, const AllSteps& steps, const TensorMap& q, const TensorMap& k, const TensorMap& v, Shared& shared) {
  RingPlace<Q_BUFFERS> at_q;
  RingPlace<STAGES> at_k, at_v;
  for_each_tile(p, [&](const Tile& tile) {
    auto fetch_block = [&](const TensorMap& map, Steps own, auto& buffers, const Ring<STAGES>& ring, RingPlace<STAGES>& at, int block) {
      ring.await_empty(at);
      mbarrier_arrive_expecting(ring.full(at.stage), sizeof *buffers);
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        tma_load(address_of(buffers[at.stage][panel]), map, own.at(p, tile, tile.kv_head, tile.first_key + block * TILE_N, panel), ring.full(at.stage));
      }
      at.next();
    };
    fetch_block(k, steps.k, shared.k, shared.of_k, at_k, 0);
    shared.of_q.await_empty(at_q);
    mbarrier_arrive_expecting(shared.of_q.full(at_q.stage), sizeof *shared.q);
#pragma unroll
    for (int i = 0; i < WARPGROUPS * PANELS; ++i) {
      const int group = i / PANELS, panel = i % PANELS;
      tma_load(address_of(shared.q[at_q.stage][group][panel]), q, steps.q.at(p, tile, head_of(tile, group), row_of(tile, group), panel), shared.of_q.full(at_q.stage));
    }
    at_q.next();
#pragma unroll 1
    for (int block = 0; block < tile.blocks; ++block) {
      if (block + 1 < tile.blocks) fetch_block(k, steps.k, shared.k, shared.of_k, at_k, block + 1);
      fetch_block(v, steps.v, shared.v, shared.of_v, at_v, block);
    }
  });
}

struct Consumer {
  const Attention& p;
  Shared& shared;
  const int warp, group = warp / 4;
  RingPlace<Q_BUFFERS> at_q = {};
  RingPlace<STAGES> at_k = {}, at_v = {};
  int storing = -1;  // the buffer of q from which TMA may still be reading outputs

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

  DEVICE void start_scores(float (&scores)[TILE_N / 2]) const {
    const u64 q = operand_descriptor(address_of(shared.q[at_q.stage][group])), k = operand_descriptor(address_of(shared.k[at_k.stage]));
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < ceil_div(HEAD_DIM, 16); ++slice) {
      const int panel = slice / 4, within = slice % 4 * 32;
      wgmma<Input, true, true, false>(scores, q + (panel * Q_PANEL + within) / 16, k + (panel * KV_PANEL + within) / 16, 0, slice > 0);
    }
    wgmma_commit();
  }

  DEVICE void start_values(float (&outputs)[SECOND_N / 2], const u32 (&weights)[TILE_N / 16][4]) const {
    const u64 v = operand_descriptor(address_of(shared.v[at_v.stage]), KV_PANEL);
    shared.of_v.await_full(at_v);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < TILE_N / 16; ++slice) wgmma<Input, false>(outputs, weights[slice], v + slice * LINE, true);
    wgmma_commit();
  }

  DEVICE void attend(float (&outputs)[SECOND_N / 2], const Tile& tile) {
    float scores[TILE_N / 2];
    u32 weights[TILE_N / 16][4];
    Softmax softmax;
    auto weigh = [&](int block) {
      wgmma_claim(scores);
      release(shared.of_k, at_k);
      softmax.weigh<WINDOWED>(scores, p.scoring, p.visible(tile, row_of(tile, group) + warp % 4 * 16, block));
      wgmma_claim(scores);  // or the softmax sinks below the wait for the values
    };
    auto round_weights = [&] {
#pragma unroll
      for (int slice = 0; slice < TILE_N / 16; ++slice) {
        round_slice(weights[slice], scores, slice);
        wgmma_claim(weights[slice]);  // or the arithmetic sinks below the fence
      }
    };
    auto await_values = [&] {
      wgmma_wait<0>();
      wgmma_claim(outputs);
      release(shared.of_v, at_v);
    };

    shared.of_q.await_full(at_q);
    shared.of_k.await_full(at_k);
    await_turn();
    start_scores(scores);
    pass_turn();
    wgmma_wait<0>();
    weigh(0);
    round_weights();
    finish_storing();
    if (tile.blocks > 1) shared.of_k.await_full(at_k);
#pragma unroll 1
    for (int block = 1; block < tile.blocks; ++block) {
      await_turn();
      start_scores(scores);
      start_values(outputs, weights);
      pass_turn();
      wgmma_wait<1>();
      weigh(block);
      if (block + 1 < tile.blocks) shared.of_k.await_full(at_k);  // here it keeps the next wait from rising above the softmax
      await_values();
      round_weights();
      softmax.rescale(outputs);
      wgmma_claim(outputs);
    }
    start_values(outputs, weights);
    await_values();
    softmax.normalize(outputs);
  }

  DEVICE void store(const float (&outputs)[SECOND_N / 2], const Tile& tile, const TensorMap& o, Steps steps) {
    const int lane = threadIdx.x % 32, row = row_of(tile, group) + warp % 4 * 16;
    const u32 rows = address_of(shared.q[at_q.stage][group]) + warp % 4 * 16 * LINE;
#pragma unroll
    for (int slice = 0; slice < ceil_div(HEAD_DIM, 16); ++slice) {
      u32 pairs[4];
      round_slice(pairs, outputs, slice);
      store_matrices<false>(rows + slice / 4 * Q_PANEL + lane % 16 * LINE + ((slice % 4 * 2 + lane / 16) ^ lane % 8) * 16, pairs);
    }
    async_proxy_fence();
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) tma_store(o, steps.at(p, tile, head_of(tile, group), row, panel), rows + panel * Q_PANEL);
    storing = at_q.stage;
    at_q.next();
    if (Q_BUFFERS == 1) finish_storing();
  }

  DEVICE void run(const TensorMap& o, Steps steps) {
    if (group == WARPGROUPS - 1) pass_turn();  // the first is group 0's
    for_each_tile(p, [&](const Tile& tile) {
      float outputs[SECOND_N / 2] = {};
      wgmma_claim(outputs);
      attend(outputs, tile);
      store(outputs, tile, o, steps);
    });
    tma_store_wait<0>();
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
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
    shared.of_q.init(1, WARPS);
    shared.of_k.init(1, WARPS);
    shared.of_v.init(1, WARPS);
    mbarrier_init_fence();
  }
  __syncthreads();
  if (warp < 4) {
    shrink_registers<WARPGROUPS == 2 ? 40 : 32>();
    if (warp == 0 && elect_one()) produce(p, steps, q, k, v, shared);
  } else {
    grow_registers<WARPGROUPS == 2 ? 232 : 160>();
    Consumer{p, shared, warp - 4}.run(o, steps.o);
  }
}
