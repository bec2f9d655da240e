// y = normalise(x + residual) * gamma + beta along each row.
//
// THREADS_PER_ROW threads share a row, each taking every THREADS_PER_ROW-th run of VECTOR
// elements, and a block holds ROWS_PER_BLOCK rows. A thread keeps its HELD runs in registers, so
// memory is read once, and the variance comes from a second pass, free of cancellation. With
// HELD = 0 the row is too wide for that, and each pass reads it again.
// The width and the row stride must be multiples of VECTOR.
#include "packed.cuh"

using Input = INPUT;
using Weight = WEIGHT;
using Output = OUTPUT;
using Run = Packed<Input, VECTOR>;
using Total = Either<(HELD > 0), float, double>;  // a streamed row may have any number of terms

struct Layernorm {
  const Input *x, *residual;
  const Weight *gamma, *beta;
  Output* y;
  Input* sum;             // x + residual; may be null
  float *mean, *inv_std;  // may be null
  i64 row_stride;
  int m, n;
  float epsilon;
};

constexpr int WARPS_PER_ROW = ceil_div(THREADS_PER_ROW, 32);

// Gives every thread of a row the row's total. Each use needs a `partials` of its own.
DEVICE float row_total(float x, float (&partials)[WARPS_PER_ROW]) {
#pragma unroll
  for (int distance = min(THREADS_PER_ROW, 32) / 2; distance; distance /= 2) {
    x += __shfl_xor_sync(ALL_LANES, x, distance);
  }
  if constexpr (WARPS_PER_ROW > 1) {
    if (threadIdx.x % 32 == 0) partials[threadIdx.x % THREADS_PER_ROW / 32] = x;
    __syncthreads();
    x = partials[threadIdx.x % WARPS_PER_ROW];
#pragma unroll
    for (int distance = WARPS_PER_ROW / 2; distance; distance /= 2) {
      x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
  }
  return x;
}

DEVICE Run add(const Run& left, const Run& right) {
  float x[VECTOR], y[VECTOR];
  unpack(left, x), unpack(right, y);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) x[i] += y[i];
  return pack<Input>(x);
}

// One thread's share of x + residual in one row.
struct Share {
  static constexpr int STEP = THREADS_PER_ROW * VECTOR;
  const Input *x, *residual;
  int first, end;
  Run held[HELD ? HELD : 1];

  DEVICE Share(const Layernorm& p, i64 start, int end)
      : x(p.x + start), residual(p.residual + start), first(threadIdx.x % THREADS_PER_ROW * VECTOR), end(end) {
    // Every load is issued before the first sum waits for one.
    Run addends[HELD ? HELD : 1];
    each_held([&](int i, int column) {
      held[i] = load<VECTOR>(x + column);
      if (RESIDUAL) addends[i] = load<VECTOR>(residual + column);
    });
    if (RESIDUAL) each_held([&](int i, int) { held[i] = add(held[i], addends[i]); });
  }

  template <class Visit> DEVICE void each_held(Visit visit) const {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      if (first + i * STEP < end) visit(i, first + i * STEP);
    }
  }

  // Calls visit(column, values) for each run.
  template <class Visit> DEVICE void each(Visit visit) const {
    auto visit_run = [&](int column, const Run& run) {
      float values[VECTOR];
      unpack(run, values);
      visit(column, values);
    };
    if constexpr (HELD > 0) {
      each_held([&](int i, int column) { visit_run(column, held[i]); });
    } else {
#pragma unroll 4
      for (int column = first; column < end; column += STEP) {
        const Run run = load<VECTOR>(x + column);
        visit_run(column, RESIDUAL ? add(run, load<VECTOR>(residual + column)) : run);
      }
    }
  }

  template <class Term> DEVICE float sum_of(Term term) const {
    Total total = 0;
    each([&](int, const float (&values)[VECTOR]) {
      float part = 0;
#pragma unroll
      for (float value : values) part += term(value);
      total += part;
    });
    return total;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS_PER_ROW * ROWS_PER_BLOCK) layernorm(const Layernorm p) {
  __shared__ float partials[2][ROWS_PER_BLOCK][WARPS_PER_ROW];
  const int row_in_block = threadIdx.x / THREADS_PER_ROW;
  const int row = blockIdx.x * ROWS_PER_BLOCK + row_in_block;
  const i64 start = row * p.row_stride;
  // Threads past the last row stay for the barriers, with an empty share.
  const Share share(p, start, row < p.m ? p.n : 0);

  float mean = 0;
  if (!RMS) mean = row_total(share.sum_of([](float s) { return s; }), partials[0][row_in_block]) / p.n;
  const float squares = share.sum_of([&](float s) { return (s - mean) * (s - mean); });
  const float inv_std = rsqrtf(row_total(squares, partials[1][row_in_block]) / p.n + p.epsilon);

  share.each([&](int column, float (&values)[VECTOR]) {
    if (p.sum) store(p.sum + start + column, pack<Input>(values));
    float gamma[VECTOR], beta[VECTOR];
    unpack(load<VECTOR>(p.gamma + column), gamma);
    unpack(load<VECTOR>(p.beta + column), beta);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = fmaf((values[i] - mean) * inv_std, gamma[i], beta[i]);
    store(p.y + start + column, pack<Output>(values));
  });
  if (p.mean && row < p.m && share.first == 0) p.mean[row] = mean, p.inv_std[row] = inv_std;
}
