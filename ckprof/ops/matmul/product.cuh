// A product as every family sees it. product.py fills in the struct and these macros:
//   INPUT, OUTPUT, BIAS, GATE   element types
//   A_K_MAJOR, B_K_MAJOR        whether k is the operand's contiguous axis
//   SPARSE                      a is 2:4, and laid out as compressed.cuh says
//   D_TRANSPOSED                m is the contiguous axis of d
//   BY_ROW                      the bias and the alphas have a value for each row, not each column
//   EPILOGUE, FAST_MATH         see epilogue.cuh
#pragma once
#include "compressed.cuh"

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

enum class Activation : int { NONE, GELU, RELU, ABS, SIGMOID, LEAKYRELU, CLIPPEDRELU, TANH };

struct Product {
  Either<SPARSE, Compressed, Matrix<const Input>> a;
  Matrix<const Input> b;
  Matrix<Output> d;
  View<Output> c;  // these four may be null
  View<GATE> gate;
  const float* alphas;
  const Bias* bias;
  i64 bias_stride;
  int m, n, k, batches;
  float alpha, beta;
  Activation activation;
  float argument_1, argument_2;
};

// The corner of a tile of d.
struct Origin { int batch, row, column; };

// Numbers the tiles of d in bands of `band` tile columns, row by row within each band, so that
// the tiles in flight share their operands in the L2.
template <int ROWS, int COLUMNS> struct TileOrder {
  u32 down, across, band;

  DEVICE TileOrder(const Product& p, int band)
      : down(ceil_div(p.m, ROWS)), across(ceil_div(p.n, COLUMNS)), band(band) {}

  DEVICE u32 tiles_per_batch() const { return down * across; }

  DEVICE Origin operator[](u32 tile) const {
    const u32 batch = tile / tiles_per_batch(), in_batch = tile % tiles_per_batch();
    const u32 first_column = in_batch / (band * down) * band, in_band = in_batch % (band * down);
    const u32 width = min(band, across - first_column);
    return {int(batch), int(in_band / width * ROWS), int((first_column + in_band % width) * COLUMNS)};
  }
};
