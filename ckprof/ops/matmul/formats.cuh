// The formats in which a GEMM's first operand can be stored. A_FORMAT names one of them.
//
// Each family of kernels has an operand policy for each format, which takes the operand from memory
// to the arithmetic. A family's main loop knows the operand only through that policy.
#pragma once
#include "compressed.cuh"

// Rows and columns as they are stored.
template <class T> struct Matrix {
  T* data;
  i64 row_stride, batch_stride;  // in elements; a batch stride of 0 broadcasts

  DEVICE T* at(int batch, int row, int column) const {
    return data + batch * batch_stride + row * row_stride + column;
  }
};

struct Dense { using Stored = Matrix<const Input>; };

// Dense, in two matrices: the weights of a gated GEMM that has been flipped.
struct Stacked : Dense {};

// Two of every four elements along k are kept, as compressed.cuh lays them out.
struct Sparse { using Stored = Compressed; };

// Dense, with a scale for every SCALE_BLOCK elements of a row of a, and for every square of b.
struct BlockScaled : Dense {};
constexpr int SCALE_BLOCK = 128;

#ifdef GROUP_SIZE
#include "four_bit/slab.cuh"
#endif
