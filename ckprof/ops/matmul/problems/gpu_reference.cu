// A GEMM and its error bounds in float64, as reference.py has them. It shares no indexing and
// no epilogue with the kernels that it judges.
#include "packed.cuh"

constexpr int TILE = 64, DEPTH = 16, SIDE = 16, EACH = TILE / SIDE;

template <class T> struct Matrices {
  const T* data;
  i64 batch_stride, row_stride, column_stride;

  DEVICE float at(i64 batch, int row, int column) const { return load_float(data + batch * batch_stride + row * row_stride + column * column_stride); }
};

using Operand = Matrices<INPUT>;

// Of the rows of a, or of the columns of b.
struct Scales {
  const float* data;  // may be null
  i64 line_stride, block_stride;
  int lines;  // that share one

  DEVICE double at(int line, int term) const { return data ? data[line / lines * line_stride + term / 128 * block_stride] : 1; }
};

#ifdef PACKING
#include "../four_bit/checkpoint.cuh"
using Weights = Checkpoint;
DEVICE bool is_k_major(const Checkpoint&) { return !Checkpoint::N_IS_LAST; }
DEVICE float weight(const Checkpoint& b, i64, int term, int column) { return b.weight(0, column, term); }
#else
using Weights = Operand;
DEVICE bool is_k_major(const Operand& b) { return b.row_stride == 1; }
DEVICE float weight(const Operand& b, i64 batch, int term, int column) { return b.at(batch, term, column); }
#endif

struct Numbers { double alpha, beta, epilogue_error, sum_factor, lost_weights, underflow, slope, tanh_error, quick_rounding, roundoff, smallest; };

// TILE lines of DEPTH terms. Neighbouring threads take neighbouring elements.
template <class ValueAt>
DEVICE void stage(double (&to)[DEPTH][TILE + 1], bool k_major, ValueAt value_at, const Scales& scales, int first_line, int first_term, int lines, int terms) {
  for (int i = threadIdx.x; i < TILE * DEPTH; i += SIDE * SIDE) {
    const int across = k_major ? i / DEPTH : i % TILE, down = k_major ? i % DEPTH : i / TILE;
    const bool is_inside = across < lines - first_line && down < terms - first_term;
    const int line = is_inside ? first_line + across : 0, term = is_inside ? first_term + down : 0;
    to[down][across] = is_inside ? value_at(line, term) * scales.at(line, term) : 0;
  }
}

enum class Activation : int { NONE, RELU, GELU, GELU_ERF, SILU, GELU_QUICK };

// Adds the activation's own error to `error`.
DEVICE double activated(Activation activation, double x, double& error, const Numbers& p) {
  const auto at_least = [&](double least) { return x < least ? least : x; };
  switch (activation) {
    case Activation::NONE: return x;
    case Activation::RELU: return at_least(0);
    case Activation::GELU:
      error += p.tanh_error * fabs(x);
      x = at_least(-10);
      return 0.5 * x * (1 + tanh(0.7978845608 * x * (1 + 0.044715 * x * x)));
    case Activation::GELU_ERF:
      x = at_least(-16);
      error += p.tanh_error * fabs(x);
      return 0.5 * x * erfc(-x / sqrt(2.0));
    default:
      const bool is_quick = activation == Activation::GELU_QUICK;
      const double factor = is_quick ? 1.702 : 1;
      x = at_least(-128 / factor);
      error += (p.tanh_error + is_quick * p.quick_rounding) * fabs(x);
      return x / (1 + exp(-factor * x));
  }
}

// It takes n of d's columns. With `joins_gate`, the outputs already hold the gate, by which it multiplies its own product.
extern "C" __global__ void reference(const Operand a, const Weights b, const Scales of_a, const Scales of_b, const Matrices<OUTPUT> c,
                                     const BIAS* bias, float* values, float* errors, float* unfused_errors, float* eager_errors,
                                     int m, int n, int all_columns, int k, Activation activation, int joins_gate, const Numbers p) {
  __shared__ double left[DEPTH][TILE + 1], right[DEPTH][TILE + 1];
  const int down = ceil_div(m, TILE), across = ceil_div(n, TILE), y = threadIdx.x / SIDE, x = threadIdx.x % SIDE;
  const i64 batch = blockIdx.x / down / across, top = blockIdx.x % down * TILE, first = blockIdx.x / down % across * TILE;
  double sums[EACH][EACH] = {}, row_squares[EACH] = {}, column_squares[EACH] = {};
  for (int done = 0; done < k; done += DEPTH) {
    stage(left, a.column_stride == 1, [&](int row, int term) { return a.at(batch, row, term); }, of_a, top, done, m, k);
    stage(right, is_k_major(b), [&](int column, int term) { return weight(b, batch, term, column); }, of_b, first, done, n, k);
    __syncthreads();
    for (int term = 0; term < DEPTH; ++term) {
      for (int i = 0; i < EACH; ++i) {
        const double of_row = left[term][y + SIDE * i], of_column = right[term][x + SIDE * i];
        row_squares[i] += of_row * of_row;
        column_squares[i] += of_column * of_column;
        for (int j = 0; j < EACH; ++j) sums[i][j] += of_row * right[term][x + SIDE * j];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int each = 0; each < EACH * EACH; ++each) {
    const int i = each / EACH, j = each % EACH;
    const i64 row = top + y + SIDE * i, column = first + x + SIDE * j, at = (batch * m + row) * all_columns + column;
    if (row >= m || column >= n) continue;
    const double product = p.alpha * sums[i][j], addend = c.data ? p.beta * c.at(batch, row, column) : 0;
    const double added = bias ? load_float(bias + column) : 0, sum = product + addend + added;
    const double in_sum = sqrt(row_squares[i]) * (p.sum_factor * sqrt(column_squares[j]) + p.lost_weights) * fabs(p.alpha);
    const double underflow = p.underflow * (fabs(p.alpha) > 1 ? fabs(p.alpha) : 1);
    double error = p.slope * (p.epilogue_error * (fabs(product) + fabs(addend) + fabs(added)) + in_sum + underflow);
    const double value = activated(activation, sum, error, p), gate = joins_gate ? values[at] : 1;
    const auto rounding = [&](double x) { return p.slope * (p.roundoff * fabs(x) + p.smallest / 2); };
    const auto write = [&](float* bound, double own) {
      if (bound) bound[at] = joins_gate ? bound[at] * (fabs(value) + own) + fabs(gate) * (own + 0x1p-24 * fabs(value)) : own;
    };
    values[at] = gate * value;
    write(errors, error);
    write(unfused_errors, error + rounding(product + addend));
    write(eager_errors, error + rounding(product + addend) + 2 * rounding(sum));
  }
}
