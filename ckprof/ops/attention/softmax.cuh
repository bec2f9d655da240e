// The online softmax of a warp's 16 queries, on scores that lie in the tensor cores' accumulators.
//
// A lane has two rows, 8 apart. Its values 4j..4j+3 are two adjacent columns of the j-th eight, in the one row and then the other.
//   INPUT      the type of q, k, v and o
//   HEAD_DIM   the elements of a head
//   CAPPED     whether scores are soft-capped
#pragma once
#include "packed.cuh"

using Input = INPUT;

// Turns a product of q and k into a power of two: `factor` times it, or under a cap, times its tanh.
struct Scoring {
  float factor;
  float cap_factor;  // gives the power of two that is exp(2x), for tanh(x)

  // tanh.approx would be off by 2^-11 of the cap.
  DEVICE float capped(float product) const { return 1 - __fdividef(2, 1 + exp2_approx(product * cap_factor)); }
};

// The keys of a block that each of a lane's two rows sees.
struct Visible {
  bool is_partial;  // the same in the whole warp; otherwise they see all
  int first[2], end[2];
};

template <class Join> DEVICE float over_the_row(float x, Join join) {
  x = join(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return join(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

struct Softmax {
  static constexpr float LOWEST = -3e38f;  // is finite, so a row that has seen no key yet needs no care
  // Past this exponent, what rounding took from the largest one could overflow a weight.
  static constexpr float HUGE_EXPONENT = 0x1p20f;

  float largest[2] = {LOWEST, LOWEST};  // exponents so far
  float sums[2] = {};                   // of this lane's weights
  float shrink[2];                      // by which the last block has made earlier weights smaller

  // Turns a block's products into weights, where the largest so far weighs 1.
  template <bool HAS_WINDOW, int COUNT> DEVICE void weigh(float (&x)[COUNT], Scoring scoring, const Visible& visible) {
#pragma unroll
    for (int i = 0; CAPPED && i < COUNT; ++i) x[i] = scoring.capped(x[i]);
    if (visible.is_partial) mask<HAS_WINDOW>(x, visible);

    float tops[2] = {x[0], x[2]}, factor = scoring.factor;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) tops[i / 2 % 2] = fmaxf(tops[i / 2 % 2], x[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float top = fmaxf(largest[row], factor * over_the_row(tops[row], [](float a, float b) { return fmaxf(a, b); }));
      shrink[row] = exp2_approx(largest[row] - top);
      sums[row] *= shrink[row];
      largest[row] = top;
    }
    if (__any_sync(ALL_LANES, fmaxf(fabsf(largest[0]), fabsf(largest[1])) > HUGE_EXPONENT)) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) x[i] = __fmul_rn(x[i], factor);
      factor = 1;
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      x[i] = exp2_approx(fmaf(x[i], factor, -largest[i / 2 % 2]));
      sums[i / 2 % 2] += x[i];
    }
  }

  template <bool HAS_WINDOW, int COUNT> DEVICE static void mask(float (&x)[COUNT], const Visible& visible) {
    const int own = threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int key = i / 4 * 8 + i % 2, row = i / 2 % 2;
      if (key >= visible.end[row] - own || (HAS_WINDOW && key < visible.first[row] - own)) x[i] = -__uint_as_float(0x7f800000);
    }
  }

  template <int COUNT> DEVICE void rescale(float (&outputs)[COUNT]) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) outputs[i] *= shrink[i / 2 % 2];
  }

  DEVICE float total(int row) const { return over_the_row(sums[row], [](float a, float b) { return a + b; }); }

  // Comes before `round_outputs`. A query that has seen no key gives zeros.
  DEVICE void finish() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = total(row);
      shrink[row] = sum == 0 ? 0 : __fdividef(1, sum);
    }
  }

  // Does as `round_slice`, for outputs that have yet to be divided by their sums.
  template <int COUNT> DEVICE void round_outputs(u32 (&pairs)[4], const float (&x)[COUNT], int slice) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<Input>(x[8 * slice + 2 * i] * shrink[i % 2], x[8 * slice + 2 * i + 1] * shrink[i % 2]);
  }
};

// Rounds 16 columns to the four 8x8 matrices that the tensor cores take as their first operand.
template <int COUNT> DEVICE void round_slice(u32 (&pairs)[4], const float (&x)[COUNT], int slice) {
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<Input>(x[8 * slice + 2 * i], x[8 * slice + 2 * i + 1]);
}
