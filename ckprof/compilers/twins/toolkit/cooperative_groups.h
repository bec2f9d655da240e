// Cooperative groups: the block, and its tiles of up to a warp.
#pragma once
#include "intrinsics.h"

namespace cooperative_groups {

struct thread_block {
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
  static unsigned thread_rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
  static unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
  static unsigned size() { return num_threads(); }
  static void sync() { __syncthreads(); }
};

// It has no `sync`, which takes a cooperative launch.
struct grid_group {
  static emu::u64 block_rank() { return (emu::u64(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
  static emu::u64 num_blocks() { return emu::u64(gridDim.x) * gridDim.y * gridDim.z; }
  static emu::u64 thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
  static emu::u64 num_threads() { return num_blocks() * thread_block::size(); }
  static emu::u64 size() { return num_threads(); }
};

template <unsigned SIZE, class Parent = void> struct thread_block_tile {
  static_assert(SIZE <= 32, "the emulator has no tiles of several warps");
  unsigned parent_rank, parent_size;

  thread_block_tile(unsigned parent_rank, unsigned parent_size) : parent_rank(parent_rank), parent_size(parent_size) {}
  template <class Other> thread_block_tile(thread_block_tile<SIZE, Other> x) : thread_block_tile(x.parent_rank, x.parent_size) {}

  static constexpr unsigned num_threads() { return SIZE; }
  static constexpr unsigned size() { return SIZE; }
  static unsigned thread_rank() { return emu::lane() % SIZE; }
  unsigned meta_group_rank() const { return parent_rank / SIZE; }
  unsigned meta_group_size() const { return (parent_size + SIZE - 1) / SIZE; }
  static unsigned first_lane() { return emu::lane() - thread_rank(); }
  static unsigned mask() { return ~0u >> (32 - SIZE) << first_lane(); }

  static void sync() { __syncwarp(mask()); }
  static unsigned ballot(int vote) { return __ballot_sync(mask(), vote) >> first_lane(); }
  static int any(int vote) { return __any_sync(mask(), vote); }
  static int all(int vote) { return __all_sync(mask(), vote); }

#define SHUFFLE(name)                                                                        \
  template <class T> static T name(T value, int by) {                                        \
    unsigned words[(sizeof value + 3) / 4] = {};                                             \
    __builtin_memcpy(words, &value, sizeof value);                                           \
    for (unsigned& word : words) word = __##name##_sync(mask(), word, by, SIZE);             \
    __builtin_memcpy(&value, words, sizeof value);                                           \
    return value;                                                                            \
  }
  SHUFFLE(shfl) SHUFFLE(shfl_up) SHUFFLE(shfl_down) SHUFFLE(shfl_xor)
#undef SHUFFLE
};

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }
template <class Group> void sync(const Group& group) { group.sync(); }

template <unsigned SIZE, class Parent> thread_block_tile<SIZE, Parent> tiled_partition(const Parent& parent) {
  return {parent.thread_rank(), parent.size()};
}

#define OPERATION(name, result) template <class T> struct name { T operator()(T a, T b) const { return result; } };
OPERATION(plus, a + b) OPERATION(less, b < a ? b : a) OPERATION(greater, a < b ? b : a)
OPERATION(bit_and, a & b) OPERATION(bit_or, a | b) OPERATION(bit_xor, a ^ b)
#undef OPERATION

template <class Tile, class T, class Operation> T reduce(const Tile& tile, T value, Operation combine) {
  for (int by = tile.size() / 2; by; by /= 2) value = combine(value, tile.shfl_xor(value, by));
  return value;
}

template <class Tile, class T, class Operation = plus<T>> T inclusive_scan(const Tile& tile, T value, Operation combine = {}) {
  for (unsigned by = 1; by < tile.size(); by *= 2) {
    const T before = tile.shfl_up(value, by);
    if (tile.thread_rank() >= by) value = combine(value, before);
  }
  return value;
}

template <class Tile, class T, class Operation = plus<T>> T exclusive_scan(const Tile& tile, T value, Operation combine = {}) {
  const T before = tile.shfl_up(inclusive_scan(tile, value, combine), 1);
  return tile.thread_rank() ? before : T{};
}

}  // namespace cooperative_groups
