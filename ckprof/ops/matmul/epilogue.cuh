// The one epilogue: x = activation(alpha * scales * sum + beta * c + bias), then gate * x + gate, in float.
//
// Its class is chosen at compile time. PLAIN, BIAS_ACTIVATION and RESIDUAL have no branch; GENERAL reads its
// options at run time, so that any number of combinations cost one compilation. Of the costly activations,
// a kernel has only the one that is BUILT_IN. Only under SPMM_OPTIONS does it look for a vector of alphas,
// a gate, or a bias for each batch, since other kernels compile sooner without them.
#pragma once
#include "gelu.cuh"
#include "description.cuh"

enum class EpilogueClass { PLAIN, BIAS_ACTIVATION, RESIDUAL, GENERAL };
constexpr EpilogueClass EPILOGUE_CLASS = EpilogueClass::EPILOGUE;

// Takes x / 2, which an epilogue gets for free by halving its scale and bias.
DEVICE float activation_of_half(float half) {
  if constexpr (Activation::BUILT_IN == Activation::SILU) return silu_of_half<FAST_MATH>(half);
  if constexpr (Activation::BUILT_IN == Activation::GELU_ERF) return erf_gelu_of_half<FAST_MATH>(half);
  if constexpr (Activation::BUILT_IN == Activation::GELU_QUICK) return silu_of_half<FAST_MATH>(1.702f * half) * (1 / 1.702f);
  if constexpr (Activation::BUILT_IN == Activation::RELU) return half < 0 ? 0 : 2 * half;
  return gelu_of_half<FAST_MATH>(half);
}

// Joins the accumulators of one output, of which there is one for each weight. Two are a gate and its value.
template <class AccumulatorOfWeight> DEVICE Accumulator joined(AccumulatorOfWeight of) {
  if constexpr (WEIGHTS * STACKED == 2) return activation_of_half(0.5f * of(0)) * of(1);
  return of(0);
}

// The scales that the epilogue applies. A row's factor includes alpha.
struct NoScales {
  static constexpr bool BY_COLUMN = false;
  DEVICE static float of_row(const Matmul& p, int) { return p.alpha; }
  DEVICE static float of_column(const Matmul&, int) { return 1; }
};

struct TensorScales : NoScales {
  DEVICE static float of_row(const Matmul& p, int) { return p.alpha * *p.scale_a * *p.scale_b; }
};

struct RowScales {
  static constexpr bool BY_COLUMN = true;
  DEVICE static float of_row(const Matmul& p, int row) { return p.alpha * p.scale_a[min(row, p.m - 1)]; }
  DEVICE static float of_column(const Matmul& p, int column) { return p.scale_b[min(column, p.n - 1)]; }
};

using Scales = SCALES;

// The bias of N adjacent columns, or BY_ROW of N adjacent rows; zero where there is none.
template <int N> DEVICE Packed<Bias, N> load_bias(const Matmul& p, Origin at) {
  if (EPILOGUE_CLASS == EpilogueClass::PLAIN || !p.bias) return {};
  const int first = BY_ROW ? at.row : at.column;
  return load_clipped<N>(p.bias + (SPMM_OPTIONS ? at.batch * p.bias_stride : 0) + first, (BY_ROW ? p.m : p.n) - first);
}

// The form in which `finish` takes a bias. It is made once for all the accumulators that share it.
template <int N> DEVICE void widen_bias(const Packed<Bias, N>& loaded, float (&bias)[N]) {
  unpack(loaded, bias);
  if constexpr (EPILOGUE_CLASS == EpilogueClass::BIAS_ACTIVATION) {
#pragma unroll
    for (float& x : bias) x *= 0.5f;
  }
}

template <int N> DEVICE void activate(const Matmul& p, float (&all)[N]) {
  auto apply = [&](auto function) {
#pragma unroll
    for (float& x : all) x = function(x);
  };
  const float first = p.argument_1, second = p.argument_2;
  switch (p.activation) {
    case Activation::NONE: return;
    case Activation::GELU:
    case Activation::GELU_ERF:
    case Activation::GELU_QUICK:
    case Activation::SILU: return apply([&](float x) { return first * activation_of_half(0.5f * x); });
    case Activation::RELU: return apply([](float x) { return x < 0 ? 0 : x; });
    case Activation::ABS: return apply([](float x) { return fabsf(x); });
    case Activation::SIGMOID: return apply([](float x) { return __fdividef(1, 1 + __expf(-x)); });
    case Activation::LEAKYRELU: return apply([&](float x) { return x > 0 ? x : first * x; });
    case Activation::CLIPPEDRELU: return apply([&](float x) { return fminf(x > first ? x : 0, second); });
    case Activation::TANH:
      return apply([&](float x) { return second * (FAST_MATH ? tanh_approx(first * x) : tanhf(first * x)); });
  }
}

