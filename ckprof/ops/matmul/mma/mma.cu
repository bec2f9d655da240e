// A GEMM on the tensor cores of sm_75 and later, with mma.sync fed by cp.async.
//
// A block owns a TILE_M x TILE_N tile of d, and each warp WARP_M x WARP_N of it. Operands keep
// their global layout in a pipeline of STAGES buffers, each K_BYTES deep, with 16-byte chunks
// swizzled so that ldmatrix meets no bank conflict. Fragments are double-buffered across the
// barrier. Rows of both operands must start on multiples of VECTOR_BYTES.
// A stage has an equal part of the tile's width for each weight, and a warp takes the same columns of each.
#include "../epilogue.cuh"
#include "split_k.cuh"

constexpr int SLICES = K_BYTES / 32 / A::DEPTH;
constexpr int FETCH_PARTS = SLICES - 1;  // a step's copies are spread over the slices before its barrier
static_assert(SLICES % 2 == 0, "fragment buffers alternate, and must line up at each stage");

constexpr int STAGE_BYTES = A::BYTES + WEIGHTS * B::BYTES;

// Adds the product of the warp's `fragment`-th 16 rows of a and one `half` of 16 columns of b.
DEVICE void multiply(Accumulator (&acc)[4], const A::Fragment& a, const u32 (&b)[A::DEPTH][4], int half,
                     const A::Factors& factors, int fragment) {
  u32 column[2 * A::DEPTH];
#pragma unroll
  for (int i = 0; i < 2 * A::DEPTH; ++i) column[i] = b[i / 2][2 * half + i % 2];
  if constexpr (!is_fp8<Input>) return a.multiply(acc, column);
  Accumulator fresh[4] = {};  // tensor cores keep few bits of an fp8 sum, so it is added outside them
  a.multiply(fresh, column);
#pragma unroll
  for (int i = 0; i < 4; ++i) acc[i] += factors.applied(fresh[i], fragment, i);
}

