// A GEMM as every family of kernels sees it. description.py fills in the struct and these macros:
//   INPUT, OUTPUT, BIAS, GATE   element types
//   A_FORMAT                    how a is stored: see formats.cuh
//   A_K_MAJOR, B_K_MAJOR        whether k is the operand's contiguous axis
//   WEIGHTS                     the number of matrices b, which share each tile's width equally
//   STACKED                     the number of matrices in a, which share its rows equally
//   IN_PARTS                    the operand, if any, whose rows or columns lie in up to three tensors
//   ROW_POLICY                  which rows go with which b: see tile_order.cuh
//   D_TRANSPOSED                whether m is the contiguous axis of d
//   BY_ROW                      whether the bias and the alphas have a value for each row, not each column
//   EPILOGUE, SCALES, BUILT_IN, FAST_MATH, SPMM_OPTIONS   see epilogue.cuh
#pragma once
#include "formats.cuh"
#include "tile_order.cuh"

using Output = OUTPUT;
using Bias = BIAS;
using Accumulator = AccumulatorOf<Input>;
using Rows = ROW_POLICY;

enum class Activation : int { NONE, GELU, RELU, ABS, SIGMOID, LEAKYRELU, CLIPPEDRELU, TANH, SILU, GELU_ERF, GELU_QUICK };

constexpr bool A_IN_PARTS = IN_PARTS == 'a', B_IN_PARTS = IN_PARTS == 'b';

struct Matmul {
  A_FORMAT::Stored a;
  Matrix<const Input> b[2];  // the first WEIGHTS of them count
  Matrix<Output> d;
  View<Output> c;  // these six may be null
  View<GATE> gate;
  const float* alphas;
  const Bias* bias;
  const float *scale_a, *scale_b;
  const Input* later_parts[2];  // each is moved back by the parts before it, so that it takes the whole operand's indices
  int later_starts[2];
  i64 bias_stride;
  int all_rows;  // of d. m counts stacked rows too, and a kernel may lower it to the end of a group.
  int m, n, k, batches;
  float alpha, beta;
  Activation activation;
  float argument_1, argument_2;

  DEVICE int rows_of_d() const { return STACKED == 2 ? all_rows : m; }

  // Returns the one of three that goes with the part in which a tile starts. No tile lies in two.
  template <class T> DEVICE T of_part(int start, T first, T second, T third) const {
    return start < later_starts[0] ? first : start < later_starts[1] ? second : third;
  }
  template <bool IS_IN_PARTS, class Stored> DEVICE Stored part_at(int start, Stored whole) const {
    if constexpr (IS_IN_PARTS) whole.data = of_part(start, whole.data, later_parts[0], later_parts[1]);
    return whole;
  }

  // These return the scales of one block of k. What lies outside the matrix takes the nearest.
  DEVICE const float* block_scale_a(int block, int row) const { return scale_a + i64(block) * all_rows + min(row, all_rows - 1); }
  DEVICE const float* block_scale_b(int block, Origin at) const {
    const i64 line = Rows::group(at) * ceil_div(n, SCALE_BLOCK) + min(at.column, n - 1) / SCALE_BLOCK;
    return scale_b + line * ceil_div(k, SCALE_BLOCK) + block;
  }
};

// A tile is HEIGHT by BREADTH accumulators.
template <int HEIGHT, int BREADTH> using TileOrder = Rows::Order<HEIGHT, BREADTH / WEIGHTS>;
