// Host twins of the header with this name.
#pragma once
#include "base.cuh"

DEVICE u32 address_of(const void* in_shared) { return emu::shared_address(in_shared); }

template <class T> DEVICE T* in_register(T* in_shared) { return in_shared; }

DEVICE void pdl_wait() {}
DEVICE void pdl_launch_dependents() {}

DEVICE void named_barrier_sync(int id, int threads) { emu::barrier(id, threads, true); }
DEVICE void named_barrier_arrive(int id, int threads) { emu::barrier(id, threads, false); }
DEVICE void cluster_arrive() {}
DEVICE void cluster_wait() { emu::cluster_barrier(); }
using emu::store_at;
DEVICE void store_at(u32 address, int rank, const u32 (&words)[4], u32 barrier) {
  for (int i = 0; i < 4; ++i) store_at(address + 4 * i, rank, __uint_as_float(words[i]), barrier);
}

using emu::mbarrier_init, emu::mbarrier_wait;
DEVICE void mbarrier_init_fence() {}
DEVICE void mbarrier_arrive(u32 barrier) { emu::mbarrier_arrive(barrier, -1, 0); }
DEVICE void mbarrier_arrive_at(u32 barrier, int rank) { emu::mbarrier_arrive(barrier, rank, 0); }
DEVICE void mbarrier_arrive_expecting(u32 barrier, int bytes) {
  emu::mbarrier_arrive(barrier, -1, bytes);
}
DEVICE void mbarrier_arrive_after_copies(u32 barrier) {
  emu::copy_async_commit();
  emu::copy_async_wait(0);
  mbarrier_arrive(barrier);
}

DEVICE bool elect_one() { return emu::lane() == 0; }
DEVICE void tma_prefetch(const TensorMap&) {}
DEVICE void tma_load(u32 to, const TensorMap& map, int3 at, u32 barrier) {
  emu::tma_load(to, &map, at, barrier, 0);
}
DEVICE void tma_multicast(u32 to, const TensorMap& map, int3 at, u32 barrier, u16 ranks) {
  emu::tma_load(to, &map, at, barrier, ranks);
}
DEVICE void tma_load(u32 to, const void* from, int bytes, u32 barrier) {
  emu::tma_load(to, from, bytes, barrier, 0);
}
DEVICE void tma_multicast(u32 to, const void* from, int bytes, u32 barrier, u16 ranks) {
  emu::tma_load(to, from, bytes, barrier, ranks);
}
DEVICE void tma_store(const TensorMap& map, int3 at, u32 from) {
  if (elect_one()) emu::tma_store(&map, at, from);
}
template <int PENDING> DEVICE void tma_store_wait() { emu::tma_store_wait(PENDING); }
using emu::async_proxy_fence;

DEVICE void prefetch_to_l2(const void*) {}

template <bool TRANSPOSE> DEVICE void store_matrices(u32 row, const u32* r) {
  emu::store_matrices(row, {r[0], r[1], r[2], r[3]}, TRANSPOSE);
}
template <int REGISTERS> DEVICE void shrink_registers() {}
template <int REGISTERS> DEVICE void grow_registers() {}
