// Asynchronous copies and warp-wide tensor-core products: sm_80 and later.
// Shared memory is addressed by 32-bit offsets, from __cvta_generic_to_shared.
#pragma once
#include "base.cuh"

// Starts a copy of `valid` bytes, and fills the rest of BYTES with zeros.
template <int BYTES> DEVICE void copy_async(u32 to, const void* from, int valid) {
  if constexpr (BYTES == 16) {  // only this size may bypass the L1
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(from), "r"(valid) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(to), "l"(from), "n"(BYTES), "r"(valid) : "memory");
  }
}

DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest PENDING groups of this thread.
template <int PENDING> DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Loads four 8x8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8.
template <bool TRANSPOSE> DEVICE void load_matrices(u32 (&r)[4], u32 row) {
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory");
  }
}

// d (16x8) += a (16 x 32 bytes) * b (32 bytes x 8).
template <class T> DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(shape, type)                                                                 \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, f16>) MMA("m16n8k16", "f16");
  if constexpr (is_same<T, bf16>) MMA("m16n8k16", "bf16");
  if constexpr (is_same<T, tf32>) MMA("m16n8k8", "tf32");
#undef MMA
}
