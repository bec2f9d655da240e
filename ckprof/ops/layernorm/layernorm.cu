// y = normalise(x + residual) * gamma + beta along each row.
//
// THREADS_PER_ROW threads share a row, each taking every THREADS_PER_ROW-th run of VECTOR
// elements. A block holds ROWS_PER_BLOCK rows, or a cluster of CLUSTER blocks holds one. Memory is
// read once: a thread keeps its runs in registers (HELD of them) or in shared memory (STASHED),
// and the variance comes from a second pass over them, free of cancellation. A row too wide for
// either is read again in each pass.
//
// RAGGED rows start and end off the runs' alignment. Their bulk still moves in aligned runs, with
// gamma and beta shifted to match, and each element outside it goes to a thread of its own.
#include "packed.cuh"
#include "ptx/hopper.cuh"

using Input = INPUT;
using Weight = WEIGHT;
using Output = OUTPUT;
using Run = Packed<Input, VECTOR>;
using Total = Either<(HELD || STASHED), float, double>;  // a reread row has any number of terms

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

constexpr int BLOCK_SHARE = THREADS_PER_ROW / CLUSTER;  // the threads that a block gives a row
constexpr int THREADS = BLOCK_SHARE * ROWS_PER_BLOCK;
constexpr int WARPS_PER_ROW = ceil_div(THREADS_PER_ROW, 32);
constexpr int STEP = THREADS_PER_ROW * VECTOR;
static_assert(!RAGGED || THREADS_PER_ROW >= 2 * VECTOR, "a thread for each element outside the bulk");

DEVICE int place_in_row() { return blockIdx.x % CLUSTER * BLOCK_SHARE + threadIdx.x % BLOCK_SHARE; }

template <int LANES> DEVICE float lanes_total(float x) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

// The shared memory for one sum over a row.
struct Reduction {
  float partials[WARPS_PER_ROW];
  u64 arrived;  // an mbarrier. A cluster's own barrier would wait on a fence each time.

  DEVICE void prepare() {
    mbarrier_init(address_of(&arrived), 1);
    mbarrier_arrive_expecting(address_of(&arrived), sizeof partials);
    mbarrier_init_fence();
  }

  // Gives every thread of the row the total.
  DEVICE float total(float x) {
    x = lanes_total<(THREADS_PER_ROW < 32 ? THREADS_PER_ROW : 32)>(x);
    if constexpr (WARPS_PER_ROW == 1) return x;
    const int lane = threadIdx.x % 32;
    float& mine = partials[place_in_row() / 32];
    if constexpr (CLUSTER > 1) {
      if (lane < CLUSTER) store_at(address_of(&mine), lane, x, address_of(&arrived));
      mbarrier_wait(address_of(&arrived), 0);
    } else {
      if (lane == 0) mine = x;
      __syncthreads();
    }
    constexpr int LANES = WARPS_PER_ROW < 32 ? WARPS_PER_ROW : 32;
    x = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS_PER_ROW; warp += LANES) x += partials[warp + lane % LANES];
    return lanes_total<LANES>(x);
  }
};

template <int N, class Term> DEVICE float sum_over(const Packed<Input, N>& run, Term term) {
  float values[N], total = 0;
  unpack(run, values);
#pragma unroll
  for (float value : values) total += term(value);
  return total;
}

// One thread's share of x + residual in one row.
struct Share {
  static constexpr int BATCH = HELD ? HELD : RESIDUAL ? 4 : 8;  // runs whose loads are in flight together
  const Input *x, *residual;
  int first, end;  // columns of the bulk
  int edge = -1;   // the column of its element outside the bulk, if it has one
  Run held[BATCH];
  Packed<Input, 1> edge_sum;

  DEVICE Share(const Layernorm& p, i64 start, int n) : x(p.x + start), residual(p.residual + start) {
    int head = 0;
    end = n;
    if constexpr (RAGGED) {
      // The bulk ends early enough that a shifted load stays within gamma.
      head = min(n, int(-start & VECTOR - 1));
      end = head + max(0, n / VECTOR - 1) * VECTOR;
      const int column = place_in_row() + (place_in_row() < head ? 0 : end - head);
      if (column < n) edge = column;
    }
    first = head + place_in_row() * VECTOR;

    Packed<Input, 1> edge_addend;
    if (RAGGED && edge >= 0) {
      edge_sum = load<1>(x + edge);
      if (RESIDUAL) edge_addend = load<1>(residual + edge);
    }
    if constexpr (HELD) fetch(first);
    if constexpr (STASHED) {
      for (int column = first; column < end; column += BATCH * STEP) {
        fetch(column);
        each_in_batch(column, [&](int i, int at) { stash(at) = held[i]; });
      }
    }
    if (RAGGED && RESIDUAL && edge >= 0) edge_sum = add(edge_sum, edge_addend);
  }

