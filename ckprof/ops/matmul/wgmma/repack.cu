// Copies one operand or both into rows that TMA can read: whole lines of 128 bytes, and under
// TURN, transposed. A block writes 32 rows of LINES lines, and a thread 16 bytes of each line.
#include "packed.cuh"
#include "ptx/hopper.cuh"

using Element = ELEMENT;
constexpr int RUN = 16 / sizeof(Element), LINE = 8 * RUN, LINES = 4;
using Run = Packed<Element, RUN>;

// `rows` and `columns` are the copy's. What follows a row's last column is arbitrary.
struct Job {
  Element* to;
  const Element* from;
  i64 row_stride, batch_stride;
  int rows, columns;
};

template <bool TURN> DEVICE void copy(const Job& job, u32 block) {
  auto [to, from, row_stride, batch_stride, rows, columns] = job;
  const u32 lines = ceil_div(columns, LINE), across = ceil_div(lines, LINES), down = ceil_div(rows, 32);
  const u32 batch = block / across / down;
  const int top = block / across % down * 32, left = block % across * LINES * LINE;
  const int row = top + threadIdx.x / 8;
  from += batch * batch_stride;
  auto column_of = [&](int line, int run) { return left + line * LINE + run * RUN; };

  Run runs[LINES] = {};
  if constexpr (TURN) {  // lanes read along the source's rows, and trade runs
    __shared__ Run traded[LINES][32][8 + 1];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
    for (int i = 0; i < LINES * RUN; ++i) {
      const int column = min(column_of(i / RUN, warp) + i % RUN, columns - 1);
      runs[i / RUN].set(i % RUN, load<1>(from + column * row_stride + min(top + lane, rows - 1)).bits(0));
    }
#pragma unroll
    for (int line = 0; line < LINES; ++line) traded[line][lane][warp] = runs[line];
    __syncthreads();
#pragma unroll
    for (int line = 0; line < LINES; ++line) runs[line] = traded[line][threadIdx.x / 8][threadIdx.x % 8];
  } else if (row < rows) {
    const Element* source = from + row * row_stride;
    const bool is_inside = (left || row) && column_of(LINES, 1) <= columns;  // with the runs around it
#pragma unroll
    for (int line = 0; is_inside && line < LINES; ++line) {
      runs[line] = load_skewed<RUN>(source + column_of(line, threadIdx.x % 8));
    }
#pragma unroll
    for (int line = 0; !is_inside && line < LINES; ++line) {
      const int column = column_of(line, threadIdx.x % 8);
      runs[line] = load_clipped<RUN>(source + column, columns - column);
    }
  }
#pragma unroll
  for (int line = 0; line < LINES; ++line) {
    const int column = column_of(line, threadIdx.x % 8);
    if (row < rows && column < columns) store(to + (i64(batch) * rows + row) * lines * LINE + column, runs[line]);
  }
}

extern "C" __global__ void __launch_bounds__(256) repack(const Job first, const Job second, u32 first_blocks) {
  pdl_wait();
  pdl_launch_dependents();
  if (blockIdx.x < first_blocks) copy<TURN_FIRST>(first, blockIdx.x);
  else copy<TURN_SECOND>(second, blockIdx.x - first_blocks);
}
