// GPTQ's act-order scatters each group of scales along k. Sorting k by group undoes that, in the weights and in a alike.
#include "packed.cuh"

// Lists each expert's terms group by group, with a thread for each term. Any g_idx gives a permutation. It is not timed.
extern "C" __global__ void sort_terms(int* order, const int* __restrict__ g_idx, int k) {
  const int term = blockIdx.x * blockDim.x + threadIdx.x;
  if (term >= k) return;
  const int* groups = g_idx + i64(blockIdx.y) * k;
  const int own = groups[term];
  int place = 0;
  for (int other = 0; other < k; ++other) place += other < term ? groups[other] <= own : groups[other] < own;
  order[i64(blockIdx.y) * k + place] = term;
}

// Puts each row of a in the order of its expert's weights. A thread takes 16 bytes. Without experts, `offsets` is null.
extern "C" __global__ void gather_terms(INPUT* sorted, const INPUT* a, i64 row_stride, const int* order, const int* offsets, int experts, int k) {
  const int row = blockIdx.x, first = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  if (first >= k) return;
  int expert = 0;
  while (expert < experts - 1 && offsets[expert] <= row) ++expert;
  const Packed<int, 8> terms = load<8>(order + i64(expert) * k + first);
  Packed<INPUT, 8> values = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) values.set(i, load<1>(a + row * row_stride + terms.words[i]).bits(0));
  store(sorted + i64(row) * k + first, values);
}
