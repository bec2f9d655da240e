// The pipeline of STAGES buffers between the thread that fetches and the warps that multiply.
#pragma once
#include "operands.cuh"

constexpr int B_OFFSET = ceil_div(A::BYTES, 1024) * 1024;

using StageBuffers = u8[STAGES][B_OFFSET + A::LINES * WEIGHTS * B::BYTES];
using PipelineState = RingPlace<STAGES>;
struct Barriers : Ring<STAGES> { u64 gathered; };

struct Pipeline {
  StageBuffers& stages;
  Barriers& barriers;
  A::SideData (&side_data)[STAGES];

  DEVICE u32 full(int stage) const { return barriers.full(stage); }
  DEVICE void init() const { barriers.init(1 + A::SIDE_LANES, TILE_WARPS * CLUSTER); }
  DEVICE void await_empty(PipelineState state) const { barriers.await_empty(state); }

  // Tells every block of the cluster that this warp is done with the stage.
  DEVICE void release(int stage) const {
    const int lane = threadIdx.x % 32;
    if (lane >= CLUSTER) return;
    if constexpr (CLUSTER > 1) mbarrier_arrive_at(barriers.empty(stage), lane);
    else mbarrier_arrive(barriers.empty(stage));
  }
};

// The kernel's parameters that say where the operands are.
struct Sources {
  const A::Source& a;
  const TensorMap& a_edge;
  Maps b[2];  // the second is a gated GEMM's up weight, even where that has been flipped into a
  const TensorMap &second, &third;  // parts of an operand

  template <bool IS_IN_PARTS, class Source> DEVICE const Source& at(const Matmul& p, int start, const Source& first) const {
    if constexpr (IS_IN_PARTS) return *p.of_part(start, &first, &second, &third);
    return first;
  }
};

// Fills the stages of one tile with its operands. One thread runs it.
struct OperandFetcher {
  const A a;
  const B b[2];  // the first WEIGHTS of them count

  DEVICE OperandFetcher(const Matmul& p, Origin tile, const Sources& from)
      : a(from.at<A_IN_PARTS>(p, tile.row, from.a), from.a_edge, from.b[1], p.a.batch_stride ? tile.batch : 0, tile.row, Rows::end(tile, p.m)),
        b{weight(p, tile, from, 0), weight(p, tile, from, 1)} {}

  DEVICE static B weight(const Matmul& p, Origin tile, const Sources& from, int i) {
    return {from.at<B_IN_PARTS>(p, tile.column, from.b[i].whole), from.b[i].edge, multicast_of_b(), p.b[0].batch_stride ? tile.batch : 0, tile.column, Rows::end_of_columns(tile, p.n)};
  }

  DEVICE void fetch(const Pipeline& pipeline, PipelineState state, u32 step) const {
    const u32 stage = address_of(pipeline.stages[state.stage]), full = pipeline.full(state.stage);
    pipeline.await_empty(state);
    mbarrier_arrive_expecting(full, a.bytes() + A::LINES * WEIGHTS * b[0].bytes());
    a.fetch(stage, step, full);
#pragma unroll
    for (int i = 0; i < A::LINES * WEIGHTS; ++i) b[i % WEIGHTS].fetch(stage + B_OFFSET + i * B::BYTES, step * A::LINES + i / WEIGHTS, full);
  }
};

// Fills the stages of one tile with a's side data. A whole warp runs it.
struct SideFetcher : A::SideFetcher {
  DEVICE SideFetcher(const Matmul& p, Origin tile, const Sources&) : A::SideFetcher(p, tile) {}

  DEVICE void fetch(const Pipeline& pipeline, PipelineState state, u32 step) const {
    pipeline.await_empty(state);
    A::SideFetcher::fetch(pipeline.side_data[state.stage], step);
    mbarrier_arrive_after_copies(pipeline.full(state.stage));
  }
};
