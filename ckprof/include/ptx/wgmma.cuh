// Asynchronous tensor-core products by a warpgroup of 128 threads: sm_90a.
#pragma once
#include "base.cuh"

// Comes before the first wgmma, and after any other use of its accumulators.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across the wait or the fence that orders it.
template <class Accumulator, int COUNT> DEVICE void wgmma_claim(Accumulator (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if constexpr (!is_same<Accumulator, float>) asm volatile("" : "+r"(d[i]) :: "memory");
    else asm volatile("" : "+f"(d[i]) :: "memory");
  }
}

// Inline PTX names every register. The accumulators are operands 6 and up, and these list all but
// the first, for each n.
#define REGISTERS_8(X) X(7) X(8) X(9)
#define REGISTERS_16(X) REGISTERS_8(X) X(10) X(11) X(12) X(13)
#define REGISTERS_24(X) REGISTERS_16(X) X(14) X(15) X(16) X(17)
#define REGISTERS_32(X) REGISTERS_24(X) X(18) X(19) X(20) X(21)
#define REGISTERS_40(X) REGISTERS_32(X) X(22) X(23) X(24) X(25)
#define REGISTERS_48(X) REGISTERS_40(X) X(26) X(27) X(28) X(29)
#define REGISTERS_56(X) REGISTERS_48(X) X(30) X(31) X(32) X(33)
#define REGISTERS_64(X) REGISTERS_56(X) X(34) X(35) X(36) X(37)
#define REGISTERS_72(X) REGISTERS_64(X) X(38) X(39) X(40) X(41)
#define REGISTERS_80(X) REGISTERS_72(X) X(42) X(43) X(44) X(45)
#define REGISTERS_88(X) REGISTERS_80(X) X(46) X(47) X(48) X(49)
#define REGISTERS_96(X) REGISTERS_88(X) X(50) X(51) X(52) X(53)
#define REGISTERS_104(X) REGISTERS_96(X) X(54) X(55) X(56) X(57)
#define REGISTERS_112(X) REGISTERS_104(X) X(58) X(59) X(60) X(61)
#define REGISTERS_120(X) REGISTERS_112(X) X(62) X(63) X(64) X(65)
#define REGISTERS_128(X) REGISTERS_120(X) X(66) X(67) X(68) X(69)
#define REGISTERS_136(X) REGISTERS_128(X) X(70) X(71) X(72) X(73)
#define REGISTERS_144(X) REGISTERS_136(X) X(74) X(75) X(76) X(77)
#define REGISTERS_152(X) REGISTERS_144(X) X(78) X(79) X(80) X(81)
#define REGISTERS_160(X) REGISTERS_152(X) X(82) X(83) X(84) X(85)
#define REGISTERS_168(X) REGISTERS_160(X) X(86) X(87) X(88) X(89)
#define REGISTERS_176(X) REGISTERS_168(X) X(90) X(91) X(92) X(93)
#define REGISTERS_184(X) REGISTERS_176(X) X(94) X(95) X(96) X(97)
#define REGISTERS_192(X) REGISTERS_184(X) X(98) X(99) X(100) X(101)
#define REGISTERS_200(X) REGISTERS_192(X) X(102) X(103) X(104) X(105)
#define REGISTERS_208(X) REGISTERS_200(X) X(106) X(107) X(108) X(109)
#define REGISTERS_216(X) REGISTERS_208(X) X(110) X(111) X(112) X(113)
#define REGISTERS_224(X) REGISTERS_216(X) X(114) X(115) X(116) X(117)
#define REGISTERS_232(X) REGISTERS_224(X) X(118) X(119) X(120) X(121)
#define REGISTERS_240(X) REGISTERS_232(X) X(122) X(123) X(124) X(125)
#define REGISTERS_248(X) REGISTERS_240(X) X(126) X(127) X(128) X(129)
#define REGISTERS_256(X) REGISTERS_248(X) X(130) X(131) X(132) X(133)
#define PLACEHOLDER(i) ", %" #i
#define OPERAND_f(i) , "+f"(d[i - 6])
#define OPERAND_r(i) , "+r"(d[i - 6])

// The inputs count as outputs too, so that their numbers do not depend on n.
#define WGMMA_OF(n, sparse, k_and_types, class, metadata_operands, options)                          \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %3, 0;"                                           \
               "  wgmma.mma_async" sparse ".sync.aligned.m64n" #n k_and_types                        \
               " {%6" REGISTERS_##n(PLACEHOLDER) "}, %0, %1" metadata_operands ", add" options "; }" \
               : "+l"(a), "+l"(b), "+r"(metadata), "+r"(accumulate), "=r"(unused[0]), "=r"(unused[1]),    \
                 "+" #class(d[0]) REGISTERS_##n(OPERAND_##class))

