// Sorts each row with CUB, whose templates are the parameters to tune.
#include <stdint.h>

#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_store.cuh>

template <int THREADS, int ITEMS, int BITS>
__global__ void __launch_bounds__(THREADS) sort_rows(uint32_t* sorted, const uint32_t* keys) {
  using Sort = cub::BlockRadixSort<uint32_t, THREADS, ITEMS, cub::NullType, BITS>;
  __shared__ typename Sort::TempStorage storage;
  const size_t first = size_t(blockIdx.x) * THREADS * ITEMS;
  uint32_t mine[ITEMS];
  cub::LoadDirectStriped<THREADS>(threadIdx.x, keys + first, mine);
  Sort(storage).SortBlockedToStriped(mine);
  cub::StoreDirectStriped<THREADS>(threadIdx.x, sorted + first, mine);
}
