#include "ptx/scalar.cuh"

extern "C" __global__ void spin(int duration) {
  const u64 start = nanoseconds();
  while (nanoseconds() - start < duration) {}
}