  DEVICE Run& stash(int column) const {
    extern __shared__ __align__(16) u8 shared[];
    return reinterpret_cast<Run*>(shared)[u32(column - first) / STEP * THREADS + threadIdx.x];
  }

  template <class Visit> DEVICE void each_in_batch(int column, Visit visit) const {
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (column + i * STEP < end) visit(i, column + i * STEP);
    }
  }

  // Every load is issued before the first sum waits for one.
  DEVICE void fetch(int column) {
    Run addends[BATCH];
    each_in_batch(column, [&](int i, int at) {
      held[i] = load_once<VECTOR>(x + at);
      if (RESIDUAL) addends[i] = load_once<VECTOR>(residual + at);
    });
    if (RESIDUAL) each_in_batch(column, [&](int i, int) { held[i] = add(held[i], addends[i]); });
  }

  // Calls visit(column) with the first column of each batch, whose runs `run` then gives.
  template <class Visit> DEVICE void each_batch(Visit visit) {
    for (int column = first; column < end; column += BATCH * STEP) {
      if (!HELD && !STASHED) fetch(column);
      visit(column);
      if (HELD) break;
    }
  }

  DEVICE Run run(int i, int at) const { return STASHED ? Run(stash(at)) : held[i]; }

  template <class Term> DEVICE float sum_of(Term term) {
    Total total = RAGGED && edge >= 0 ? sum_over(edge_sum, term) : 0;
    each_batch([&](int column) {
      each_in_batch(column, [&](int i, int at) { total += sum_over(run(i, at), term); });
    });
    return total;
  }
};

struct Moments { float mean, inv_std; };

// gamma and beta for N columns.
template <int N> struct Affine {
  Packed<Weight, N> gamma, beta;

  DEVICE void fetch(const Layernorm& p, int column) {
    gamma = RAGGED ? load_skewed<N>(p.gamma + column) : load<N>(p.gamma + column);
    beta = RAGGED ? load_skewed<N>(p.beta + column) : load<N>(p.beta + column);
  }

  DEVICE void write(const Layernorm& p, i64 at, const Packed<Input, N>& s, Moments row) const {
    float x[N], scale[N], shift[N];
    unpack(s, x);
    unpack(gamma, scale);
    unpack(beta, shift);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = fmaf((x[i] - row.mean) * row.inv_std, scale[i], shift[i]);
    store(p.y + at, pack<Output>(x));
    if (p.sum) store(p.sum + at, s);
  }
};

// Weights are fetched for several runs at once, with no branch or store between the loads: one
// after another, their latency would outlast the row's own.
DEVICE void write_row(const Layernorm& p, Share& share, i64 start, Moments row) {
  constexpr int MOST = (RAGGED ? 32 : 64) / sizeof(Packed<Weight, VECTOR>);
  constexpr int GROUP = Share::BATCH < MOST ? Share::BATCH : MOST;
  share.each_batch([&](int column) {
#pragma unroll
    for (int first = 0; first < Share::BATCH; first += GROUP) {
      Affine<VECTOR> weights[GROUP];
#pragma unroll
      for (int i = first; i < first + GROUP && i < Share::BATCH; ++i) {
        weights[i - first].fetch(p, column + i * STEP < share.end ? column + i * STEP : column);
      }
      share.each_in_batch(column, [&](int i, int at) {
        if (i / GROUP == first / GROUP) weights[i % GROUP].write(p, start + at, share.run(i, at), row);
      });
    }
  });
  if (RAGGED && share.edge >= 0) {
    Affine<1> weights;
    weights.fetch(p, share.edge);
    weights.write(p, start + share.edge, share.edge_sum, row);
  }
}

#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif

extern "C" __global__ void IN_CLUSTERS __launch_bounds__(THREADS, RESIDENT_BLOCKS) layernorm(const Layernorm p) {
  __shared__ Reduction reductions[ROWS_PER_BLOCK][2];
  const int row_in_block = threadIdx.x / BLOCK_SHARE;
  const int row = blockIdx.x / CLUSTER * ROWS_PER_BLOCK + row_in_block;
  const i64 start = row * p.row_stride;

  // Read. Threads past the last row stay for the barriers, with an empty share.
  if constexpr (CLUSTER > 1) {
    if (threadIdx.x < 2) reductions[0][threadIdx.x].prepare();
    cluster_arrive();
  }
  Share share(p, start, row < p.m ? p.n : 0);
  if constexpr (CLUSTER > 1) cluster_wait();

  // Measure.
  float mean = 0;
  if (!RMS) mean = reductions[row_in_block][0].total(share.sum_of([](float s) { return s; })) / p.n;
  const float squares = share.sum_of([&](float s) { return (s - mean) * (s - mean); });
  const float inv_std = rsqrtf(reductions[row_in_block][1].total(squares) / p.n + p.epsilon);

  // Write.
  write_row(p, share, start, {mean, inv_std});
  if (p.mean && row < p.m && place_in_row() == 0) {
    p.mean[row] = mean;
    p.inv_std[row] = inv_std;
  }
}
