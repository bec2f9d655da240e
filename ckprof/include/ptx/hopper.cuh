// Barriers, clusters and TMA of sm_90a.
// Shared memory is addressed by 32-bit offsets.
#pragma once
#include "base.cuh"

DEVICE u32 address_of(const void* in_shared) { return __cvta_generic_to_shared(in_shared); }

// The same pointer, kept in a register. The compiler would else work it out from a slow special
// register in every pass of a loop.
template <class T> DEVICE T* in_register(T* in_shared) {
  return static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(ALL_LANES, address_of(in_shared), 0)));
}

// ---- Programmatic dependent launch: a kernel may start before the one ahead of it has ended

// Comes before any access to global memory.
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// ---- Barriers among some of a block's warps, and among a cluster's blocks

DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

// A barrier in two halves. It orders only what mbarrier_init_fence has published.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// ---- mbarriers: a phase ends when all arrivals are in and all expected bytes have landed

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

// Publishes mbarrier_init to TMA and the cluster.
DEVICE void mbarrier_init_fence() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Arrives at the same barrier of the cluster's block `rank`.
DEVICE void mbarrier_arrive_at(u32 barrier, int rank) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
               "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
               :: "r"(barrier), "r"(rank) : "memory");
}

DEVICE void mbarrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's copy_asyncs have landed.
DEVICE void mbarrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(barrier) : "memory");
}

// Stores to the same address in the cluster's block `rank`, and counts the bytes at its barrier.
DEVICE void store_at(u32 address, int rank, float value, u32 barrier) {
  asm volatile("{ .reg .b32 to, at; mapa.shared::cluster.u32 to, %0, %1; mapa.shared::cluster.u32 at, %3, %1;"
               "  st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %2, [at]; }"
               :: "r"(address), "r"(rank), "f"(value), "r"(barrier) : "memory");
}

DEVICE void store_at(u32 address, int rank, const u32 (&words)[4], u32 barrier) {
  asm volatile("{ .reg .b32 to, at; mapa.shared::cluster.u32 to, %0, %1; mapa.shared::cluster.u32 at, %2, %1;"
               "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [at]; }"
               :: "r"(address), "r"(rank), "r"(barrier), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
DEVICE void mbarrier_wait(u32 barrier, int parity) {
  asm volatile("{ .reg .pred done;"
               "  AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "  @!done bra AGAIN; }"
               :: "r"(barrier), "r"(parity) : "memory");
}

// ---- TMA. Loads fill what lies outside the tensor with zeros; stores drop it,
// except that they complete the 16 bytes in which a row ends.

// True in one lane, the same each time. Unlike a test of the lane's number, it tells the compiler
// that one thread runs what follows, which spares each copy a loop over the warp.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

DEVICE void tma_prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
}

DEVICE void tma_load(u32 to, const TensorMap& map, int3 at, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];"
               :: "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier) : "memory");
}

// Delivers the box to the same address and barrier of each block whose bit is set in `ranks`.
DEVICE void tma_multicast(u32 to, const TensorMap& map, int3 at, u32 barrier, u16 ranks) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
               :: "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(ranks)
               : "memory");
}

// The same for a plain run of bytes, in multiples of 16.
DEVICE void tma_load(u32 to, const void* from, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

DEVICE void tma_multicast(u32 to, const void* from, int bytes, u32 barrier, u16 ranks) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1], %2, [%3], %4;"
               :: "r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(ranks) : "memory");
}

// A whole warp calls it, and one lane stores. Each store is a group of its own.
DEVICE void tma_store(const TensorMap& map, int3 at, u32 from) {
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff;"
               "  @one cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; }"
               "cp.async.bulk.commit_group;"
               :: "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(from) : "memory");
}

// Waits until all but this thread's newest PENDING stores have read their shared memory.
template <int PENDING> DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
}

// Lets TMA and the tensor cores see this thread's writes to shared memory.
DEVICE void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Global memory

DEVICE void prefetch_to_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(at)); }

// ---- Registers

// Stores four 8x8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8.
template <bool TRANSPOSE> DEVICE void store_matrices(u32 row, const u32* r) {
  if constexpr (TRANSPOSE) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(row), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(row), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
  }
}

template <int REGISTERS> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(REGISTERS));
}

template <int REGISTERS> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
}
