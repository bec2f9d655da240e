// A GEMM on the ordinary cores: any size, alignment and type, and the only exact way for fp32.
//
// A block owns a TILE_M x TILE_N tile of d and walks k in steps of TILE_K. Both operands are
// widened to the type of the accumulators and laid out in shared memory with k slowest, in two buffers, so that the
// next step is fetched while this one is summed. A thread owns THREAD_M x THREAD_N outputs, as
// 4x4 squares spread evenly over the tile, which makes its reads 16 bytes wide and conflict-free.
// Whatever the format of a, its operand policy turns it into plain values on the way.
#include "../epilogue.cuh"

constexpr int THREADS_M = TILE_M / THREAD_M, THREADS_N = TILE_N / THREAD_N;
constexpr int THREADS = THREADS_M * THREADS_N;
constexpr int WIDTH = TILE_N / WEIGHTS, SQUARES = THREAD_N / WEIGHTS / 4;  // along n: of d, and of a thread's outputs

// Carries one step of an operand from global memory, through registers, to shared memory.
template <int EXTENT, bool K_MAJOR> struct Fetcher {
  // The padding spreads the transposing stores over the banks.
  using Buffer = Accumulator[TILE_K][EXTENT + 4];
  static constexpr int QUADS_PER_ROW = (K_MAJOR ? TILE_K : EXTENT) / 4;
  static constexpr int QUADS = EXTENT * TILE_K / 4 / THREADS;
  static constexpr int ROWS_PER_QUAD = THREADS / QUADS_PER_ROW;
  static_assert(QUADS * THREADS * 4 == EXTENT * TILE_K && THREADS % QUADS_PER_ROW == 0);

  DEVICE static int row_of(int quad) { return quad * ROWS_PER_QUAD + threadIdx.x / QUADS_PER_ROW; }
  DEVICE static int column_of() { return threadIdx.x % QUADS_PER_ROW * 4; }

  int batch, first, size, k;  // `first` and `size` are along m or n
  int plain_k = 0;            // up to here there is no edge to look for
  const Input* next;          // this thread's first quad of the next such step
  Packed<Input, 4> held[QUADS];

  DEVICE void aim(const Matrix<const Input>& from, int batch, int first, int size, int k) {
    *this = {batch, first, size, k};
    if ((from.row_stride | from.batch_stride) % 4 == 0 && first + EXTENT <= size) plain_k = k;
    next = from.at(batch, (K_MAJOR ? first : 0) + row_of(0), (K_MAJOR ? 0 : first) + column_of());
  }

  DEVICE void fetch(const Matrix<const Input>& from, int first_k) {
    if (first_k + TILE_K <= plain_k) {
#pragma unroll
      for (int quad = 0; quad < QUADS; ++quad) held[quad] = load<4>(next + quad * ROWS_PER_QUAD * from.row_stride);
      next += K_MAJOR ? TILE_K : TILE_K * from.row_stride;
      return;
    }
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      const int row = (K_MAJOR ? first : first_k) + row_of(quad);
      const int column = (K_MAJOR ? first_k : first) + column_of();
      const int valid = row < (K_MAJOR ? size : k) ? (K_MAJOR ? k : size) - column : 0;
      held[quad] = load_clipped<4>(from.at(batch, row, column), valid);
    }
  }

  // `scale` is given each four values, with their place along m or n.
  template <class Scale> DEVICE void deposit(Buffer& to, Scale scale) const {
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      Accumulator x[4];
      unpack(held[quad], x);
      scale(x, first + row_of(quad));
      if constexpr (K_MAJOR) {
#pragma unroll
        for (int i = 0; i < 4; ++i) to[column_of() + i][row_of(quad)] = x[i];
      } else {
        store(&to[row_of(quad)][column_of()], pack<Accumulator>(x));
      }
    }
  }
};

// Operand policies. Each is a Fetcher for a, and says how a block of k scales the values of a and of b.
template <class Format> struct Operand;

template <> struct Operand<Dense> : Fetcher<TILE_M, A_K_MAJOR> {
  DEVICE static void scale_a(Accumulator (&)[4], const Matmul&, int, int) {}
  DEVICE static void scale_b(Accumulator (&)[4], const Matmul&, int, Origin) {}
};

// A 2:4 operand is expanded, zeros and all.
template <> struct Operand<Sparse> : Operand<Dense> {
  DEVICE void aim(const Compressed&, int batch, int first, int size, int k) { Fetcher::operator=({batch, first, size, k}); }

  DEVICE void fetch(const Compressed& from, int first_k) {
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      const int row = first + row_of(quad), column = first_k + column_of(), group = column % Slab::DEPTH / 4;
      held[quad] = {};
      if (column >= k) continue;
      Slab& slab = from.at(batch, row, column / Slab::DEPTH);
      const u8* values = slab.values + Slab::value_offset(row % 64, group * 2 * sizeof(Input));
      const auto pair = load<2>(reinterpret_cast<const Input*>(values));
      const u32 nibble = slab.nibbles(row % 64, group / 4) >> group % 4 * 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        held[quad].set(i, i == nibble % 4 ? pair.bits(0) : i == nibble / 4 % 4 ? pair.bits(1) : 0);
      }
    }
  }
};

