// A product as every family sees it. product.py fills in the struct and these macros:
//   INPUT, OUTPUT, BIAS, GATE   element types
//   A_K_MAJOR, B_K_MAJOR        whether k is the operand's contiguous axis
//   SPARSE                      a is 2:4, and laid out as compressed.cuh says
//   D_TRANSPOSED                m is the contiguous axis of d
//   BY_ROW                      the bias and the alphas have a value for each row, not each column
//   GATED                       d is activation(a b) (a up), so half of a tile's sums are of each
//   GROUPED                     stretches of rows have a b of their own
//   SCALE                       what shares a scale of a or of b
//   EPILOGUE, BUILT_IN, FAST_MATH   see epilogue.cuh
#pragma once
#include "compressed.cuh"
#include "tile_order.cuh"

using Output = OUTPUT;
using Bias = BIAS;
using Accumulator = AccumulatorOf<Input>;

// Rows and columns as they are stored.
template <class T> struct Matrix {
  T* data;
  i64 row_stride, batch_stride;  // in elements; a batch stride of 0 broadcasts

  DEVICE T* at(int batch, int row, int column) const {
    return data + batch * batch_stride + row * row_stride + column;
  }
};

enum class Activation : int { NONE, GELU, RELU, ABS, SIGMOID, LEAKYRELU, CLIPPEDRELU, TANH, SILU, GELU_ERF };

enum class Scale { NONE, TENSOR, ROW, BLOCK };
constexpr Scale SCALED_BY = Scale::SCALE;
constexpr int SCALE_BLOCK = 128, SUMS = 1 + GATED;

struct Product {
  Either<SPARSE, Compressed, Matrix<const Input>> a;
  Matrix<const Input> b, up;
  Matrix<Output> d;
  View<Output> c;  // these six may be null
  View<GATE> gate;
  const float* alphas;
  const Bias* bias;
  const float *scale_a, *scale_b;
  i64 bias_stride;
  int all_rows;  // m, which a kernel may lower to the end of a group
  int m, n, k, batches;
  float alpha, beta;
  Activation activation;
  float argument_1, argument_2;

  // Of the `block`-th stretch of k. What lies outside takes the nearest.
  DEVICE const float* block_scale_a(int block, int row) const { return scale_a + i64(block) * all_rows + min(row, all_rows - 1); }
  DEVICE const float* block_scale_b(int block, Origin at) const {
    const i64 line = (GROUPED ? at.batch * ceil_div(n, SCALE_BLOCK) : 0) + min(at.column, n - 1) / SCALE_BLOCK;
    return scale_b + line * ceil_div(k, SCALE_BLOCK) + block;
  }
};

// COLUMNS counts sums.
template <int ROWS, int COLUMNS>
using TileOrder = Either<GROUPED, GroupedOrder<ROWS, COLUMNS / SUMS>, DenseOrder<ROWS, COLUMNS / SUMS>>;
