// A product on the tensor cores of sm_80 and later, with mma.sync fed by cp.async.
//
// A block owns a TILE_M x TILE_N tile of d, and each warp WARP_M x WARP_N of it. Operands keep
// their global layout in a pipeline of STAGES buffers, each K_BYTES deep, with 16-byte chunks
// swizzled so that ldmatrix meets no bank conflict. Fragments are double-buffered across the
// barrier. Rows of both operands must start on multiples of VECTOR_BYTES.
// A SPARSE a arrives as whole slabs, and takes mma.sp.
#include "../epilogue.cuh"
#include "ptx/ampere.cuh"

constexpr int WARPS_N = TILE_N / WARP_N, THREADS = TILE_M / WARP_M * WARPS_N * 32;
constexpr int ELEMENT = sizeof(Input);
constexpr int TILE_K = K_BYTES / ELEMENT;
constexpr int B_DEPTH = 1 + SPARSE;  // one mma takes 32 bytes of a, and this many times 32 of b
constexpr int SLICES = K_BYTES / 32 / B_DEPTH;
static_assert(SLICES % 2 == 0, "fragment buffers alternate, and must line up at each stage");

// One operand's tile in a stage. EXTENT is its size along m or n.
template <int EXTENT, bool K_MAJOR> struct Operand {
  static constexpr int ROW_BYTES = K_MAJOR ? K_BYTES : EXTENT * ELEMENT;
  static constexpr int ROWS = K_MAJOR ? EXTENT : TILE_K, BYTES = EXTENT * K_BYTES;
  static constexpr int THREADS_PER_ROW = ROW_BYTES / VECTOR_BYTES;
  static constexpr int ROWS_PER_PASS = THREADS / THREADS_PER_ROW;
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
#pragma unroll
    for (int down = 0; down < ROWS; down += ROWS_PER_PASS, source += ROWS_PER_PASS * from.row_stride) {
      u8* target = to + offset(row + down, byte);
      const int valid = down < rows_left ? bytes : 0;
      if constexpr (VECTOR_BYTES >= 4) {
        copy_async<VECTOR_BYTES>(__cvta_generic_to_shared(target), source, valid);
      } else {  // cp.async has no 2-byte form
        store(reinterpret_cast<Input*>(target), load_clipped<ceil_div(2, ELEMENT)>(source, valid / ELEMENT));
      }
    }
  }

  // Loads 16 rows of m or n, 32 bytes deep, as mma's A operand takes them: registers 0 and 2
  // hold the first eight rows, and 0 and 1 the first half of k.
  DEVICE static void load_fragment(u32 (&fragment)[4], const u8* tile, int first, int slice) {
    const int lane = threadIdx.x % 32;
    const u32 base = __cvta_generic_to_shared(tile);
    if constexpr (K_MAJOR) {
      load_matrices<false>(fragment, base + offset(first + lane % 16, slice * 32 + lane / 16 * 16));
    } else if constexpr (ELEMENT == 2) {
      const int k = slice * 16 + lane / 16 * 8 + lane % 8;
      load_matrices<true>(fragment, base + offset(k, (first + lane / 8 % 2 * 8) * 2));
    } else {  // ldmatrix transposes 16-bit elements alone
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int k = (slice * 32 + i / 2 * 16 + lane % 4 * 4) / ELEMENT, row = first + i % 2 * 8 + lane / 4;
        Packed<Input, 4 / ELEMENT> word = {};
#pragma unroll
        for (int j = 0; j < 4 / ELEMENT; ++j) {
          word.set(j, load<1>(reinterpret_cast<const Input*>(tile + offset(k + j, row * ELEMENT))).bits(0));
        }
        fragment[i] = word.words[0];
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

  DEVICE static void load_fragment(u32 (&fragment)[4], const u8* tile, int first, int slice) {
    const int lane = threadIdx.x % 32, at = Slab::value_offset(first % 64 + lane % 16, slice * 32 + lane / 16 * 16);
    load_matrices<false>(fragment, __cvta_generic_to_shared(slab(tile, first).values + at));
  }
};

using A = Either<SPARSE, SparseOperand, Operand<TILE_M, A_K_MAJOR>>;
using B = Operand<TILE_N, B_K_MAJOR>;
using Accumulators = Accumulator[WARP_M / 16][WARP_N / 8][4];
constexpr int STAGE_BYTES = A::BYTES + B::BYTES;

// Adds the product of 16 rows of a and one `half` of 16 columns of b.
template <int DEPTH>
DEVICE void multiply(Accumulator (&acc)[4], const u32 (&a)[4], u32 metadata, const u32 (&b)[DEPTH][4], int half) {
  u32 column[2 * DEPTH];
#pragma unroll
  for (int i = 0; i < 2 * DEPTH; ++i) column[i] = b[i / 2][i % 2 * 2 + half];
  Accumulator fresh[4] = {};  // tensor cores keep few bits of an fp8 sum, so it is added outside them
  if constexpr (DEPTH == 2) mma<Input>(is_fp8<Input> ? fresh : acc, a, column, metadata);
  else mma<Input>(is_fp8<Input> ? fresh : acc, a, column);
#pragma unroll
  for (int i = 0; i < 4 * is_fp8<Input>; ++i) acc[i] += fresh[i];
}

// A fragment holds two adjacent columns a thread. Passing 16 rows at a time through shared
// memory gives each thread 16 bytes of d instead.
DEVICE void store_warp_tile(const Product& p, const Accumulators& acc, u8* shared, Origin corner) {
  constexpr int RUN = 16 / sizeof(Output), LINE_RUNS = (D_TRANSPOSED ? 16 : WARP_N) / RUN;
  using Strip = Accumulator[16][WARP_N + 8];
  static_assert(THREADS / 32 * sizeof(Strip) <= STAGES * STAGE_BYTES);
  Strip& strip = reinterpret_cast<Strip*>(shared)[threadIdx.x / 32];
  const int lane = threadIdx.x % 32, along = lane % LINE_RUNS * RUN;
  Run<RUN> run;
  constexpr bool KEEPS_BIAS = !D_TRANSPOSED && !BY_ROW;  // a lane's runs all start in one column
  if (KEEPS_BIAS) run.fetch_bias(p, {corner.batch, 0, corner.column + along});
#pragma unroll
  for (int i = 0; i < WARP_M / 16; ++i) {
#pragma unroll
    for (int j = 0; j < WARP_N / 4; ++j) {
      const Accumulator pair[2] = {acc[i][j / 2][j % 2 * 2], acc[i][j / 2][j % 2 * 2 + 1]};
      store(&strip[j % 2 * 8 + lane / 4][j / 2 * 8 + lane % 4 * 2], pack<Accumulator>(pair));
    }
    __syncwarp();
#pragma unroll 1
    for (int line = lane / LINE_RUNS; line < (D_TRANSPOSED ? WARP_N : 16); line += 32 / LINE_RUNS) {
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

extern "C" __global__ void __launch_bounds__(THREADS) gemm_mma(const Product p, int band) {
  extern __shared__ __align__(128) u8 shared[];
  const Origin tile = TileOrder<TILE_M, TILE_N>(p, band)[blockIdx.x];
  const int warp = threadIdx.x / 32;
  const int warp_row = warp / WARPS_N * WARP_M, warp_column = warp % WARPS_N * WARP_N;

  auto fetch = [&](int stage, int step) {
    u8* to = shared + stage * STAGE_BYTES;
    A::fetch(to, p.a, tile.batch, tile.row, p.m, step * TILE_K, p.k);
    B::fetch(to + A::BYTES, p.b, tile.batch, tile.column, p.n, step * TILE_K, p.k);
    copy_async_commit();
  };
  u32 a[2][WARP_M / 16][4], metadata[2][WARP_M / 16] = {}, b[2][WARP_N / 16][B_DEPTH][4];
  auto load_fragments = [&](int stage, int slice) {
    const u8* from = shared + stage * STAGE_BYTES;
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i) {
      const int row = warp_row + i * 16;
      A::load_fragment(a[slice % 2][i], from, row, slice);
      if (SPARSE) metadata[slice % 2][i] = SparseOperand::slab(from, row).lane_metadata(row % 64, slice);
    }
#pragma unroll
    for (int j = 0; j < WARP_N / 16 * B_DEPTH; ++j) {
      B::load_fragment(b[slice % 2][j / B_DEPTH][j % B_DEPTH], from + A::BYTES,
                       warp_column + j / B_DEPTH * 16, slice * B_DEPTH + j % B_DEPTH);
    }
  };

  // Fill all of the pipeline but one stage.
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage, stage);
  copy_async_wait<STAGES - 2>();
  __syncthreads();
  load_fragments(0, 0);

  // Sum. A step refills the stage that the step before it read, which the barrier has freed.
  Accumulators acc = {};
  int stage = 0, free_stage = STAGES - 1;
  for (int step = 0; step < ceil_div(p.k, TILE_K); ++step) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if (slice == SLICES - 1) {
        copy_async_wait<STAGES - 2>();
        __syncthreads();
        free_stage = stage;
        stage = stage + 1 == STAGES ? 0 : stage + 1;
      }
      load_fragments(stage, (slice + 1) % SLICES);
      if (slice == 0) fetch(free_stage, step + STAGES - 1);
#pragma unroll
      for (int i = 0; i < WARP_M / 16; ++i) {
#pragma unroll
        for (int j = 0; j < WARP_N / 8; ++j) {
          multiply(acc[i][j], a[slice % 2][i], metadata[slice % 2][i], b[slice % 2][j / 2], j % 2);
        }
      }
    }
  }

  // Finish, in the pipeline's memory.
  copy_async_wait<0>();
  __syncthreads();
  store_warp_tile(p, acc, shared, {tile.batch, tile.row + warp_row, tile.column + warp_column});
}
