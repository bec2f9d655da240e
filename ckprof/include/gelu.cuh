// GELU in both its forms, and SiLU. The tanh form is 0.5 x (1 + tanh(0.7978845608 (x + 0.044715 x^3))).
#pragma once
#include "ptx/scalar.cuh"

// Takes x / 2, which an epilogue gets for free by halving its scale and bias.
template <bool FAST> DEVICE float gelu_of_half(float half) {
  const float angle = half * fmaf(half * half, float(8 * 0.044715 * 0.7978845608), 2 * 0.7978845608f);
  const float tanh = FAST ? tanh_approx(angle) : tanhf(angle);
  // Below x = -10 the tanh is -1, and clamping keeps -inf from giving inf - inf.
  const float clamped = fmaxf(half, -5.f);
  return fmaf(clamped, tanh, clamped);
}

// The derivative. A NaN comes through the tanh; past |x| = 10 the rest is 0 or 1.
template <bool FAST> DEVICE float gelu_slope(float x) {
  constexpr float LINEAR = 0.7978845608f, CUBIC = 0.044715 * 0.7978845608;
  const float angle = x * fmaf(x * x, CUBIC, LINEAR);
  const float tanh = FAST ? tanh_approx(angle) : tanhf(angle);
  x = fminf(fmaxf(x, -10.f), 10.f);
  const float stretch = x * fmaf(x * x, 1.5f * CUBIC, 0.5f * LINEAR);
  return fmaf(fmaf(-tanh, tanh, 1.f), stretch, fmaf(tanh, 0.5f, 0.5f));
}

// erf(x / sqrt 2) from x / 2, as the tanh of a polynomial that is fitted to within 5e-5 of it.
DEVICE float fast_erf_of_half(float half) {
  const float square = fminf(half * half, 16.f);
  return tanh_approx(half * fmaf(square, fmaf(square, -0.01017079f, 0.29446607f), 1.59542181f));
}

// 0.5 x (1 + erf(x / sqrt 2)). erfc keeps the negative tail accurate.
template <bool FAST> DEVICE float erf_gelu_of_half(float half) {
  const float clamped = fmaxf(half, -8.f);
  return FAST ? fmaf(clamped, fast_erf_of_half(half), clamped) : clamped * erfcf(-1.41421356f * half);
}

template <bool FAST> DEVICE float erf_gelu_slope(float x) {
  const float below = FAST ? fmaf(fast_erf_of_half(0.5f * x), 0.5f, 0.5f) : 0.5f * erfcf(-0.70710678f * x);
  x = fminf(fmaxf(x, -16.f), 16.f);
  return fmaf(0.39894228f * x, FAST ? __expf(-0.5f * x * x) : expf(-0.5f * x * x), below);
}

// x / (1 + exp(-x)), which is 0.5 x (1 + tanh(x / 2)).
template <bool FAST> DEVICE float silu_of_half(float half) {
  const float clamped = fmaxf(half, -64.f);
  return FAST ? fmaf(clamped, tanh_approx(half), clamped) : 2 * clamped / (1 + expf(-2 * half));
}
