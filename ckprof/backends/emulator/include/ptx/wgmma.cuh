// Host twins of the header with this name.
#pragma once
#include "ptx/scalar.cuh"

using emu::wgmma_commit, emu::wgmma_fence;
template <int PENDING> DEVICE void wgmma_wait() { emu::wgmma_wait(PENDING); }
template <int COUNT> DEVICE void wgmma_claim(float (&d)[COUNT]) { emu::wgmma_claim(d); }

template <class T, bool K_MAJOR_A, bool K_MAJOR_B, int COUNT>
DEVICE void wgmma(float (&d)[COUNT], u64 a, u64 b, bool accumulate) {
  emu::wgmma({FORMAT_OF<T>, d, 2 * COUNT, a, b, K_MAJOR_A, K_MAJOR_B, accumulate});
}
