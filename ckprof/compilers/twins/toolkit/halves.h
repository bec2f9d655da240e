// cuda_fp16.h and cuda_bf16.h.
#pragma once
#include "intrinsics.h"

namespace emu {
template <Format FORMAT> struct Half {
  unsigned short bits;

  Half() = default;
  Half(float value) : bits(narrow(FORMAT, value)) {}
  operator float() const { return widen(FORMAT, bits); }
  Half operator-() const { return -float(*this); }

#define OPERATOR(sign)                                                            \
  template <class Same, class = decltype(Same::bits)>                             \
  Half operator sign(Same other) const { return float(*this) sign float(other); } \
  Half& operator sign##=(Half other) { return *this = *this sign other; }
  OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/)
#undef OPERATOR
};

template <Format FORMAT> struct alignas(4) HalfPair {
  Half<FORMAT> x, y;

  HalfPair operator-() const { return {-x, -y}; }
#define OPERATOR(sign)                                                                      \
  HalfPair operator sign(HalfPair other) const { return {x sign other.x, y sign other.y}; } \
  HalfPair& operator sign##=(HalfPair other) { return *this = *this sign other; }
  OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/)
#undef OPERATOR
};

// To a float with a sticky last bit, from which the rounding to 16 bits is that of the exact value.
inline float rounded_to_odd(double exact) {
  const float near = exact;
  if (near == exact || !isfinite(near)) return near;
  return __uint_as_float((__float_as_uint(near) - (fabs(near) > fabs(exact))) | 1);
}
}  // namespace emu

#define UNARY(H, one, two, result)                  \
  inline H one(H half) { const float x = half; return result; } \
  inline H##2 two(H##2 a) { return {one(a.x), one(a.y)}; }
#define BINARY(H, name, result)                     \
  inline H name(H x, H y) { return result; }        \
  inline H##2 name##2(H##2 a, H##2 b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define COMPARE(H, name, sign) inline bool name(H x, H y) { return float(x) sign float(y); }

#define HALVES(H, name, FORMAT)                                                                      \
  using H = emu::Half<emu::Format::FORMAT>;                                                          \
  using H##2 = emu::HalfPair<emu::Format::FORMAT>;                                                   \
  inline float __##name##2float(H x) { return x; }                                                   \
  inline H __float2##name(float x) { return x; }                                                     \
  inline H __float2##name##_rn(float x) { return x; }                                                \
  inline H __double2##name(double x) { return emu::rounded_to_odd(x); }                              \
  inline H __int2##name##_rn(int x) { return emu::rounded_to_odd(x); }                               \
  inline int __##name##2int_rn(H x) { return __float2int_rn(x); }                                    \
  inline int __##name##2int_rz(H x) { return __float2int_rz(x); }                                    \
  inline ushort __##name##_as_ushort(H x) { return x.bits; }                                         \
  inline short __##name##_as_short(H x) { return x.bits; }                                           \
  inline H __ushort_as_##name(ushort bits) { return __builtin_bit_cast(H, bits); }                   \
  inline H __short_as_##name(short bits) { return __builtin_bit_cast(H, bits); }                     \
  inline float2 __##name##22float2(H##2 pair) { return {pair.x, pair.y}; }                           \
  inline H##2 __float22##name##2_rn(float2 pair) { return {pair.x, pair.y}; }                        \
  inline H##2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                             \
  inline H##2 __float2##name##2_rn(float x) { return {x, x}; }                                       \
  inline H##2 __##name##2##name##2(H x) { return {x, x}; }                                           \
  inline H##2 __halves2##name##2(H x, H y) { return {x, y}; }                                        \
  inline H##2 make_##name##2(H x, H y) { return {x, y}; }                                            \
  inline H __low2##name(H##2 pair) { return pair.x; }                                                \
  inline H __high2##name(H##2 pair) { return pair.y; }                                               \
  inline float __low2float(H##2 pair) { return pair.x; }                                             \
  inline float __high2float(H##2 pair) { return pair.y; }                                            \
  inline H##2 __lowhigh2highlow(H##2 pair) { return {pair.y, pair.x}; }                              \
  inline bool __hisnan(H x) { return isnan(x); }                                                     \
  inline H __hfma(H x, H y, H z) { return emu::rounded_to_odd(double(x) * float(y) + float(z)); }    \
  inline H##2 __hfma2(H##2 a, H##2 b, H##2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  inline H __hdiv(H x, H y) { return x / y; }                                                        \
  inline H##2 __h2div(H##2 a, H##2 b) { return a / b; }                                              \
  BINARY(H, __hadd, x + y) BINARY(H, __hsub, x - y) BINARY(H, __hmul, x * y)                         \
  BINARY(H, __hmax, fmaxf(x, y)) BINARY(H, __hmin, fminf(x, y))                                      \
  UNARY(H, __hneg, __hneg2, -x) UNARY(H, __habs, __habs2, fabsf(x)) UNARY(H, hrcp, h2rcp, 1 / x)     \
  UNARY(H, hexp, h2exp, expf(x)) UNARY(H, hexp2, h2exp2, exp2f(x)) UNARY(H, hlog, h2log, logf(x))    \
  UNARY(H, hsqrt, h2sqrt, sqrtf(x)) UNARY(H, hrsqrt, h2rsqrt, rsqrtf(x)) UNARY(H, htanh, h2tanh, tanhf(x)) \
  UNARY(H, hsin, h2sin, sinf(x)) UNARY(H, hcos, h2cos, cosf(x)) UNARY(H, hrint, h2rint, rintf(x))    \
  UNARY(H, hfloor, h2floor, floorf(x)) UNARY(H, hceil, h2ceil, ceilf(x))                             \
  COMPARE(H, __heq, ==) COMPARE(H, __hlt, <) COMPARE(H, __hle, <=) COMPARE(H, __hgt, >) COMPARE(H, __hge, >=) \
  inline bool __hne(H x, H y) { return __hlt(x, y) || __hgt(x, y); }
HALVES(__half, half, F16) HALVES(__nv_bfloat16, bfloat16, BF16)
#undef HALVES
#undef COMPARE
#undef BINARY
#undef UNARY
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
