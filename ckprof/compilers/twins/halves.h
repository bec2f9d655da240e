// The common part of cuda_fp16.h, cuda_bf16.h and math.h, for users' kernels.
#pragma once

namespace emu {
template <Format FORMAT> struct Half {
  unsigned short bits;

  Half() = default;
  Half(float value) : bits(narrow(FORMAT, value)) {}
  operator float() const { return widen(FORMAT, bits); }

#define OPERATOR(sign)                                                            \
  template <class Same, class = decltype(Same::bits)>                             \
  Half operator sign(Same other) const { return float(*this) sign float(other); } \
  Half& operator sign##=(Half other) { return *this = *this sign other; }
  OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/)
#undef OPERATOR
};

template <Format FORMAT> struct alignas(4) HalfPair { Half<FORMAT> x, y; };
}  // namespace emu

#define HALVES(type, name, FORMAT)                                                                   \
  using __##type = emu::Half<emu::Format::FORMAT>;                                                   \
  using __##type##2 = emu::HalfPair<emu::Format::FORMAT>;                                            \
  inline float __##name##2float(__##type x) { return x; }                                            \
  inline __##type __float2##name(float x) { return x; }                                              \
  inline __##type __float2##name##_rn(float x) { return x; }                                         \
  inline float2 __##name##22float2(__##type##2 pair) { return {pair.x, pair.y}; }                    \
  inline __##type##2 __float22##name##2_rn(float2 pair) { return {pair.x, pair.y}; }                 \
  inline __##type##2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                      \
  inline __##type __hadd(__##type x, __##type y) { return x + y; }                                   \
  inline __##type __hmul(__##type x, __##type y) { return x * y; }                                   \
  inline __##type##2 __hadd2(__##type##2 a, __##type##2 b) { return {a.x + b.x, a.y + b.y}; }        \
  inline __##type##2 __hmul2(__##type##2 a, __##type##2 b) { return {a.x * b.x, a.y * b.y}; }
HALVES(half, half, F16) HALVES(nv_bfloat16, bfloat16, BF16)
#undef HALVES
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define M_PI 3.141592653589793
