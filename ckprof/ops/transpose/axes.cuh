// What the transposes share. permutation.py fills in the structs and these macros:
//   ELEMENT   an unsigned type of the elements' size: they are moved, never read as numbers
//   INDEX     int, or i64 for 2^31 elements and more
#pragma once
#include "divisor.cuh"

using Element = ELEMENT;
using Index = INDEX;

// N elements that move in one access.
template <int N, class T = Element> struct alignas(N * sizeof(T)) Run {
  // Narrow elements share words, so that the compiler keeps several in each register.
  using Word = Either<(sizeof(T) < 4 && N * sizeof(T) >= 4), u32, T>;
  static constexpr int PER_WORD = sizeof(Word) / sizeof(T), BITS = 8 * sizeof(T);
  Word words[N / PER_WORD];

  DEVICE T operator[](int i) const {
    if constexpr (PER_WORD > 1) return words[i / PER_WORD] >> i % PER_WORD * BITS;
    else return words[i];
  }
  // The run must have started as zeros.
  DEVICE void set(int i, T x) {
    if constexpr (PER_WORD > 1) words[i / PER_WORD] |= u32(x) << i % PER_WORD * BITS;
    else words[i] = x;
  }
};

template <int N> DEVICE const Run<N>& run_at(const Element* at) { return *reinterpret_cast<const Run<N>*>(at); }
template <int N> DEVICE Run<N>& run_at(Element* at) { return *reinterpret_cast<Run<N>*>(at); }

struct Offsets { Index source, target; };

// Some of the tensor's axes, the fastest first, counted through as one.
struct Axes {
  struct { Index extent, source, target; Divisor divisor; } axis[8];
  int rank;

  DEVICE Offsets operator[](Index index) const {
    Offsets at = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i + 1 >= rank) return {at.source + index * axis[i].source, at.target + index * axis[i].target};
      const Index outer = sizeof(Index) == 8 ? index / axis[i].extent : axis[i].divisor.quotient(index);
      const Index place = index - outer * axis[i].extent;
      at.source += place * axis[i].source;
      at.target += place * axis[i].target;
      index = outer;
    }
    return at;
  }
};