// Turns N accumulators into outputs. Accumulator i has the factor `alpha_of(i)` and the bias `bias_of(i)`, and lies
// at `place_of(i)`, which may be outside d. With BIAS_HAS_C, the caller has added beta * c to that bias.
template <bool BIAS_HAS_C = false, int N, class AlphaOf, class BiasOf, class PlaceOf>
DEVICE Packed<Output, N> finish(const Matmul& p, const Accumulator (&acc)[N], AlphaOf alpha_of, BiasOf bias_of, PlaceOf place_of) {
  float x[N];
  // What lies outside d reads the nearest element, which costs less than a branch.
  auto each = [&](auto update) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Origin at = place_of(i);
      x[i] = update(i, at.batch, min(at.row, p.m - 1), min(at.column, p.n - 1));
    }
  };
  if constexpr (EPILOGUE_CLASS == EpilogueClass::PLAIN && is_same<Output, int>) {
    return pack<int>(acc);  // alpha is 1, and a float would drop their low bits
  } else if constexpr (EPILOGUE_CLASS == EpilogueClass::PLAIN) {
    each([&](int i, auto...) { return acc[i] * alpha_of(i); });
  } else if constexpr (EPILOGUE_CLASS == EpilogueClass::BIAS_ACTIVATION) {
    each([&](int i, auto...) { return activation_of_half(fmaf(acc[i], 0.5f * alpha_of(i), bias_of(i))); });
  } else if constexpr (EPILOGUE_CLASS == EpilogueClass::RESIDUAL) {
    each([&](int i, auto... at) { return fmaf(acc[i], alpha_of(i), BIAS_HAS_C ? bias_of(i) : fmaf(load_float(p.c.at(at...)), p.beta, bias_of(i))); });
  } else {
    if (SPMM_OPTIONS && p.alphas) {
      each([&](int i, int, int row, int column) { return fmaf(acc[i], p.alphas[BY_ROW ? row : column], bias_of(i)); });
    } else {
      each([&](int i, auto...) { return fmaf(acc[i], alpha_of(i), bias_of(i)); });
    }
    if (p.c.data) each([&](int i, auto... at) { return fmaf(load_float(p.c.at(at...)), p.beta, x[i]); });
    activate(p, x);
    if (SPMM_OPTIONS && p.gate.data) {
      each([&](int i, auto... at) {
        const float gate = load_float(p.gate.at(at...));
        return fmaf(gate, x[i], gate);
      });
    }
  }
  return pack<Output>(x);
}

DEVICE Output* place_in_d(const Matmul& p, Origin at) {
  return D_TRANSPOSED ? p.d.at(at.batch, at.column, at.row) : p.d.at(at.batch, at.row, at.column);
}

// N elements that are adjacent in d's memory, from `at`.
template <int N> struct Run {
  static constexpr int BIASES = bool(BY_ROW) == bool(D_TRANSPOSED) ? N : 1;
  float bias[BIASES];

  // It serves every run that starts in the same column, or BY_ROW in the same row.
  DEVICE void fetch_bias(const Matmul& p, Origin at) { widen_bias(load_bias<BIASES>(p, at), bias); }

  DEVICE void finish_and_store(const Matmul& p, const Accumulator (&acc)[N], Origin at) const {
    if (at.row >= p.rows_of_d() || at.column >= p.n) return;
    auto place_of = [&](int i) { return D_TRANSPOSED ? Origin{at.batch, at.row + i, at.column} : Origin{at.batch, at.row, at.column + i}; };
    auto alpha_of = [&](int i) { return Scales::of_row(p, place_of(i).row) * Scales::of_column(p, place_of(i).column); };
    const auto outputs = finish(p, acc, alpha_of, [&](int i) { return bias[i % BIASES]; }, place_of);
    store_clipped(place_in_d(p, at), outputs, D_TRANSPOSED ? p.rows_of_d() - at.row : p.n - at.column);
  }
};
