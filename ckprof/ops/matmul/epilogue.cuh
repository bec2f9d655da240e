// The one epilogue: d = activation(alpha * sum + beta * c + bias), in float.
//
// Its class is chosen at compile time. PLAIN and BIAS_GELU have no branch; GENERAL reads its
// options at run time, so that any number of combinations cost one compilation.
#pragma once
#include "gelu.cuh"
#include "product.cuh"

enum class Epilogue { PLAIN, BIAS_GELU, GENERAL };
constexpr Epilogue EPILOGUE_CLASS = Epilogue::EPILOGUE;

// The bias of N adjacent columns; zero where there is none.
template <int N> DEVICE Packed<Output, N> load_bias(const Product& p, int column) {
  if (EPILOGUE_CLASS == Epilogue::PLAIN || !p.bias) return {};
  return load_clipped<N>(p.bias + column, p.n - column);
}

// The form in which `finish` takes a bias. It is made once for all the rows that share it.
template <int N> DEVICE void widen_bias(const Packed<Output, N>& loaded, float (&bias)[N]) {
  unpack(loaded, bias);
  if constexpr (EPILOGUE_CLASS == Epilogue::BIAS_GELU) {
#pragma unroll
    for (float& x : bias) x *= 0.5f;
  }
}

// Turns N sums into outputs. Sum i has the bias `bias_of(i)`, and lies at `place_of(i)`, which
// may be outside d.
template <int N, class BiasOf, class PlaceOf>
DEVICE void finish(const Product& p, float (&x)[N], BiasOf bias_of, PlaceOf place_of) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (EPILOGUE_CLASS == Epilogue::PLAIN) {
      x[i] *= p.alpha;
    } else if constexpr (EPILOGUE_CLASS == Epilogue::BIAS_GELU) {
      x[i] = gelu_of_half<FAST_MATH>(fmaf(x[i], 0.5f * p.alpha, bias_of(i)));
    } else {
      x[i] = fmaf(x[i], p.alpha, bias_of(i));
    }
  }
  if constexpr (EPILOGUE_CLASS == Epilogue::GENERAL) {
    if (p.c.data) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Origin at = place_of(i);
        if (at.row >= p.m || at.column >= p.n) continue;
        x[i] = fmaf(load_float(p.c.at(at.batch, at.row, at.column)), p.beta, x[i]);
      }
    }
    if (p.activation == Activation::GELU) {
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = gelu_of_half<FAST_MATH>(0.5f * x[i]);
    }
  }
}

// Finishes the sums of N adjacent columns, and stores those that lie inside d.
template <int N>
DEVICE void finish_and_store(const Product& p, float (&x)[N], const float (&bias)[N], Origin at) {
  if (at.row >= p.m) return;
  finish(p, x, [&](int i) { return bias[i]; },
         [&](int i) { return Origin{at.batch, at.row, at.column + i}; });
  store_clipped(p.d.at(at.batch, at.row, at.column), x, p.n - at.column);
}
