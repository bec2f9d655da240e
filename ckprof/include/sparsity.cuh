// Groups of four elements, of which 2:4 sparsity keeps two. A mask has a bit for each element.
#pragma once
#include "packed.cuh"

// Orders elements by size. Zero of either sign is least, and NaN is greatest.
template <class T> DEVICE u32 magnitude(const Packed<T, 4>& group, int i) {
  if constexpr (is_integer<T>) return max(int(T(group.bits(i))), -int(T(group.bits(i))));
  else return group.bits(i) & group.MASK >> 1;
}

template <class T> DEVICE u32 nonzeros(const Packed<T, 4>& group) {
  u32 mask = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) mask |= ((is_integer<T> ? group.bits(i) : magnitude(group, i)) != 0) << i;
  return mask;
}

// Ties go to the lower index.
template <class T> DEVICE u32 two_largest(const Packed<T, 4>& group) {
  u32 key[4], mask = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) key[i] = magnitude(group, i) * 4 + 3 - i;
  const u32 second = max(min(max(key[0], key[1]), max(key[2], key[3])),
                         max(min(key[0], key[1]), min(key[2], key[3])));
#pragma unroll
  for (int i = 0; i < 4; ++i) mask |= (key[i] >= second) << i;
  return mask;
}

// Two rising indices, as `first | second << 2`, that cover a mask of at most two bits.
// A shorter mask is filled up with the lowest indices.
DEVICE u32 nibble_for(u32 mask) { return 0x000e0dcc09884444ull >> 4 * mask & 15; }

// Registers cannot be indexed, but they can be shifted.
template <class T> DEVICE u32 pick(const Packed<T, 4>& group, u32 index) {
  const u64 all = sizeof(T) == 1 ? group.words[0] : u64(group.words[sizeof(T) - 1]) << 32 | group.words[0];
  return all >> index * group.BITS & group.MASK;
}
