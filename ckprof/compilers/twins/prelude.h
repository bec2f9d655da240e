// CUDA's device vocabulary for a host compiler. It comes before every kernel.
#pragma once
#include "emulator.h"

#define __global__ __attribute__((flatten))
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(n) __attribute__((aligned(n)))
// This gathers a library's static shared memory in one segment that the runtime can find.
// Each block of a cluster runs its own copy of the library.
#define __shared__ thread_local

#define threadIdx (emu::thread_index())
#define blockIdx (emu::block_index())
#define blockDim (emu::block_size())
#define gridDim (emu::grid_size())
constexpr int warpSize = 32;
using size_t = decltype(sizeof 0);

extern "C" {
alignas(1024) char emu_dynamic_shared[256 << 10];
}

// ---- Barriers and warps

inline void __syncthreads() { emu::barrier(0, 0, true); }
inline void __syncwarp(unsigned mask = ~0u) { emu::exchange(mask, 0, emu::lane()); }
inline void __threadfence() { emu::fence(); }
inline void __threadfence_block() { emu::fence(); }
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emu::exchange(mask, vote != 0, emu::lane()).ballot;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return !__ballot_sync(mask, !vote); }

#define SHUFFLE(name, source)                                                         \
  template <class T> T name(unsigned mask, T value, int by, int width = 32) {         \
    const int lane = emu::lane(), place = lane & (width - 1), first = lane - place;   \
    emu::u64 bits = 0;                                                                \
    __builtin_memcpy(&bits, &value, sizeof value);                                    \
    bits = emu::exchange(mask, bits, source).value;                                   \
    __builtin_memcpy(&value, &bits, sizeof value);                                    \
    return value;                                                                     \
  }
SHUFFLE(__shfl_sync, first + (by & (width - 1)))
SHUFFLE(__shfl_xor_sync, (lane ^ by) < first + width ? lane ^ by : lane)
SHUFFLE(__shfl_up_sync, place >= by ? lane - by : lane)
SHUFFLE(__shfl_down_sync, place + by < width ? lane + by : lane)
#undef SHUFFLE

// ---- Memory. A fiber is never interrupted, so any update is atomic.

inline size_t __cvta_generic_to_shared(const void* at) { return emu::shared_address(at); }
template <class T> T __ldg(const T* at) { return *at; }

namespace emu {
#ifdef __SANITIZE_THREAD__
constexpr bool WATCHED = true;
#else
constexpr bool WATCHED = false;
#endif

template <class T, class Next> [[gnu::no_sanitize_thread, gnu::noinline]] T update(T* at, Next next) {
  const T old = *at;
  *at = next(old);
  return old;
}
}  // namespace emu

#define ATOMIC(name, next, ...)                                                       \
  template <class T, class U> T name(T* at, __VA_ARGS__ U operand) {                  \
    if (emu::WATCHED) emu::check_atomic(at, sizeof(T));                               \
    return emu::update(at, [=, value = T(operand)](T old) { return next; });          \
  }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicSub, old - value) ATOMIC(atomicExch, value)
ATOMIC(atomicOr, old | value) ATOMIC(atomicAnd, old & value)
ATOMIC(atomicMax, old > value ? old : value) ATOMIC(atomicMin, old < value ? old : value)
ATOMIC(atomicCAS, old == T(expected) ? value : old, U expected,)
#undef ATOMIC

// ---- Arithmetic

extern "C" {
#define UNARY(name) double name(double) noexcept; float name##f(float) noexcept;
UNARY(exp) UNARY(exp2) UNARY(log) UNARY(log2) UNARY(sqrt) UNARY(tanh) UNARY(erf) UNARY(sin)
UNARY(cos) UNARY(erfc) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint)
#undef UNARY
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float powf(float, float) noexcept;
int printf(const char*, ...);
}
#define __expf expf
#define __logf logf
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define ROUNDED(name, sign)                                                \
  inline float __f##name##_rn(float x, float y) { return x sign y; }       \
  inline double __d##name##_rn(double x, double y) { return x sign y; }
ROUNDED(add, +) ROUNDED(sub, -) ROUNDED(mul, *) ROUNDED(div, /)
#undef ROUNDED
inline float __fdividef(float x, float y) { return x / y; }
inline unsigned __umulhi(unsigned x, unsigned y) { return emu::u64(x) * y >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (emu::u64(high) << 32 | low) >> by % 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= unsigned((emu::u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
template <class A, class B> constexpr auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> constexpr auto max(A a, B b) { return a > b ? a : b; }

// ---- The way in

namespace emu {
template <class T> [[gnu::no_sanitize_thread, gnu::noinline]] T argument(void** each, int index) {
  struct [[gnu::packed]] Unaligned { T value; };
  return static_cast<const Unaligned*>(each[index])->value;
}

template <class... Parameters> void call(void (*kernel)(Parameters...), void** arguments) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  int next = 0;
  Call{kernel, argument<Parameters>(arguments, next++)...};  // braces fix the order
}
}  // namespace emu