// A fragment holds two adjacent columns a thread. Passing 16 rows at a time through shared
// memory gives each thread 16 bytes of d instead.
DEVICE void store_warp_tile(const Matmul& p, const Accumulators& acc, u8* shared, Origin corner) {
  constexpr int RUN = 16 / sizeof(Output), LINE_RUNS = (D_TRANSPOSED ? 16 : WARP_WIDTH) / RUN;
  using Strip = Accumulator[16][WARP_WIDTH + 8];
  static_assert(THREADS / 32 * sizeof(Strip) <= STAGES * STAGE_BYTES);
  Strip& strip = reinterpret_cast<Strip*>(shared)[threadIdx.x / 32];
  const int lane = threadIdx.x % 32, along = lane % LINE_RUNS * RUN;
  Run<RUN> run;
  constexpr bool KEEPS_BIAS = !D_TRANSPOSED && !BY_ROW;  // a lane's runs all start in one column
  if (KEEPS_BIAS) run.fetch_bias(p, {corner.batch, 0, corner.column + along});
#pragma unroll
  for (int i = 0; i < WARP_M / 16 / STACKED; ++i) {
#pragma unroll
    for (int j = 0; j < WARP_WIDTH / 4; ++j) {
      auto quad = [&](int weight) { return STACKED == 2 ? acc[2 * i + weight][j / 2] : acc[i][j / 2 + weight * WARP_WIDTH / 8]; };
      auto output = [&](int e) { return joined([&](int weight) { return quad(weight)[j % 2 * 2 + e]; }); };
      const Accumulator pair[2] = {output(0), output(1)};
      store(&strip[j % 2 * 8 + lane / 4][j / 2 * 8 + lane % 4 * 2], pack<Accumulator>(pair));
    }
    __syncwarp();
#pragma unroll 1
    for (int line = lane / LINE_RUNS; line < (D_TRANSPOSED ? WARP_WIDTH : 16); line += 32 / LINE_RUNS) {
      const int row = D_TRANSPOSED ? along : line, column = D_TRANSPOSED ? line : along;
      const Origin at = {corner.batch, corner.row / STACKED + i * 16 + row, corner.column + column};
      Accumulator x[RUN];
      if constexpr (D_TRANSPOSED) {
#pragma unroll
        for (int j = 0; j < RUN; ++j) x[j] = strip[row + j][column];
      } else {
        unpack(load<RUN>(&strip[row][column]), x);
      }
      if (!KEEPS_BIAS) run.fetch_bias(p, at);
      run.finish_and_store(p, x, at);
    }
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm_mma(Matmul p, const TileOrder<TILE_M, TILE_N> order, const SPLIT split) {
  extern __shared__ __align__(128) u8 shared[];
  if (!order.has(blockIdx.x)) return;
  const Origin tile = order[blockIdx.x];
  p.m = Rows::end(tile, p.m);
  p.n = Rows::end_of_columns(tile, p.n);
  p.b[0] = p.part_at<B_IN_PARTS>(tile.column, p.b[0]);
  split.narrow(p);
  const int warp = threadIdx.x / 32;
  const int warp_row = warp / WARPS_N * WARP_M, warp_column = warp % WARPS_N * WARP_WIDTH;

  // The last step, which may be ragged, is summed first. The others then stream, where they can.
  const int steps = ceil_div(p.k, TILE_K);
  A::Stream stream_a(p.a, tile.batch, tile.row, p.m);
  B::Stream streams_b[2] = {{p.b[0], tile.batch, tile.column, p.n}, {p.b[1], tile.batch, tile.column, p.n}};
  auto fetch_clipped = [&](u8* to, int step, bool of_a, bool of_b) {
    if (of_a) A::fetch(to, p.a, tile.batch, tile.row, p.m, step * TILE_K, p.k);
#pragma unroll
    for (int i = 0; of_b && i < WEIGHTS; ++i) B::fetch(to + A::BYTES + i * B::BYTES, p.b[i], tile.batch, tile.column, p.n, step * TILE_K, p.k);
  };
  auto fetch = [&](int stage, int turn, int part) {
    u8* to = shared + stage * STAGE_BYTES;
    if (A::STREAMS) stream_a.fetch<FETCH_PARTS>(__cvta_generic_to_shared(to), part, turn < steps);
#pragma unroll
    for (int i = 0; B::STREAMS && i < WEIGHTS; ++i) streams_b[i].fetch<FETCH_PARTS>(__cvta_generic_to_shared(to) + A::BYTES + i * B::BYTES, part, turn < steps);
    if (part == 0 && turn < steps) fetch_clipped(to, turn - 1, !A::STREAMS, !B::STREAMS);
    if (part == FETCH_PARTS - 1) copy_async_commit();
  };
  A::Fragment a[2][WARP_M / 16];
  A::Held held[WARP_M / 16];
  u32 b[2][WARP_N / 16][A::DEPTH][4];
  auto load_fragments = [&](int stage, int slice) {
    const u8* from = shared + stage * STAGE_BYTES;
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i) a[slice % 2][i].load(held[i], from, warp_row, i, slice);
#pragma unroll
    for (int j = 0; j < WARP_N / 16 * A::DEPTH; ++j) {
      constexpr int EACH = WARP_WIDTH / 16;
      const int i = j / A::DEPTH;
      B::load_fragment(b[slice % 2][i][j % A::DEPTH], from + A::BYTES + i / EACH * B::BYTES, warp_column, i % EACH,
                       slice * A::DEPTH + j % A::DEPTH);
    }
  };

  // Fill all of the pipeline but one stage.
  if (steps) fetch_clipped(shared, steps - 1, true, true);
  copy_async_commit();
#pragma unroll 1
  for (int stage = 1; stage < STAGES - 1; ++stage) {
#pragma unroll
    for (int part = 0; part < FETCH_PARTS; ++part) fetch(stage, stage, part);
  }
  copy_async_wait<STAGES - 2>();
  __syncthreads();
  load_fragments(0, 0);

  // Sum. A step refills the stage that the step before it read, which the barrier has freed.
  Accumulators acc = {};
  int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const A::Factors factors(p, {tile.batch, tile.row + warp_row, tile.column + warp_column}, (step ? step - 1 : steps - 1) * TILE_K);
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if (slice == SLICES - 1) {
        copy_async_wait<STAGES - 2>();
        __syncthreads();
        free_stage = stage;
        stage = stage + 1 == STAGES ? 0 : stage + 1;
      }
      load_fragments(stage, (slice + 1) % SLICES);
      if (slice < FETCH_PARTS) fetch(free_stage, step + STAGES - 1, slice);
#pragma unroll
      for (int i = 0; i < WARP_M / 16; ++i) {
#pragma unroll
        for (int j = 0; j < WARP_N / 8; ++j) {
          multiply(acc[i][j], a[slice % 2][i], b[slice % 2][j / 2], j % 2, factors, i);
        }
      }
    }
  }

  // Finish, in the pipeline's memory.
  copy_async_wait<0>();
  __syncthreads();
  if (split.reduce(acc)) store_warp_tile(p, acc, shared, {tile.batch, tile.row + warp_row, tile.column + warp_column});
}
