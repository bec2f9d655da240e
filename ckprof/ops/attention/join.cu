// Joins the parts of paged.cuh in fp32, and in a fixed order. A block takes one query, and its warps the parts in turn.
#include "paged.cuh"

constexpr int MOST_WARPS = 8, RUN = HEAD_DIM > 128 ? 8 : 4;  // outputs for each lane

struct Joined {
  float largest = Softmax::LOWEST, sum = 0, outputs[RUN] = {};

  DEVICE void add(const Part& part, int column) {
    float own[RUN];
    unpack(load<RUN>(part.outputs + column), own);
    const float top = fmaxf(largest, part.largest), shrink = exp2_approx(largest - top), weight = exp2_approx(part.largest - top);
#pragma unroll
    for (int i = 0; i < RUN; ++i) outputs[i] = outputs[i] * shrink + own[i] * weight;
    sum = sum * shrink + part.sum * weight;
    largest = top;
  }
};

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS) join_parts(Input* o, const Paged p) {
  __shared__ Part of_warps[MOST_WARPS];
  const int warps = blockDim.x / 32;
  const int sequence = blockIdx.x / p.heads, head = blockIdx.x % p.heads, warp = threadIdx.x / 32, column = threadIdx.x % 32 * RUN;
  const Shares written = p.shares[sequence], shares = p.length(sequence) ? written : Shares{0, -1};
  const int busy_warps = min(warps, shares.last + 1 - shares.first);
  const bool is_inside = column < HEAD_DIM;
  Joined joined;
#pragma unroll 8
  for (int share = shares.first + warp; is_inside && share <= shares.last; share += warps) joined.add(p.part(share, sequence, head), column);
  if (is_inside) store(of_warps[warp].outputs + column, pack<float>(joined.outputs));
  if (column == 0) {
    of_warps[warp].largest = joined.largest;
    of_warps[warp].sum = joined.sum;
  }
  __syncthreads();
  if (warp || !is_inside) return;
  for (int other = 1; other < busy_warps; ++other) joined.add(of_warps[other], column);
#pragma unroll
  for (int i = 0; i < RUN; ++i) joined.outputs[i] = joined.sum == 0 ? 0 : __fdividef(joined.outputs[i], joined.sum);
  store(o + i64(blockIdx.x) * HEAD_DIM + column, pack<Input>(joined.outputs));
}
