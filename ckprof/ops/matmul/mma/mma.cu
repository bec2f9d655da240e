// A product on the tensor cores of sm_80 and later, with mma.sync fed by cp.async.
//
// A block owns a TILE_M x TILE_N tile of d, and each warp WARP_M x WARP_N of it. Operands keep
// their global layout in a pipeline of STAGES buffers, each K_BYTES deep, with 16-byte chunks
// swizzled so that ldmatrix meets no bank conflict. Fragments are double-buffered across the
// barrier. Rows of both operands must start on multiples of VECTOR_BYTES.
// A SPARSE a arrives as whole slabs, and takes mma.sp. Under GATED a stage has a half tile of b and one of up,
// and a warp takes the same columns of both.
#include "../epilogue.cuh"
#include "ptx/ampere.cuh"

constexpr int WARPS_N = TILE_N / WARP_N, THREADS = TILE_M / WARP_M * WARPS_N * 32;
constexpr int WIDTH = TILE_N / SUMS, WARP_WIDTH = WARP_N / SUMS;  // in d
constexpr int ELEMENT = sizeof(Input);
constexpr int TILE_K = K_BYTES / ELEMENT;
constexpr int B_DEPTH = 1 + SPARSE;  // one mma takes 32 bytes of a, and this many times 32 of b
constexpr int SLICES = K_BYTES / 32 / B_DEPTH;
constexpr int FETCH_PARTS = SLICES - 1;  // a step's copies are spread over the slices before its barrier
static_assert(SLICES % 2 == 0, "fragment buffers alternate, and must line up at each stage");

