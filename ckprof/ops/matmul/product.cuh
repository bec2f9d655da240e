// A product as every family sees it. product.py fills in the struct and these macros:
//   INPUT, OUTPUT, BIAS, GATE   element types
//   A_K_MAJOR, B_K_MAJOR        whether k is the operand's contiguous axis
//   SPARSE                      a is 2:4, and laid out as compressed.cuh says
//   D_TRANSPOSED                m is the contiguous axis of d
//   BY_ROW                      the bias and the alphas have a value for each row, not each column
//   EPILOGUE, FAST_MATH         see epilogue.cuh
#pragma once
#include "compressed.cuh"
#include "divisor.cuh"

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

// Numbers the tiles of d so that those in flight share their operands. Bands of columns do that for
// the L2. Within a band, groups of rows, each taken column by column, do it for the multiprocessors of
// one GPC, whose requests for the same line are merged. `Product.tile_order` fills it in.
template <int ROWS, int COLUMNS> struct TileOrder {
  Divisor per_batch, per_band, per_group, per_last_bands_group;  // tiles
  Divisor height, last_height;                                   // of a group
  u32 band_width, last_band, last_group;

  DEVICE Origin operator[](u32 tile) const {
    const u32 in_batch = per_batch.remainder(tile);
    const u32 band = per_band.quotient(in_batch), in_band = per_band.remainder(in_batch);
    const Divisor tiles = either(band == last_band, per_last_bands_group, per_group);
    const u32 group = tiles.quotient(in_band), in_group = tiles.remainder(in_band);
    const Divisor rows = either(group == last_group, last_height, height);
    const u32 row = group * height.value + rows.remainder(in_group), column = band * band_width + rows.quotient(in_group);
    return {int(per_batch.quotient(tile)), int(row * ROWS), int(column * COLUMNS)};
  }

  // Field by field, or the parameters would be copied to the stack.
  DEVICE static Divisor either(bool first, Divisor x, Divisor y) {
    return {first ? x.value : y.value, first ? x.multiplier : y.multiplier, first ? x.shift : y.shift};
  }
};
