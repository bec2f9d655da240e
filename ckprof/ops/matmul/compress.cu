// Prunes the sparse operand by strips, and lays it out for the tensor cores. It is not timed.
// A block makes one slab, and a thread takes 16 of k in one row. What lies outside a is zero.
#include "compressed.cuh"
#include "sparsity.cuh"

extern "C" __global__ void __launch_bounds__(64 * Slab::DEPTH / 16)
compress_operand(const Compressed target, const View<Input> a, int m, int k, int batches) {
  const int steps = ceil_div(k, Slab::DEPTH), chunk = threadIdx.x / 64;
  const int batch = blockIdx.x / target.down / steps, step = blockIdx.x / target.down % steps;
  const int row = blockIdx.x % target.down * 64 + threadIdx.x % 64;
  Packed<Input, 8> values = {};
  u32 nibbles = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int first = step * Slab::DEPTH + chunk * 16 + i * 4;
    Packed<Input, 4> group = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (batch < batches && row < m && first < k) group.set(j, load<1>(a.at(batch, row, first + j)).bits(0));
    }
    const u32 nibble = nibble_for(two_largest(group));
    values.set(2 * i, pick(group, nibble % 4));
    values.set(2 * i + 1, pick(group, nibble / 4));
    nibbles |= nibble << 4 * i;
  }
  Slab& slab = target.slabs[blockIdx.x];
  store(reinterpret_cast<Input*>(slab.values + Slab::value_offset(row % 64, chunk * sizeof values)), values);
  slab.nibbles(row % 64, chunk) = nibbles;
}
