// Lays a checkpoint's weights out as slab.cuh describes.
// A block makes one slab, and a thread what one lane will read of it. What lies outside the weights is zero.
#include "checkpoint.cuh"
#include "slab.cuh"

// Under act-order, `order` lists each expert's terms group by group. Otherwise it is null.
extern "C" __global__ void __launch_bounds__(128)
repack_weights(const FourBit::Stored target, const Checkpoint gate, const Checkpoint up, const int* order, int experts) {
  const int steps = ceil_div(gate.k, NibbleSlab::DEPTH), step = blockIdx.x / target.down % steps;
  const i64 expert = blockIdx.x / target.down / steps;
  const int fragment = blockIdx.x % target.down * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
  const Checkpoint from = fragment % STACKED ? up : gate;
  auto row_of = [&](int i) { return fragment / STACKED * 16 + i % 2 * 8 + lane / 4; };
  auto is_inside = [&](int i, int place) { return expert < experts && row_of(i) < from.n && place < from.k; };
  auto term_at = [&](int place) { return order ? order[expert * from.k + place] : place; };
  NibbleSlab& slab = target.slabs[blockIdx.x];

#if IS_INT4PACK
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Nibbles held = {};
    if (!expert) held.load(from, 16 * fragment, step, half);
    slab.words[half][threadIdx.x / 32][lane] = held.words;
    const int i = lane % 4, group = half * 64 / GROUP_SIZE + i;
    if (i >= Nibbles::GROUPS) continue;
    slab.scales[group][threadIdx.x / 4] = held.scales[i ? Nibbles::GROUPS - 1 : 0];
    slab.zeros[group][threadIdx.x / 4] = held.zeros[i ? Nibbles::GROUPS - 1 : 0];
  }
  return;
#endif
#pragma unroll 1
  for (int slice = 0; slice < 8; ++slice) {
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int pair = i / 2, place = step * NibbleSlab::DEPTH + slice * 16 + pair / 2 * 8 + lane % 4 * 2 + i % 2;
      if (is_inside(pair, place)) word |= placed(from.value(expert, row_of(pair), term_at(place)), pair) << i % 2 * 16;
    }
    slab.words[slice / 4][threadIdx.x / 32][lane].words[slice % 4] = word;
  }

  const int in_slab = lane % 4, first = step * NibbleSlab::DEPTH + in_slab * GROUP_SIZE, group = first / from.group_size;
  if (in_slab >= NibbleSlab::GROUPS) return;
  // A g_idx whose groups are unequal cannot be sorted into slabs, and must not pass unnoticed.
  bool is_sorted = true;
  for (int i = 0; order && is_inside(0, first) && i < GROUP_SIZE; ++i) is_sorted &= from.g_idx[expert * from.k + term_at(first + i)] == group;
  constexpr int SCALE_BITS = IS_MXFP4 ? 8 : 16;
  constexpr u32 NOT_A_NUMBER = 0x7fff;
  u32 scales = 0, zeros = 0;
  for (int i = 0; i < 2; ++i) {
    if (!is_inside(i, first)) continue;
    scales |= (is_sorted ? from.scale_bits(expert, row_of(i), group) : NOT_A_NUMBER) << i * SCALE_BITS;
    zeros |= from.zero(expert, row_of(i), group) << i * 8;
  }
  const int rows = threadIdx.x / 4;
  if constexpr (IS_MXFP4) reinterpret_cast<u16*>(&slab.scales[in_slab / 2][rows])[in_slab % 2] = scales;
  else slab.scales[in_slab][rows] = scales;
#if HAS_ZEROS
  slab.zeros[in_slab][rows] = zeros;
#endif
}
