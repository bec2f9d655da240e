// Asynchronous copies and warp-wide tensor-core products. sm_75 lacks the former, and copies at once.
// Shared memory is addressed by 32-bit offsets, from __cvta_generic_to_shared.
#pragma once
#include "base.cuh"

#if __CUDA_ARCH__ == 750
template <int BYTES> DEVICE void copy_async(u32 to, const void* from, int valid = BYTES) {
  struct alignas(BYTES) Chunk { u32 words[BYTES / 4]; } chunk = {};
  if (valid == BYTES) {
    chunk = *static_cast<const Chunk*>(from);
  } else {
#pragma unroll
    for (int i = 0; i < BYTES; ++i) {
      if (i < valid) chunk.words[i / 4] |= u32(static_cast<const u8*>(from)[i]) << i % 4 * 8;
    }
  }
  *static_cast<Chunk*>(__cvta_shared_to_generic(to)) = chunk;
}
DEVICE void copy_async_once(u32 to, const void* from, int valid) { copy_async<16>(to, from, valid); }
DEVICE void copy_async_commit() {}
template <int PENDING> DEVICE void copy_async_wait() {}
#else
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

template <int BYTES> DEVICE void copy_async(u32 to, const void* from) {
  static_assert(BYTES == 16);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" :: "r"(to), "l"(from) : "memory");
}

// The same for 16 bytes that nothing reads again, so the L2 evicts them first.
DEVICE void copy_async_once(u32 to, const void* from, int valid) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
               :: "r"(to), "l"(from), "r"(valid), "l"(policy) : "memory");
}

DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest PENDING groups of this thread.
template <int PENDING> DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}
#endif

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

// Each type's mma: its k, its k when sparse, its name, and the name and register class of its accumulators.
#define FOR_EACH_MMA(X)                                              \
  if constexpr (is_same<T, f16>) X(16, 32, "f16", "f32", "+f");      \
  if constexpr (is_same<T, bf16>) X(16, 32, "bf16", "f32", "+f");    \
  if constexpr (is_same<T, tf32>) X(8, 16, "tf32", "f32", "+f");     \
  if constexpr (is_same<T, e4m3>) X(32, 64, "e4m3", "f32", "+f");    \
  if constexpr (is_same<T, e5m2>) X(32, 64, "e5m2", "f32", "+f");    \
  if constexpr (is_same<T, i8>) X(32, 64, "s8", "s32", "+r");
#define MMA(name, k, type, sum, operands)                                                       \
  name ".sync.aligned.m16n8k" #k ".row.col." sum "." type "." type "." sum " {%0, %1, %2, %3}," \
       " {%4, %5, %6, %7}, " operands ";"

// d (16x8) += a (16 x 32 bytes) * b (32 bytes x 8). fp8 needs sm_89.
template <class T> DEVICE void mma(AccumulatorOf<T> (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#if __CUDA_ARCH__ == 750  // its instructions are half as deep, and for int8 half as high too
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (is_same<T, f16>) {
      asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                   : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
    } else {
      static_assert(is_same<T, i8>);
#pragma unroll
      for (int rows = 0; rows < 2; ++rows) {
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+r"(d[2 * rows]), "+r"(d[2 * rows + 1]) : "r"(a[2 * half + rows]), "r"(b[half]));
      }
    }
  }
#else
#define DENSE(k, sparse_k, type, sum, class)                                   \
  asm volatile(MMA("mma", k, type, sum, "{%8, %9}, {%0, %1, %2, %3}")          \
               : class(d[0]), class(d[1]), class(d[2]), class(d[3])            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  FOR_EACH_MMA(DENSE)
#undef DENSE
#endif
}

// The same, twice as deep: a holds the two of every four that `metadata` places.
template <class T>
DEVICE void mma(AccumulatorOf<T> (&d)[4], const u32 (&a)[4], const u32 (&b)[4], u32 metadata) {
#define ORDERED(k, sparse_k, type, sum, class)                                              \
  asm volatile(MMA("mma.sp::ordered_metadata", sparse_k, type, sum,                         \
                   "{%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0")                          \
               : class(d[0]), class(d[1]), class(d[2]), class(d[3])                         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), \
                 "r"(b[3]), "r"(metadata))
  FOR_EACH_MMA(ORDERED)
#undef ORDERED
}

#undef FOR_EACH_MMA
#undef MMA