// One operand's tile in a stage. EXTENT is its size along m or n.
template <int EXTENT, bool K_MAJOR, bool IS_B> struct Operand {
  static constexpr int ROW_BYTES = K_MAJOR ? K_BYTES : EXTENT * ELEMENT;
  static constexpr int ROWS = K_MAJOR ? EXTENT : TILE_K, BYTES = EXTENT * K_BYTES;
  static constexpr int THREADS_PER_ROW = ROW_BYTES / VECTOR_BYTES;
  static constexpr int ROWS_PER_PASS = THREADS / THREADS_PER_ROW, PASSES = ROWS / ROWS_PER_PASS;
  static_assert(THREADS % THREADS_PER_ROW == 0 && ROWS % ROWS_PER_PASS == 0);

  // Eight rows of one chunk column cover all banks. Shorter rows share one line of banks.
  DEVICE static int offset(int row, int byte) {
    const int line = ROW_BYTES < 128 ? row * ROW_BYTES / 128 % (ROW_BYTES / 16) : row % 8;
    return row * ROW_BYTES + (byte ^ line * 16);
  }

  // `first` and `size` are along m or n. What lies outside the operand becomes zero.
  DEVICE static void fetch(u8* to, const Matrix<const Input>& from, int batch, int first, int size,
                           int first_k, int k) {
    const int row = threadIdx.x / THREADS_PER_ROW, byte = threadIdx.x % THREADS_PER_ROW * VECTOR_BYTES;
    const int top = (K_MAJOR ? first : first_k) + row;
    const int column = (K_MAJOR ? first_k : first) + byte / ELEMENT;
    const int rows_left = (K_MAJOR ? size : k) - top;
    const int bytes = max(0, min(VECTOR_BYTES / ELEMENT, (K_MAJOR ? k : size) - column)) * ELEMENT;
    const Input* source = from.at(batch, top, column);
    // cp.async has no 2-byte form. Those loads all start before any store waits for one.
    Packed<Input, ceil_div(2, ELEMENT)> held[PASSES] = {};
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass, source += ROWS_PER_PASS * from.row_stride) {
      const int down = pass * ROWS_PER_PASS, valid = down < rows_left ? bytes : 0;
      if constexpr (VECTOR_BYTES >= 4) {
        copy_async<VECTOR_BYTES>(__cvta_generic_to_shared(to + offset(row + down, byte)), source, valid);
      } else if (valid == 2) {
        held[pass] = load<ceil_div(2, ELEMENT)>(source);
      } else if (ELEMENT == 1 && valid) {
        held[pass].set(0, load<1>(source).bits(0));
      }
    }
#pragma unroll
    for (int pass = 0; VECTOR_BYTES == 2 && pass < PASSES; ++pass) {
      store(reinterpret_cast<Input*>(to + offset(row + pass * ROWS_PER_PASS, byte)), held[pass]);
    }
  }

  // Fetches the steps before the last, one after another, with no test of an edge: what lies outside
  // repeats the last row or column, and its sums are not stored.
  struct Stream {
    const Input* sources[PASSES];
    i64 step_stride;

    DEVICE Stream(const Matrix<const Input>& from, int batch, int first, int size)
        : step_stride(K_MAJOR ? TILE_K : TILE_K * from.row_stride) {
      constexpr int RUN = ceil_div(VECTOR_BYTES, ELEMENT);
      const int row = threadIdx.x / THREADS_PER_ROW, column = threadIdx.x % THREADS_PER_ROW * RUN;
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        sources[pass] = K_MAJOR ? from.at(batch, min(first + row + pass * ROWS_PER_PASS, size - 1), column)
                                : from.at(batch, row + pass * ROWS_PER_PASS, min(first + column, (size - 1) / RUN * RUN));
      }
    }

    // The `part`-th of PARTS shares of a step.
    template <int PARTS> DEVICE void fetch(u32 to, int part, bool wanted) {
      const int row = threadIdx.x / THREADS_PER_ROW, byte = threadIdx.x % THREADS_PER_ROW * VECTOR_BYTES;
#pragma unroll
      for (int pass = PASSES * part / PARTS; pass < PASSES * (part + 1) / PARTS; ++pass) {
        const int down = pass * ROWS_PER_PASS;  // the swizzle repeats every eight rows
        if (wanted) copy_async<16>(to + offset(row + down % 8, byte) + down / 8 * 8 * ROW_BYTES, sources[pass]);
        sources[pass] += step_stride;
      }
    }
  };

  // Loads the i-th 16 rows of m or n from `first`, 32 bytes deep, as mma takes them: of a, registers
  // 0 and 2 hold the first eight rows; of b, 0 and 1. All but the XOR goes into an immediate offset.
  DEVICE static void load_fragment(u32 (&fragment)[4], const u8* tile, int first, int i, int slice) {
    const int lane = threadIdx.x % 32, eight = (IS_B ? lane / 16 : lane / 8 % 2) * 8, half = IS_B ? lane / 8 % 2 : lane / 16;
    const u32 base = __cvta_generic_to_shared(tile);
    if constexpr (K_MAJOR) {
      const u32 own = offset(first + eight + lane % 8, half * 16);
      load_matrices<false>(fragment, base + (own ^ slice * 32) + i * 16 * ROW_BYTES);
    } else if constexpr (ELEMENT == 2) {
      const u32 own = offset(half * 8 + lane % 8, (first + eight) * 2);
      load_matrices<true>(fragment, base + (own ^ i * 32) + slice * 16 * ROW_BYTES);
    } else {  // ldmatrix transposes 16-bit elements alone
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const int k = (slice * 32 + (IS_B ? r % 2 : r / 2) * 16 + lane % 4 * 4) / ELEMENT;
        const int row = first + i * 16 + (IS_B ? r / 2 : r % 2) * 8 + lane / 4;
        Packed<Input, 4 / ELEMENT> word = {};
#pragma unroll
        for (int j = 0; j < 4 / ELEMENT; ++j) {
          word.set(j, load<1>(reinterpret_cast<const Input*>(tile + offset(k + j, row * ELEMENT))).bits(0));
        }
        fragment[r] = word.words[0];
      }
    }
  }
};

struct SparseOperand {
  static constexpr int BYTES = TILE_M / 64 * sizeof(Slab);

  DEVICE static void fetch(u8* to, const Compressed& from, int batch, int first, int, int first_k, int k) {
    if (first_k >= k) return;
    const u8* source = from.at(batch, first, u32(first_k) / Slab::DEPTH).values;
#pragma unroll
    for (int pass = 0; pass < ceil_div(BYTES, THREADS * 16); ++pass) {
      const int byte = (pass * THREADS + threadIdx.x) * 16;
      if (byte < BYTES) copy_async<16>(__cvta_generic_to_shared(to + byte), source + byte, 16);
    }
  }

