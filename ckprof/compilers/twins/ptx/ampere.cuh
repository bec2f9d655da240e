// Host twins of the header with this name.
#pragma once
#include "ptx/scalar.cuh"

template <int BYTES> DEVICE void copy_async(u32 to, const void* from, int valid = BYTES) {
  emu::copy_async(to, from, BYTES, valid);
}
using emu::copy_async_commit;
DEVICE void copy_async_once(u32 to, const void* from, int valid) { emu::copy_async(to, from, 16, valid); }
template <int PENDING> DEVICE void copy_async_wait() { emu::copy_async_wait(PENDING); }

template <bool TRANSPOSE> DEVICE void load_matrices(u32 (&r)[4], u32 row) {
  emu::load_matrices(r, row, TRANSPOSE);
}

template <class T, int N>
DEVICE void mma(AccumulatorOf<T> (&d)[4], const u32 (&a)[4], const u32 (&b)[N], u32 metadata = 0) {
  emu::mma({FORMAT_OF<T>, d, a, b, N == 4, metadata});
}
