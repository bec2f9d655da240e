// The plainest copy: each thread moves 16 bytes, and one more moves the tail.
#include "base.cuh"

extern "C" __global__ void copy(u8* __restrict__ target, const u8* __restrict__ source, i64 bytes) {
  const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * 16;
  if (first + 16 <= bytes) {
    *reinterpret_cast<uint4*>(target + first) = *reinterpret_cast<const uint4*>(source + first);
  } else {
    for (i64 i = first; i < bytes; ++i) target[i] = source[i];
  }
}