  DEVICE static const Slab& slab(const u8* tile, int row) { return reinterpret_cast<const Slab*>(tile)[row / 64]; }

  DEVICE static void load_fragment(u32 (&fragment)[4], const u8* tile, int first, int i, int slice) {
    const int lane = threadIdx.x % 32, row = first + i * 16;
    const int at = Slab::value_offset(row % 64 + lane % 16, slice * 32 + lane / 16 * 16);
    load_matrices<false>(fragment, __cvta_generic_to_shared(slab(tile, row).values + at));
  }

  struct Stream {
    DEVICE Stream(const Compressed&, int, int, int) {}
    template <int PARTS> DEVICE void fetch(u32, int, bool) {}
  };
};

using A = Either<SPARSE, SparseOperand, Operand<TILE_M, A_K_MAJOR, false>>;
using B = Operand<WIDTH, B_K_MAJOR, true>;
using Accumulators = Accumulator[WARP_M / 16][WARP_N / 8][4];
constexpr int STAGE_BYTES = A::BYTES + SUMS * B::BYTES;

// Adds the product of 16 rows of a and one `half` of 16 columns of b.
template <int DEPTH>
DEVICE void multiply(Accumulator (&acc)[4], const u32 (&a)[4], u32 metadata, const u32 (&b)[DEPTH][4], int half,
                     const float (&scales)[2]) {
  u32 column[2 * DEPTH];
#pragma unroll
  for (int i = 0; i < 2 * DEPTH; ++i) column[i] = b[i / 2][2 * half + i % 2];
  Accumulator fresh[4] = {};  // tensor cores keep few bits of an fp8 sum, so it is added outside them
  if constexpr (DEPTH == 2) mma<Input>(is_fp8<Input> ? fresh : acc, a, column, metadata);
  else mma<Input>(is_fp8<Input> ? fresh : acc, a, column);
#pragma unroll
  for (int i = 0; i < 4 * is_fp8<Input>; ++i) acc[i] += SCALED_BY == Scale::BLOCK ? fresh[i] * scales[i / 2] : fresh[i];
}

