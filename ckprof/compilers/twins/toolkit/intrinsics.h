// CUDA's vector types and intrinsics, beyond those of prelude.h that ckprof's own kernels use.
#pragma once
#include "c_library.h"

#define __inline__ inline
#define __noinline__ __attribute__((noinline))
#define __maxnreg__(n)
#define __builtin_assume(condition)
#define __trap __builtin_trap

#define VECTORS(T, name)                                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                         \
  struct name##3 { T x, y, z; };                                             \
  struct alignas(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(signed char, char) VECTORS(unsigned char, uchar) VECTORS(short, short) VECTORS(ushort, ushort)
VECTORS(long, long) VECTORS(ulong, ulong) VECTORS(long long, longlong) VECTORS(emu::u64, ulonglong) VECTORS(double, double)
#undef VECTORS
inline float3 make_float3(float x, float y, float z) { return {x, y, z}; }
inline int3 make_int3(int x, int y, int z) { return {x, y, z}; }
inline uint3 make_uint3(uint x, uint y, uint z) { return {x, y, z}; }

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 each) : dim3(each.x, each.y, each.z) {}
};

// ---- Loads and stores with a hint to the caches

#define HINTED(load, store)                               \
  template <class T> T load(const T* at) { return *at; }  \
  template <class T, class U> void store(T* at, U value) { *at = value; }
HINTED(__ldca, __stwb) HINTED(__ldcg, __stcg) HINTED(__ldcs, __stcs) HINTED(__ldcv, __stwt)
#undef HINTED
template <class T> T __ldlu(const T* at) { return *at; }

#define ATOMIC(name, next)                                                            \
  template <class T, class U> T name(T* at, U operand) {                              \
    if (emu::WATCHED) emu::check_atomic(at, sizeof(T));                               \
    return emu::update(at, [value = T(operand)](T old) { return next; });             \
  }
ATOMIC(atomicXor, old ^ value) ATOMIC(atomicInc, old >= value ? 0 : old + 1)
ATOMIC(atomicDec, !old || old > value ? value : old - 1) ATOMIC(atomicAdd_block, old + value)
#undef ATOMIC

// ---- Warps

#define REDUCE(name, combined)                                            \
  template <class T> T __reduce_##name##_sync(unsigned mask, T value) {   \
    T all = __shfl_sync(mask, value, __ffs(mask) - 1);                    \
    for (unsigned left = mask & (mask - 1); left; left &= left - 1) {     \
      const T next = __shfl_sync(mask, value, __ffs(left) - 1);           \
      all = combined;                                                     \
    }                                                                     \
    return all;                                                           \
  }
REDUCE(add, all + next) REDUCE(min, min(all, next)) REDUCE(max, max(all, next))
REDUCE(and, all & next) REDUCE(or, all | next) REDUCE(xor, all ^ next)
#undef REDUCE

// ---- Integers

#define __popcll __builtin_popcountll
#define __ffsll __builtin_ffsll
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __mulhi(int x, int y) { return (long long)x * y >> 32; }
inline emu::u64 __umul64hi(emu::u64 x, emu::u64 y) { return (unsigned __int128)x * y >> 64; }
inline int __mul24(int x, int y) { return uint(x << 8 >> 8) * uint(y << 8 >> 8); }
inline uint __umul24(uint x, uint y) { return (x & 0xffffff) * (y & 0xffffff); }
inline uint __sad(int x, int y, uint z) { return uint(max(x, y)) - min(x, y) + z; }
inline uint __funnelshift_l(uint low, uint high, uint by) { return (emu::u64(high) << 32 | low) << by % 32 >> 32; }

inline uint __brev(uint x) {
  uint reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}


#define DOT(T, Byte)                                                        \
  inline T __dp4a(T a, T b, T sum) {                                        \
    for (int i = 0; i < 32; i += 8) sum = uint(sum) + Byte(a >> i) * Byte(b >> i); \
    return sum;                                                             \
  }
DOT(int, int8_t) DOT(uint, uint8_t)
#undef DOT

// ---- Casts

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(uint x) { return x; }
inline float __double2float_rn(double x) { return x; }
inline double __int2double_rn(int x) { return x; }

// They saturate, and NaN from a float gives zero.
#define ROUNDED(mode, round)                                                                                          \
  inline int __float2int_##mode(float x) { return x == x ? fmin(fmax(round(double(x)), INT_MIN), INT_MAX) : 0; }      \
  inline uint __float2uint_##mode(float x) { return fmin(fmax(round(double(x)), 0), UINT_MAX); }                      \
  inline int __double2int_##mode(double x) { return fmin(fmax(round(x), INT_MIN), INT_MAX); }
ROUNDED(rn, rint) ROUNDED(rz, trunc) ROUNDED(ru, ceil) ROUNDED(rd, floor)
#undef ROUNDED

// ---- Arithmetic. The quick forms are exact here, so only a GPU shows their error.

#define __exp10f exp10f
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
#define __fmaf_rn fmaf
#define __fma_rn fma
#define __fsqrt_rn sqrtf
#define __frsqrt_rn rsqrtf
#define fdividef __fdividef
inline float __frcp_rn(float x) { return 1 / x; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
