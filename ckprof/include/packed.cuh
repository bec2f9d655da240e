// Runs of elements that move in one access, and their conversion to and from float.
#pragma once
#include "base.cuh"
#include "ptx/scalar.cuh"

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Packed {
  // Whole words, so that the compiler keeps two 16-bit elements in each register.
  using Word = Either<(N * sizeof(T) < 4), Either<N * sizeof(T) == 1, u8, u16>, u32>;
  static constexpr int BITS = 8 * sizeof(T), PER_WORD = 4 / sizeof(T);
  static constexpr u32 MASK = ~0u >> (32 - BITS);
  Word words[N * sizeof(T) / sizeof(Word)];

  DEVICE u32 bits(int i) const { return words[i / PER_WORD] >> i % PER_WORD * BITS & MASK; }

  // Element i must still be zero.
  DEVICE void set(int i, u32 bits) { words[i / PER_WORD] |= (bits & MASK) << i % PER_WORD * BITS; }

  template <int COUNT> DEVICE Packed<T, COUNT> part(int first) const {
    Packed<T, COUNT> some = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) some.set(i, bits(first + i));
    return some;
  }
};

template <class T, int N, class Wide> DEVICE void unpack(const Packed<T, N>& packed, Wide (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (is_integer<T>) {
      x[i] = T(packed.bits(i));
    } else if constexpr (sizeof(T) == 4) {
      x[i] = __uint_as_float(packed.words[i]);
    } else if constexpr (sizeof(T) == 2) {
      const float2 pair = unpack_pair<T>(packed.words[i / 2]);
      x[i] = i % 2 ? pair.y : pair.x;
    } else if constexpr (is_same<T, e5m2>) {  // the upper half of an f16
      x[i] = unpack_pair<f16>(packed.bits(i) << 8).x;
    } else {  // an f16 with one bit less of exponent, and no infinity
      const u32 sign = packed.bits(i) & 0x80, rest = packed.bits(i) & 0x7f;
      x[i] = 256 * unpack_pair<f16>(rest == 0x7f ? 0x7fff : sign << 8 | rest << 7).x;
    }
  }
}

template <class T, int N> DEVICE Packed<T, N> pack(const float (&x)[N]) {
  Packed<T, N> packed = {};
#pragma unroll
  for (int i = 0; i < N; i += sizeof(T) == 2 ? 2 : 1) {
    if constexpr (is_integer<T>) packed.set(i, round_to<T>(x[i]));
    else if constexpr (sizeof(T) == 4) packed.words[i] = __float_as_uint(x[i]);
    else packed.words[i / 2] = pack_pair<T>(x[i], N > 1 ? x[(i + 1) % N] : 0.f);
  }
  return packed;
}

template <class T, int N> DEVICE Packed<T, N> pack(const int (&x)[N]) {
  Packed<T, N> packed = {};
#pragma unroll
  for (int i = 0; i < N; ++i) packed.set(i, x[i]);
  return packed;
}

template <class T, int N> DEVICE Packed<T, N> add(Packed<T, N> x, const Packed<T, N>& y) {
#pragma unroll
  for (int i = 0; i < sizeof x.words / sizeof *x.words; ++i) {
    if constexpr (sizeof(T) == 2) x.words[i] = add_pairs<T>(x.words[i], y.words[i]);
    else x.words[i] = __float_as_uint(__uint_as_float(x.words[i]) + __uint_as_float(y.words[i]));
  }
  return x;
}

template <int N, class T> DEVICE Packed<T, N> load(const T* from) {
  return *reinterpret_cast<const Packed<T, N>*>(from);
}

template <class T, int N> DEVICE void store(T* to, const Packed<T, N>& packed) {
  *reinterpret_cast<Packed<T, N>*>(to) = packed;
}

template <class T> DEVICE float load_float(const T* from) {
  float x[1];
  unpack(load<1>(from), x);
  return x[0];
}

template <int N, class T> DEVICE bool fits_one_access(const T* at, int valid) {
  return valid >= N && reinterpret_cast<u64>(at) % alignof(Packed<T, N>) == 0;
}

// Loads the first `valid` elements from any address; the rest are zero.
template <int N, class T> DEVICE Packed<T, N> load_clipped(const T* from, int valid) {
  if (fits_one_access<N>(from, valid)) return load<N>(from);
  Packed<T, N> packed = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < valid) packed.set(i, load<1>(from + i).words[0]);
  }
  return packed;
}

// Stores the first `valid` elements to any address.
template <class T, int N> DEVICE void store_clipped(T* to, const Packed<T, N>& packed, int valid) {
  if (fits_one_access<N>(to, valid)) return store(to, packed);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < valid) store(to + i, packed.template part<1>(i));
  }
}

// How many elements `at` lies past a multiple of N.
template <int N, class T> DEVICE int skew_of(const T* at) { return reinterpret_cast<u64>(at) / sizeof(T) % N; }

// For data that is read once, and should not push anything else out of the L1.
template <int N, class T> DEVICE Packed<T, N> load_once(const T* from) {
  if constexpr (sizeof(Packed<T, N>) == 16) {
    const uint4 words = load_past_l1(reinterpret_cast<const uint4*>(from));
    return {{words.x, words.y, words.z, words.w}};
  } else {
    return load<N>(from);
  }
}

// Loads from any address by way of the two aligned runs around it, which must both exist.
template <int N, class T> DEVICE Packed<T, N> load_skewed(const T* from) {
  if constexpr (N == 1) {
    return load<N>(from);
  } else {
    constexpr int WORDS = N * sizeof(T) / 4;
    const int skew = skew_of<N>(from), skew_bytes = skew * sizeof(T);
    Packed<T, N> low = load<N>(from - skew), high = load<N>(from - skew + N);
    u32 words[2 * WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      words[i] = low.words[i];
      words[WORDS + i] = high.words[i];
    }
    // Registers cannot be indexed, so the words move down by each set bit of the skew in turn.
#pragma unroll
    for (int step = WORDS / 2; step; step /= 2) {
#pragma unroll
      for (int i = 0; i < WORDS + step; ++i) words[i] = skew_bytes & 4 * step ? words[i + step] : words[i];
    }
#pragma unroll
    for (int i = 0; i < WORDS; ++i) low.words[i] = __funnelshift_r(words[i], words[i + 1], skew_bytes % 4 * 8);
    return low;
  }
}