template <> struct Operand<BlockScaled> : Operand<Dense> {
  DEVICE static void scale_a(Accumulator (&x)[4], const Matmul& p, int block, int row) { scale(x, p.k ? *p.block_scale_a(block, row) : 0); }
  DEVICE static void scale_b(Accumulator (&x)[4], const Matmul& p, int block, Origin at) { scale(x, p.k ? *p.block_scale_b(block, at) : 0); }

  DEVICE static void scale(Accumulator (&x)[4], float factor) {
#pragma unroll
    for (Accumulator& each : x) each *= factor;
  }
};

using A = Operand<A_FORMAT>;
using B = Fetcher<WIDTH, B_K_MAJOR>;  // of each weight

DEVICE void add_products(Accumulator (&sums)[4], Accumulator x, const Accumulator (&y)[4]) {
  sums[0] += x * y[0];
  sums[1] += x * y[1];
  sums[2] += x * y[2];
  sums[3] += x * y[3];
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm_simt(Matmul p, const TileOrder<TILE_M, TILE_N> order) {
  __shared__ __align__(16) A::Buffer a[2];
  __shared__ __align__(16) B::Buffer b[2][WEIGHTS];
  if (!order.has(blockIdx.x)) return;
  const Origin tile = order[blockIdx.x];
  p.m = Rows::end(tile, p.m);
  p.b[0] = p.part_at<B_IN_PARTS>(tile.column, p.b[0]);
  auto row_of = [](int square) { return (square * THREADS_M + threadIdx.x / THREADS_N) * 4; };
  auto column_of = [](int square) { return (square * THREADS_N + threadIdx.x % THREADS_N) * 4; };

  A next_a;
  B next_b[WEIGHTS];
  next_a.aim(p.a, tile.batch, tile.row, p.m, p.k);
#pragma unroll
  for (int i = 0; i < WEIGHTS; ++i) next_b[i].aim(p.b[i], tile.batch, tile.column, p.n, p.k);
  int block = 0;  // of k, that was fetched last
  auto fetch = [&](int first_k) {
    next_a.fetch(p.a, first_k);
#pragma unroll
    for (int i = 0; i < WEIGHTS; ++i) next_b[i].fetch(p.b[i], first_k);
    block = min(first_k, p.k - 1) / SCALE_BLOCK;
  };
  int buffer = 0;
  auto turn = [&] {  // one barrier is enough: a buffer is rewritten two steps after it was read
    buffer ^= 1;
    next_a.deposit(a[buffer], [&](auto& x, int row) { A::scale_a(x, p, block, row); });
#pragma unroll
    for (int i = 0; i < WEIGHTS; ++i) {
      next_b[i].deposit(b[buffer][i], [&](auto& x, int column) { A::scale_b(x, p, block, {tile.batch, 0, column}); });
    }
    __syncthreads();
  };
  Accumulator x[2][THREAD_M / 4][4], y[2][THREAD_N / 4][4];
  auto read = [&](int k) {
#pragma unroll
    for (int i = 0; i < THREAD_M / 4; ++i) unpack(load<4>(&a[buffer][k][row_of(i)]), x[k % 2][i]);
#pragma unroll
    for (int j = 0; j < THREAD_N / 4; ++j) unpack(load<4>(&b[buffer][j / SQUARES][k][column_of(j % SQUARES)]), y[k % 2][j]);
  };

  // Sum. Factors are read one k ahead, across the barrier too.
  Accumulator acc[THREAD_M][THREAD_N / 4][4] = {};
  fetch(0);
  turn();
  read(0);
  for (int first_k = 0; first_k < p.k; first_k += TILE_K) {
    fetch(first_k + TILE_K);
#pragma unroll
    for (int k = 0; k < TILE_K; ++k) {
      if (k == TILE_K - 1) turn();
      read((k + 1) % TILE_K);
#pragma unroll
      for (int i = 0; i < THREAD_M; ++i) {
        const Accumulator of_row = x[k % 2][i / 4][i % 4];
#pragma unroll
        for (int j = 0; j < THREAD_N / 4; ++j) add_products(acc[i][j], of_row, y[k % 2][j]);
      }
    }
  }

  // Finish, by rows or by columns of each square.
#pragma unroll
  for (int j = 0; j < SQUARES; ++j) {
#pragma unroll
    for (int i = 0; i < THREAD_M; ++i) {
      const int top = i / 4 * 4, down = D_TRANSPOSED ? 0 : i % 4, across = D_TRANSPOSED ? i % 4 : 0;
      const Origin at = {tile.batch, int(tile.row + row_of(i / 4) + down), int(tile.column + column_of(j) + across)};
      Accumulator x[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) x[e] = D_TRANSPOSED ? acc[top + e][j][across] : joined([&](int weight) { return acc[i][j + weight * SQUARES][e]; });
      Run<4> run;
      run.fetch_bias(p, at);
      run.finish_and_store(p, x, at);
    }
  }
}
