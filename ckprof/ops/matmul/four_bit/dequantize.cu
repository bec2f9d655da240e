// Rounds a checkpoint's weights to 16 bits, for a baseline that takes no others. A block makes one row. It is not timed.
#include "checkpoint.cuh"

extern "C" __global__ void dequantize(INPUT* weights, const Checkpoint from) {
  for (int term = threadIdx.x; term < from.k; term += blockDim.x) {
    const float weight[] = {from.weight(0, blockIdx.x, term)};
    store(weights + i64(blockIdx.x) * from.k + term, pack<INPUT>(weight));
  }
}