#define WGMMA(n, k, sparse_k, types, class, options)                                  \
  if constexpr (IS_SPARSE) WGMMA_OF(n, ".sp", sparse_k types, class, ", %2, 0", options); \
  else WGMMA_OF(n, "", k types, class, "", options);

#define WGMMA_16_BITS(types)                                                                          \
  if constexpr (K_MAJOR_A && K_MAJOR_B) { WGMMA(TILE_N, "k16", "k32", types, f, ", 1, 1, 0, 0") }     \
  if constexpr (K_MAJOR_A && !K_MAJOR_B) { WGMMA(TILE_N, "k16", "k32", types, f, ", 1, 1, 0, 1") }    \
  if constexpr (!K_MAJOR_A && K_MAJOR_B) { WGMMA(TILE_N, "k16", "k32", types, f, ", 1, 1, 1, 0") }    \
  if constexpr (!K_MAJOR_A && !K_MAJOR_B) { WGMMA(TILE_N, "k16", "k32", types, f, ", 1, 1, 1, 1") }

// Starts d (64 x TILE_N) = a (64 x 32 bytes) * b (32 bytes x TILE_N), plus d if `accumulate`.
// a and b are descriptors of shared memory. Only 16-bit operands may be other than k-major.
// A sparse a holds the two of every four that `metadata` places, and b is twice as deep.
template <class T, bool K_MAJOR_A, bool K_MAJOR_B, bool IS_SPARSE>
DEVICE void wgmma(AccumulatorOf<T> (&d)[TILE_N / 2], u64 a, u64 b, u32 metadata, int accumulate) {
  u32 unused[2];
  if constexpr (is_same<T, f16>) { WGMMA_16_BITS(".f32.f16.f16") }
  if constexpr (is_same<T, bf16>) { WGMMA_16_BITS(".f32.bf16.bf16") }
  if constexpr (is_same<T, tf32>) { WGMMA(TILE_N, "k8", "k16", ".f32.tf32.tf32", f, ", 1, 1") }
  if constexpr (is_same<T, e4m3>) { WGMMA(TILE_N, "k32", "k64", ".f32.e4m3.e4m3", f, ", 1, 1") }
  if constexpr (is_same<T, e5m2>) { WGMMA(TILE_N, "k32", "k64", ".f32.e5m2.e5m2", f, ", 1, 1") }
  if constexpr (is_same<T, i8>) { WGMMA(TILE_N, "k32", "k64", ".s32.s8.s8", r, "") }
}

#define WGMMA_FROM_REGISTERS(n, types)                             \
  if constexpr (K_MAJOR_B) WGMMA_FROM_REGISTERS_OF(n, types, "0"); \
  else WGMMA_FROM_REGISTERS_OF(n, types, "1");
#define WGMMA_FROM_REGISTERS_OF(n, types, transposed)                                                 \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %5, 0;"                                            \
               "  wgmma.mma_async.sync.aligned.m64n" #n "k16" types                                   \
               " {%6" REGISTERS_##n(PLACEHOLDER) "}, {%0, %1, %2, %3}, %4, add, 1, 1, " transposed "; }" \
               : "+r"(own[0]), "+r"(own[1]), "+r"(own[2]), "+r"(own[3]), "+l"(b), "+r"(accumulate),   \
                 "+f"(d[0]) REGISTERS_##n(OPERAND_f))

#ifndef SECOND_N  // the width of the products below, in a kernel where it differs
#define SECOND_N TILE_N
#endif

// The same for 16-bit types, with each warp's 16 rows of a in registers as mma takes them.
template <class T, bool K_MAJOR_B = true>
DEVICE void wgmma(AccumulatorOf<T> (&d)[SECOND_N / 2], const u32 (&a)[4], u64 b, int accumulate) {
  u32 own[4] = {a[0], a[1], a[2], a[3]};
  if constexpr (is_same<T, f16>) { WGMMA_FROM_REGISTERS(SECOND_N, ".f32.f16.f16") }
  if constexpr (is_same<T, bf16>) { WGMMA_FROM_REGISTERS(SECOND_N, ".f32.bf16.bf16") }
}

#undef PLACEHOLDER
