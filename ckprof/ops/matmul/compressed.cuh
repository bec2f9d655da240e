// A 2:4 operand in the form that every family reads. compress.cu makes it.
//
// It is cut into slabs of 64 rows by 128 bytes of the dense k, each of them contiguous, so that it
// reaches shared memory by a plain copy. A slab holds 64 bytes of values a row, under wgmma's
// 64-byte swizzle, and then the metadata in the order in which a warp's lanes hold it.
#pragma once
#include "packed.cuh"

using Input = INPUT;

// A matrix in any order, for what is read one element at a time.
template <class T> struct View {
  const T* data;
  i64 batch_stride, row_stride, column_stride;

  DEVICE const T* at(int batch, int row, int column) const {
    return data + batch * batch_stride + row * row_stride + column * column_stride;
  }
};

struct Slab {
  static constexpr int DEPTH = 128 / sizeof(Input);  // of the dense k
  static constexpr int SLICE_WORDS = DEPTH / 4;      // of metadata, for one mma of 16 rows

  u8 values[64 * 64];
  u32 metadata[4][2][SLICE_WORDS];  // by 16 rows, then by half of the depth

  DEVICE static int value_offset(int row, int byte) { return row * 64 + (byte ^ row / 2 % 4 * 16); }

  // The 16 bits that place the values of the dense k from 16 `chunk` on.
  DEVICE u16& nibbles(int row, int chunk) {
    const int lower = row / 8 % 2;
    u32* words = metadata[row / 16][chunk / (DEPTH / 32)];
    return sizeof(Input) == 2 ? reinterpret_cast<u16*>(words + row % 8 * 2 + chunk % 2)[lower]
                              : reinterpret_cast<u16*>(words + row % 8 * 4 + chunk / 2 % 2 * 2 + lower)[chunk % 2];
  }

  // This lane's metadata for the 16 rows from `row`. With 16-bit types only half of the lanes count.
  DEVICE u32 lane_metadata(int row, int slice) const {
    const int lane = threadIdx.x % 32;
    return metadata[row / 16][slice][sizeof(Input) == 2 ? lane / 4 * 2 + lane % 2 : lane];
  }
};

// An operand that has been cut into slabs of 64 rows.
template <class Kind> struct Slabs {
  Kind* slabs;
  i64 batch_stride;  // in slabs; 0 broadcasts
  u32 down;

  // A tile's slabs follow each other. Those past the last row are other rows' slabs, or the few
  // empty ones at the end; their products are never stored.
  DEVICE Kind& at(int batch, int row, u32 step) const {
    return slabs[batch * batch_stride + min(u32(row) / 64, down - 1) + u64(step) * down];
  }
};

using Compressed = Slabs<Slab>;
