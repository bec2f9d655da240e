// One sequence's attention and its error bound in float64, as reference.py has them for a strip of queries.
// It shares no indexing and no softmax with the kernels that it judges. A block takes one strip of one head.
#include "packed.cuh"

constexpr int STRIP = 16, THREADS = 256;  // a thread takes one key of each THREADS, and then one column of the outputs

struct Heads {
  const INPUT* data;
  i64 row_stride, head_stride;

  DEVICE const INPUT* at(int row, int head) const { return data + row * row_stride + head * head_stride; }
};

struct Numbers { double scale, softcap, drift_by_reach, least_drift, roundoff, rounding_by_key, underflow; };

// As in NumPy, these two pass a NaN on.
DEVICE double larger(double a, double b) { return a > b || a != a ? a : b; }
DEVICE double smaller(double a, double b) { return a < b || a != a ? a : b; }

DEVICE double largest_in_block(double own, double (&room)[THREADS]) {
  room[threadIdx.x] = own;
  __syncthreads();
  for (double other : room) own = larger(own, other);
  __syncthreads();
  return own;
}

// A `window` of 0 means that there is no mask.
extern "C" __global__ void __launch_bounds__(THREADS) attention_reference(const Heads q, const Heads k, const Heads v, float* values, float* errors,
                                                                          int rows, int keys, int heads, int group, int window, const Numbers p) {
  __shared__ float queries[STRIP][HEAD_DIM];
  __shared__ double weights[STRIP][THREADS];
  const int head = blockIdx.x % heads, top = blockIdx.x / heads * STRIP, last = min(top + STRIP, rows) - 1, own = threadIdx.x;
  auto end_of = [&](int row) { return window ? max(0, min(row, last) + 1 + keys - rows) : keys; };
  auto first_of = [&](int row) { return window ? max(0, end_of(row) - window) : 0; };
  const int first = first_of(top), end = end_of(last);
  for (int i = 0; own < HEAD_DIM && i < STRIP; ++i) queries[i][own] = load_float(q.at(min(top + i, last), head) + own);
  __syncthreads();

  double scores[STRIP], tops[STRIP], longest_key = 0;
  auto score = [&](int key) {
    double squares = 0;
    for (double& each : scores) each = 0;
    for (int column = 0; key < end && column < HEAD_DIM; column += 8) {
      float eight[8];
      unpack(load<8>(k.at(key, head / group) + column), eight);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        squares += double(eight[j]) * eight[j];
#pragma unroll
        for (int i = 0; i < STRIP; ++i) scores[i] += double(eight[j]) * queries[i][column + j];
      }
    }
    longest_key = larger(longest_key, sqrt(squares));
#pragma unroll
    for (int i = 0; i < STRIP; ++i) {
      scores[i] = p.softcap ? p.softcap * tanh(p.scale * scores[i] / p.softcap) : p.scale * scores[i];
      if (key < first_of(top + i) || key >= end_of(top + i)) scores[i] = -__uint_as_float(0x7f800000);
    }
  };

  for (double& each : tops) each = -1e308;
  for (int key = first + own; key < end; key += THREADS) {
    score(key);
#pragma unroll
    for (int i = 0; i < STRIP; ++i) tops[i] = larger(tops[i], scores[i]);
  }
#pragma unroll
  for (int i = 0; i < STRIP; ++i) tops[i] = largest_in_block(tops[i], weights[0]);
  longest_key = largest_in_block(longest_key, weights[0]);

  double totals[STRIP] = {}, sums[STRIP] = {}, magnitudes[STRIP] = {}, all_values = 0, largest_value = 0;
  for (int base = first; base < end; base += THREADS) {
    score(base + own);
#pragma unroll
    for (int i = 0; i < STRIP; ++i) weights[i][own] = exp(scores[i] - tops[i]);
    __syncthreads();
    for (int key = 0; own < HEAD_DIM && key < min(THREADS, end - base); ++key) {
      const double value = load_float(v.at(base + key, head / group) + own);
      all_values += fabs(value);
      largest_value = larger(largest_value, fabs(value));
#pragma unroll
      for (int i = 0; i < STRIP; ++i) {
        totals[i] += weights[i][key];
        sums[i] += weights[i][key] * value;
        magnitudes[i] += weights[i][key] * fabs(value);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < STRIP; ++i) {
    if (own >= HEAD_DIM || top + i > last) continue;
    double squares = 0;
    for (double each : queries[i]) squares += each * each;
    const double drift = p.drift_by_reach * p.scale * sqrt(squares) * longest_key + p.least_drift;
    const double growth = exp(smaller(2 * drift, 100)), total = larger(totals[i], 1);
    const double share = growth * (1 + p.roundoff + (end - first) * p.rounding_by_key) - 1;
    const double error = (share * magnitudes[i] + growth * p.underflow * all_values) / total;
    const i64 at = (i64(top + i) * heads + head) * HEAD_DIM + own;
    values[at] = sums[i] / total;
    errors[at] = (first_of(top + i) < end_of(top + i)) * smaller(error, 2 * largest_value);
  }
}
