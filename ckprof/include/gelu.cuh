// The tanh form of GELU: 0.5 x (1 + tanh(0.7978845608 (x + 0.044715 x^3))).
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
