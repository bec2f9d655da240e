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
