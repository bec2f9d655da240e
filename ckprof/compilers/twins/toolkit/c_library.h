// What nvcc gives every file of the C library, and its maths under C++'s overloads.
#pragma once
#include <float.h>
#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#include "../../libc/math.h"

using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;

extern "C" {
void* memcpy(void*, const void*, size_t) noexcept;
void* memset(void*, int, size_t) noexcept;
double fma(double, double, double) noexcept;
double ldexp(double, int) noexcept;
float ldexpf(float, int) noexcept;
}
#define assert(condition) ((condition) ? void() : __builtin_trap())

#define UNARY(name)                                                                \
  extern "C" { double name(double) noexcept; float name##f(float) noexcept; }      \
  inline float name(float x) { return name##f(x); }                                \
  template <class Integer, class = decltype(Integer() % 2)> double name(Integer x) { return name(double(x)); } \
  namespace std { using ::name, ::name##f; }
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sqrt) UNARY(cbrt)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh)
UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(tgamma) UNARY(fabs) UNARY(floor) UNARY(ceil)
UNARY(rint) UNARY(nearbyint) UNARY(round) UNARY(trunc)
#undef UNARY

#define BINARY(name)                                                                         \
  extern "C" { double name(double, double) noexcept; float name##f(float, float) noexcept; } \
  inline float name(float x, float y) { return name##f(x, y); }                              \
  template <class X, class Y> double name(X x, Y y) { return name(double(x), double(y)); }   \
  namespace std { using ::name, ::name##f; }
BINARY(pow) BINARY(fmax) BINARY(fmin) BINARY(fmod) BINARY(fdim) BINARY(atan2) BINARY(hypot) BINARY(copysign)
BINARY(remainder) BINARY(nextafter)
#undef BINARY

inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline long lrintf(float x) { return rintf(x); }
inline long lroundf(float x) { return roundf(x); }
inline float normcdff(float x) { return erfcf(-x * float(M_SQRT1_2)) / 2; }
inline void sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
inline void sincos(double x, double* sine, double* cosine) { *sine = sin(x), *cosine = cos(x); }
inline bool isnan(double x) { return x != x; }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool signbit(double x) { return __builtin_signbit(x); }
template <class T> T abs(T x) { return x <= T(0) ? T(0) - x : x; }
inline float min(float x, float y) { return fminf(x, y); }
inline float max(float x, float y) { return fmaxf(x, y); }

namespace std {
using ::abs, ::fma, ::isfinite, ::isinf, ::isnan, ::signbit, ::memcpy, ::size_t, ::ptrdiff_t, ::intptr_t, ::uintptr_t;
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
}  // namespace std
