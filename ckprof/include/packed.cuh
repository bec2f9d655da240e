// Runs of elements that move in one access, and their conversion to and from float.
#pragma once
#include "base.cuh"
#include "ptx/scalar.cuh"

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Packed {
  // Whole words, so that the compiler keeps two 16-bit elements in each register.
  using Word = Either<(N * sizeof(T) < 4), u16, u32>;
  Word words[N * sizeof(T) / sizeof(Word)];
};

template <class T, int N> DEVICE void unpack(const Packed<T, N>& packed, float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (sizeof(T) == 4) {
      x[i] = __uint_as_float(packed.words[i]);
    } else {
      const float2 pair = unpack_pair<T>(packed.words[i / 2]);
      x[i] = i % 2 ? pair.y : pair.x;
    }
  }
}

template <class T, int N> DEVICE Packed<T, N> pack(const float (&x)[N]) {
  Packed<T, N> packed;
#pragma unroll
  for (int i = 0; i < N; i += 4 / sizeof(T)) {
    if constexpr (sizeof(T) == 4) packed.words[i] = __float_as_uint(x[i]);
    else packed.words[i / 2] = pack_pair<T>(x[i], N > 1 ? x[(i + 1) % N] : 0.f);
  }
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

template <class T> DEVICE void store_float(T* to, float value) {
  const float x[1] = {value};
  store(to, pack<T>(x));
}

template <int N, class T> DEVICE bool fits_one_access(const T* at, int valid) {
  return valid >= N && reinterpret_cast<u64>(at) % alignof(Packed<T, N>) == 0;
}

// Loads the first `valid` elements from any address; the rest are zero.
template <int N, class T> DEVICE Packed<T, N> load_clipped(const T* from, int valid) {
  if (fits_one_access<N>(from, valid)) return load<N>(from);
  constexpr int PER_WORD = 4 / sizeof(T);
  Packed<T, N> packed = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i >= valid) continue;
    packed.words[i / PER_WORD] |= u32(load<1>(from + i).words[0]) << (i % PER_WORD * 16);
  }
  return packed;
}

// Stores the first `valid` elements to any address.
template <class T, int N> DEVICE void store_clipped(T* to, const float (&x)[N], int valid) {
  if (fits_one_access<N>(to, valid)) return store(to, pack<T>(x));
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < valid) store_float(to + i, x[i]);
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
    for (int i = 0; i < WORDS; ++i) words[i] = low.words[i], words[WORDS + i] = high.words[i];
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
