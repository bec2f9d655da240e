// Attention on the tensor cores of sm_75 and later. A block takes one tile, and each warp WARP_ROWS of its queries.
//
// A block of values arrives while its keys are multiplied, and the next block of keys while the values are.
#include "tiles.cuh"
#include "warp.cuh"

constexpr int THREADS = TILE_ROWS / WARP_ROWS * 32, FRAGMENTS = WARP_ROWS / 16;

struct Heads {
  Input* data;
  i64 batch_stride, row_stride, head_stride;

  DEVICE Input* at(const Tile& tile, int head, int row) const {
    return data + tile.batch * batch_stride + head * head_stride + (tile.start + row) * row_stride;
  }

  template <int ROWS> DEVICE void fetch(u32 to, const Tile& tile, int head, int first, int end) const {
    const Input* top = at(tile, head, first);
    fetch_rows<ROWS, THREADS>(to, data, [&](int row) { return row < end - first ? top + row * row_stride : nullptr; });
    copy_async_commit();
  }
};

// The outputs pass through the warp's own rows of q, which gives each lane 16 bytes of them.
DEVICE void store_rows(const float (&outputs)[8 * SLICES], u8* rows, Input* to, i64 row_stride, int count) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4 * SLICES; ++i) {
    *reinterpret_cast<u32*>(rows + (i % 2 * 8 + lane / 4) * PITCH + i / 2 * 16 + lane % 4 * 4) = pack_pair<Input>(outputs[2 * i], outputs[2 * i + 1]);
  }
  __syncwarp();
#pragma unroll
  for (int first = 0; first < 16 * CHUNKS; first += 32) {
    const int row = (first + lane) / CHUNKS, chunk = (first + lane) % CHUNKS;
    if (row < count && chunk < HEAD_DIM / 8) store(to + row * row_stride + 8 * chunk, load<8>(reinterpret_cast<Input*>(rows + row * PITCH) + 8 * chunk));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_mma(const Heads q, const Heads k, const Heads v, const Heads o, const Attention p) {
  extern __shared__ __align__(128) u8 shared[];
  const Tile tile = p[blockIdx.x];
  if (tile.is_empty()) return;
  const u32 queries = __cvta_generic_to_shared(shared), keys = queries + TILE_ROWS * PITCH, values = keys + TILE_N * PITCH;
  const int warp_row = threadIdx.x / 32 * WARP_ROWS, row = tile.first_row + warp_row;

  q.fetch<TILE_ROWS>(queries, tile, tile.head, tile.first_row, tile.rows);
  k.fetch<TILE_N>(keys, tile, tile.kv_head, tile.first_key, tile.keys);
  WarpAttention<FRAGMENTS, TILE_N> warp;
#pragma unroll 1
  for (int block = 0; block < tile.blocks; ++block) {
    const int first = tile.first_key + block * TILE_N;
    copy_async_wait<0>();
    __syncthreads();
    v.fetch<TILE_N>(values, tile, tile.kv_head, first, tile.keys);
    warp.score(queries + warp_row * PITCH, keys);
    copy_async_wait<0>();
    __syncthreads();
    if (block + 1 < tile.blocks) k.fetch<TILE_N>(keys, tile, tile.kv_head, first + TILE_N, tile.keys);
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) warp.weigh<WINDOWED>(i, p.scoring, p.visible(tile, row + 16 * i, block));
    warp.add_values(values);
  }
#pragma unroll
  for (int i = 0; i < FRAGMENTS; ++i) {
    warp.softmax[i].normalize(warp.outputs[i]);
    store_rows(warp.outputs[i], shared + (warp_row + 16 * i) * PITCH, o.at(tile, tile.head, row + 16 * i), o.row_stride, tile.rows - row - 16 * i);
  }
}
