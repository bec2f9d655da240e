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

// Inline PTX names every register. The accumulators are operands 4 and up, and these list all but
// the first, for each n.
#define REGISTERS_8(X) X(5) X(6) X(7)
#define REGISTERS_16(X) REGISTERS_8(X) X(8) X(9) X(10) X(11)
#define REGISTERS_24(X) REGISTERS_16(X) X(12) X(13) X(14) X(15)
#define REGISTERS_32(X) REGISTERS_24(X) X(16) X(17) X(18) X(19)
#define REGISTERS_40(X) REGISTERS_32(X) X(20) X(21) X(22) X(23)
#define REGISTERS_48(X) REGISTERS_40(X) X(24) X(25) X(26) X(27)
#define REGISTERS_56(X) REGISTERS_48(X) X(28) X(29) X(30) X(31)
#define REGISTERS_64(X) REGISTERS_56(X) X(32) X(33) X(34) X(35)
#define REGISTERS_72(X) REGISTERS_64(X) X(36) X(37) X(38) X(39)
#define REGISTERS_80(X) REGISTERS_72(X) X(40) X(41) X(42) X(43)
#define REGISTERS_88(X) REGISTERS_80(X) X(44) X(45) X(46) X(47)
#define REGISTERS_96(X) REGISTERS_88(X) X(48) X(49) X(50) X(51)
#define REGISTERS_104(X) REGISTERS_96(X) X(52) X(53) X(54) X(55)
#define REGISTERS_112(X) REGISTERS_104(X) X(56) X(57) X(58) X(59)
#define REGISTERS_120(X) REGISTERS_112(X) X(60) X(61) X(62) X(63)
#define REGISTERS_128(X) REGISTERS_120(X) X(64) X(65) X(66) X(67)
#define REGISTERS_136(X) REGISTERS_128(X) X(68) X(69) X(70) X(71)
#define REGISTERS_144(X) REGISTERS_136(X) X(72) X(73) X(74) X(75)
#define REGISTERS_152(X) REGISTERS_144(X) X(76) X(77) X(78) X(79)
#define REGISTERS_160(X) REGISTERS_152(X) X(80) X(81) X(82) X(83)
#define REGISTERS_168(X) REGISTERS_160(X) X(84) X(85) X(86) X(87)
#define REGISTERS_176(X) REGISTERS_168(X) X(88) X(89) X(90) X(91)
#define REGISTERS_184(X) REGISTERS_176(X) X(92) X(93) X(94) X(95)
#define REGISTERS_192(X) REGISTERS_184(X) X(96) X(97) X(98) X(99)
#define REGISTERS_200(X) REGISTERS_192(X) X(100) X(101) X(102) X(103)
#define REGISTERS_208(X) REGISTERS_200(X) X(104) X(105) X(106) X(107)
#define REGISTERS_216(X) REGISTERS_208(X) X(108) X(109) X(110) X(111)
#define REGISTERS_224(X) REGISTERS_216(X) X(112) X(113) X(114) X(115)
#define REGISTERS_232(X) REGISTERS_224(X) X(116) X(117) X(118) X(119)
#define REGISTERS_240(X) REGISTERS_232(X) X(120) X(121) X(122) X(123)
#define REGISTERS_248(X) REGISTERS_240(X) X(124) X(125) X(126) X(127)
#define REGISTERS_256(X) REGISTERS_248(X) X(128) X(129) X(130) X(131)
#define PLACEHOLDER(i) ", %" #i
#define OPERAND_f(i) , "+f"(d[i - 4])
#define OPERAND_r(i) , "+r"(d[i - 4])

// The inputs count as outputs too, so that their numbers do not depend on n.
#define WGMMA_OF(n, sparse, k_and_types, class, metadata_operands, options)                          \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %3, 0;"                                           \
               "  wgmma.mma_async" sparse ".sync.aligned.m64n" #n k_and_types                        \
               " {%4" REGISTERS_##n(PLACEHOLDER) "}, %0, %1" metadata_operands ", add" options "; }" \
               : "+l"(a), "+l"(b), "+r"(metadata), "+r"(accumulate), "+" #class(d[0]) REGISTERS_##n(OPERAND_##class))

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
  if constexpr (is_same<T, f16>) { WGMMA_16_BITS(".f32.f16.f16") }
  if constexpr (is_same<T, bf16>) { WGMMA_16_BITS(".f32.bf16.bf16") }
  if constexpr (is_same<T, tf32>) { WGMMA(TILE_N, "k8", "k16", ".f32.tf32.tf32", f, ", 1, 1") }
  if constexpr (is_same<T, e4m3>) { WGMMA(TILE_N, "k32", "k64", ".f32.e4m3.e4m3", f, ", 1, 1") }
  if constexpr (is_same<T, e5m2>) { WGMMA(TILE_N, "k32", "k64", ".f32.e5m2.e5m2", f, ", 1, 1") }
  if constexpr (is_same<T, i8>) { WGMMA(TILE_N, "k32", "k64", ".s32.s8.s8", r, "") }
}

#define WGMMA_FROM_REGISTERS(n, types) WGMMA_FROM_REGISTERS_OF(n, types)
#define WGMMA_FROM_REGISTERS_OF(n, types)                                                             \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %3, 0; .reg .b32 a0, a1, a2, a3;"                  \
               "  mov.b64 {a0, a1}, %0; mov.b64 {a2, a3}, %2;"                                        \
               "  wgmma.mma_async.sync.aligned.m64n" #n "k16" types                                   \
               " {%4" REGISTERS_##n(PLACEHOLDER) "}, {a0, a1, a2, a3}, %1, add, 1, 1, 0; }"           \
               : "+l"(low), "+l"(b), "+l"(high), "+r"(accumulate), "+f"(d[0]) REGISTERS_##n(OPERAND_f))

// The same for 16-bit types, with each warp's 16 rows of a in registers as mma takes them. b is k-major.
template <class T> DEVICE void wgmma(AccumulatorOf<T> (&d)[TILE_N / 2], const u32 (&a)[4], u64 b, int accumulate) {
  u64 low, high;
  asm("mov.b64 %0, {%2, %3}; mov.b64 %1, {%4, %5};" : "=l"(low), "=l"(high) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  if constexpr (is_same<T, f16>) WGMMA_FROM_REGISTERS(TILE_N, ".f32.f16.f16");
  if constexpr (is_same<T, bf16>) WGMMA_FROM_REGISTERS(TILE_N, ".f32.bf16.bf16");
}

#undef PLACEHOLDER
