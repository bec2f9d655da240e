// Attention on the tensor cores of sm_75 and later. A block takes one tile, and each warp FRAGMENTS of its strips.
//
// A block of values arrives while its keys are multiplied, and the next block of keys while the values are.
#include "tiles.cuh"
#include "warp.cuh"

constexpr int THREADS = STRIPS / FRAGMENTS * 32;

struct Heads {
  Input* data;
  i64 batch_stride, row_stride, head_stride;

  DEVICE Input* at(const Tile& tile, Strip first) const {
    return data + tile.batch * batch_stride + first.head * head_stride + (tile.start + first.row) * row_stride;
  }

  template <int ROWS, int BY> DEVICE void fetch(u32 to, const Tile& tile, Strip first, int end) const {
    fetch_rows<ROWS, BY>(to, at(tile, first), row_stride, end - first.row, data);
    copy_async_commit();
  }
};

// The outputs pass through the warp's own rows of q, which gives each lane 16 bytes of them.
DEVICE void store_rows(Softmax softmax, const float (&outputs)[8 * SLICES], u8* rows, Input* to, i64 row_stride, int count) {
  const int lane = threadIdx.x % 32;
  softmax.finish();
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    u32 pairs[4];
    softmax.round_outputs(pairs, outputs, slice);
#pragma unroll
    for (int i = 0; i < 4; ++i) *reinterpret_cast<u32*>(rows + place(i % 2 * 8 + lane / 4, 2 * slice + i / 2) + lane % 4 * 4) = pairs[i];
  }
  __syncwarp();
#pragma unroll
  for (int first = 0; first < 16 * CHUNKS; first += 32) {
    const int row = (first + lane) / CHUNKS, chunk = (first + lane) % CHUNKS;
    if (row < count && chunk < HEAD_DIM / 8) store(to + row * row_stride + 8 * chunk, load<8>(reinterpret_cast<Input*>(rows + place(row, chunk))));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_mma(const Heads q, const Heads k, const Heads v, const Heads o, const Attention p) {
  extern __shared__ __align__(128) u8 shared[];
  const Tile tile = p[blockIdx.x];
  if (!tile.blocks) return;
  const int first_strip = threadIdx.x / 32 * FRAGMENTS;
  const u32 keys = __cvta_generic_to_shared(shared + 16 * STRIPS * PITCH), values = keys + TILE_N * PITCH;
  const u32 queries = __cvta_generic_to_shared(shared + 16 * first_strip * PITCH);

  k.fetch<TILE_N, THREADS>(keys, tile, {tile.kv_head, tile.first_key}, tile.keys);
#pragma unroll
  for (int i = 0; i < FRAGMENTS; ++i) q.fetch<16, 32>(queries + 16 * i * PITCH, tile, p.strip(tile, first_strip + i), tile.rows);
  WarpAttention<TILE_N> warp;
#pragma unroll 1
  for (int block = 0; block < tile.blocks; ++block) {
    const int first = tile.first_key + block * TILE_N;
    copy_async_wait<0>();
    __syncthreads();
    v.fetch<TILE_N, THREADS>(values, tile, {tile.kv_head, first}, tile.keys);
    warp.score(queries, keys);
    copy_async_wait<0>();
    __syncthreads();
    if (block + 1 < tile.blocks) k.fetch<TILE_N, THREADS>(keys, tile, {tile.kv_head, first + TILE_N}, tile.keys);
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) warp.weigh<WINDOWED>(i, p.scoring, p.visible(tile, p.strip(tile, first_strip + i).row, block));
    warp.add_values(values);
  }
#pragma unroll
  for (int i = 0; i < FRAGMENTS; ++i) {
    const Strip strip = p.strip(tile, first_strip + i);
    store_rows(warp.softmax[i], warp.outputs[i], shared + 16 * (first_strip + i) * PITCH, o.at(tile, strip), o.row_stride, tile.rows - strip.row);
  }
}
