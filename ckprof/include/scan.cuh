// Inclusive scans over the lanes of a whole warp.
#pragma once
#include "base.cuh"

// Joins each lane's value with those of the lanes before it.
template <class Join> DEVICE int warp_scan(int value, Join join) {
#pragma unroll
  for (int gap = 1; gap < 32; gap *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, value, gap);
    if (threadIdx.x % 32 >= gap) value = join(value, earlier);
  }
  return value;
}

DEVICE int running_sum(int value) { return warp_scan(value, [](int x, int y) { return x + y; }); }
