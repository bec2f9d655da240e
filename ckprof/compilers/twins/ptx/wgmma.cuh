// Host twins of the header with this name.
#pragma once
#include "ptx/scalar.cuh"

using emu::wgmma_commit, emu::wgmma_fence;
template <int PENDING> DEVICE void wgmma_wait() { emu::wgmma_wait(PENDING); }
using emu::wgmma_claim;

template <class T, bool K_MAJOR_A, bool K_MAJOR_B, bool IS_SPARSE, int COUNT>
DEVICE void wgmma(AccumulatorOf<T> (&d)[COUNT], u64 a, u64 b, u32 metadata, bool accumulate) {
  emu::wgmma({FORMAT_OF<T>, d, 2 * COUNT, a, b, K_MAJOR_A, K_MAJOR_B, accumulate, IS_SPARSE, metadata});
}

template <class T, bool K_MAJOR_B = true, int COUNT> DEVICE void wgmma(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
  emu::wgmma({FORMAT_OF<T>, d, 2 * COUNT, 0, b, true, K_MAJOR_B, accumulate, false, 0, true, {a[0], a[1], a[2], a[3]}});
}