// A fragment holds two adjacent columns a thread. Passing 16 rows at a time through shared
// memory gives each thread 16 bytes of d instead.
DEVICE void store_warp_tile(const Product& p, const Accumulators& acc, u8* shared, Origin corner) {
  constexpr int RUN = 16 / sizeof(Output), LINE_RUNS = (D_TRANSPOSED ? 16 : WARP_WIDTH) / RUN;
  using Strip = Accumulator[16][WARP_WIDTH + 8];
  static_assert(THREADS / 32 * sizeof(Strip) <= STAGES * STAGE_BYTES);
  Strip& strip = reinterpret_cast<Strip*>(shared)[threadIdx.x / 32];
  const int lane = threadIdx.x % 32, along = lane % LINE_RUNS * RUN;
  Run<RUN> run;
  constexpr bool KEEPS_BIAS = !D_TRANSPOSED && !BY_ROW;  // a lane's runs all start in one column
  if (KEEPS_BIAS) run.fetch_bias(p, {corner.batch, 0, corner.column + along});
#pragma unroll
  for (int i = 0; i < WARP_M / 16; ++i) {
#pragma unroll
    for (int j = 0; j < WARP_WIDTH / 4; ++j) {
      const Accumulator *sums = &acc[i][j / 2][j % 2 * 2], *ups = &acc[i][j / 2 + GATED * WARP_WIDTH / 8][j % 2 * 2];
      const Accumulator pair[2] = {joined(sums[0], ups[0]), joined(sums[1], ups[1])};
      store(&strip[j % 2 * 8 + lane / 4][j / 2 * 8 + lane % 4 * 2], pack<Accumulator>(pair));
    }
    __syncwarp();
#pragma unroll 1
    for (int line = lane / LINE_RUNS; line < (D_TRANSPOSED ? WARP_WIDTH : 16); line += 32 / LINE_RUNS) {
      const int row = D_TRANSPOSED ? along : line, column = D_TRANSPOSED ? line : along;
      const Origin at = {corner.batch, corner.row + i * 16 + row, corner.column + column};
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

extern "C" __global__ void __launch_bounds__(THREADS) gemm_mma(Product p, const TileOrder<TILE_M, TILE_N> order) {
  extern __shared__ __align__(128) u8 shared[];
  if (!order.has(blockIdx.x)) return;
  const Origin tile = order[blockIdx.x];
  if (GROUPED) p.m = tile.end;
  const int warp = threadIdx.x / 32;
  const int warp_row = warp / WARPS_N * WARP_M, warp_column = warp % WARPS_N * WARP_WIDTH;

  // The last step, which may be ragged, is summed first. The others then stream, where they can.
  const int steps = ceil_div(p.k, TILE_K);
  constexpr bool STREAMS_B = VECTOR_BYTES == 16, STREAMS_A = STREAMS_B && !SPARSE;
  A::Stream stream_a(p.a, tile.batch, tile.row, p.m);
  B::Stream stream_b(p.b, tile.batch, tile.column, p.n), stream_up(p.up, tile.batch, tile.column, p.n);
  auto fetch_clipped = [&](u8* to, int step, bool of_a, bool of_b) {
    if (of_a) A::fetch(to, p.a, tile.batch, tile.row, p.m, step * TILE_K, p.k);
    if (of_b) B::fetch(to + A::BYTES, p.b, tile.batch, tile.column, p.n, step * TILE_K, p.k);
    if (of_b && GATED) B::fetch(to + A::BYTES + B::BYTES, p.up, tile.batch, tile.column, p.n, step * TILE_K, p.k);
  };
  auto fetch = [&](int stage, int turn, int part) {
    u8* to = shared + stage * STAGE_BYTES;
    if (STREAMS_A) stream_a.fetch<FETCH_PARTS>(__cvta_generic_to_shared(to), part, turn < steps);
    if (STREAMS_B) stream_b.fetch<FETCH_PARTS>(__cvta_generic_to_shared(to) + A::BYTES, part, turn < steps);
    if (STREAMS_B && GATED) stream_up.fetch<FETCH_PARTS>(__cvta_generic_to_shared(to) + A::BYTES + B::BYTES, part, turn < steps);
    if (part == 0 && turn < steps) fetch_clipped(to, turn - 1, !STREAMS_A, !STREAMS_B);
    if (part == FETCH_PARTS - 1) copy_async_commit();
  };
  u32 a[2][WARP_M / 16][4], metadata[2][WARP_M / 16] = {}, b[2][WARP_N / 16][B_DEPTH][4];
  auto load_fragments = [&](int stage, int slice) {
    const u8* from = shared + stage * STAGE_BYTES;
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i) {
      const int row = warp_row + i * 16;
      A::load_fragment(a[slice % 2][i], from, warp_row, i, slice);
      if (SPARSE) metadata[slice % 2][i] = SparseOperand::slab(from, row).lane_metadata(row % 64, slice);
    }
#pragma unroll
    for (int j = 0; j < WARP_N / 16 * B_DEPTH; ++j) {
      constexpr int EACH = WARP_WIDTH / 16;
      const int i = j / B_DEPTH;
      B::load_fragment(b[slice % 2][i][j % B_DEPTH], from + A::BYTES + i / EACH * B::BYTES, warp_column, i % EACH,
                       slice * B_DEPTH + j % B_DEPTH);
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
    float scales[WARP_M / 16][2] = {};
#pragma unroll
    for (int i = 0; SCALED_BY == Scale::BLOCK && i < WARP_M / 8; ++i) {
      const int block = (step ? step - 1 : steps - 1) * TILE_K / SCALE_BLOCK, row = tile.row + warp_row + i * 8 + threadIdx.x % 32 / 4;
      scales[i / 2][i % 2] = *p.block_scale_a(block, row) * *p.block_scale_b(block, {tile.batch, 0, tile.column + warp_column});
    }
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
          multiply(acc[i][j], a[slice % 2][i], metadata[slice % 2][i], b[slice % 2][j / 2], j % 2, scales[i]);
        }
      }
    }
  }

  // Finish, in the pipeline's memory.
  copy_async_wait<0>();
  __syncthreads();
  store_warp_tile(p, acc, shared, {tile.batch, tile.row + warp_row, tile.column + warp_column});
}
