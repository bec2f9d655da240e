// Asynchronous tensor-core products by a warpgroup of 128 threads: sm_90a.
#pragma once
#include "base.cuh"

// Comes before the first wgmma, and after any other use of its accumulators.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the accumulators above the wait for them.
template <class Accumulator, int COUNT> DEVICE void wgmma_claim(Accumulator (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if constexpr (is_same<Accumulator, int>) asm volatile("" : "+r"(d[i]) :: "memory");
    else asm volatile("" : "+f"(d[i]) :: "memory");
  }
}

// Inline PTX names every register. These list all but the first, for each n.
#define REGISTERS_16(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define REGISTERS_32(X) REGISTERS_16(X) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define REGISTERS_48(X) REGISTERS_32(X) X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23)
#define REGISTERS_64(X) REGISTERS_48(X) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)
#define REGISTERS_80(X) REGISTERS_64(X) X(32) X(33) X(34) X(35) X(36) X(37) X(38) X(39)
#define REGISTERS_96(X) REGISTERS_80(X) X(40) X(41) X(42) X(43) X(44) X(45) X(46) X(47)
#define REGISTERS_112(X) REGISTERS_96(X) X(48) X(49) X(50) X(51) X(52) X(53) X(54) X(55)
#define REGISTERS_128(X) REGISTERS_112(X) X(56) X(57) X(58) X(59) X(60) X(61) X(62) X(63)
#define REGISTERS_144(X) REGISTERS_128(X) X(64) X(65) X(66) X(67) X(68) X(69) X(70) X(71)
#define REGISTERS_160(X) REGISTERS_144(X) X(72) X(73) X(74) X(75) X(76) X(77) X(78) X(79)
#define REGISTERS_192(X) REGISTERS_160(X) X(80) X(81) X(82) X(83) X(84) X(85) X(86) X(87) X(88) X(89) X(90) \
  X(91) X(92) X(93) X(94) X(95)
#define REGISTERS_208(X) REGISTERS_192(X) X(96) X(97) X(98) X(99) X(100) X(101) X(102) X(103)
#define REGISTERS_256(X) REGISTERS_208(X) X(104) X(105) X(106) X(107) X(108) X(109) X(110) X(111) X(112) \
  X(113) X(114) X(115) X(116) X(117) X(118) X(119) X(120) X(121) X(122) X(123) X(124) X(125) X(126) X(127)
#define PLACEHOLDER(i) ", %" #i
#define OPERAND_f(i) , "+f"(d[i])
#define OPERAND_r(i) , "+r"(d[i])

#define WGMMA(n, sparse, k_and_types, class, operands, flag, options)                         \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;"                              \
               "  wgmma.mma_async" sparse ".sync.aligned.m64n" #n k_and_types                 \
               " {%0" REGISTERS_##n(PLACEHOLDER) "}, " operands ", add" options "; }"         \
               : "+" #class(d[0]) REGISTERS_##n(OPERAND_##class)                              \
               : "l"(a), "l"(b), "r"(metadata), "r"(int(accumulate)), "n"(int(!K_MAJOR_A)),   \
                 "n"(int(!K_MAJOR_B)))

#define WGMMA_TYPES(n, sparse, k16, k8, operands, flag, transposes)                           \
  if constexpr (is_same<T, f16>)                                                              \
    WGMMA(n, sparse, k16 ".f32.f16.f16", f, operands, flag, ", 1, 1" transposes);             \
  if constexpr (is_same<T, bf16>)                                                             \
    WGMMA(n, sparse, k16 ".f32.bf16.bf16", f, operands, flag, ", 1, 1" transposes);           \
  if constexpr (is_same<T, e4m3>)                                                             \
    WGMMA(n, sparse, k8 ".f32.e4m3.e4m3", f, operands, flag, ", 1, 1");                       \
  if constexpr (is_same<T, e5m2>)                                                             \
    WGMMA(n, sparse, k8 ".f32.e5m2.e5m2", f, operands, flag, ", 1, 1");                       \
  if constexpr (is_same<T, i8>) WGMMA(n, sparse, k8 ".s32.s8.s8", r, operands, flag, "");

// The arguments after n number the operands that follow the n / 2 accumulators.
#define WGMMA_FOR(n, descriptors, metadata, flag, transposes)                                 \
  if constexpr (COUNT == n / 2 && IS_SPARSE) {                                                \
    WGMMA_TYPES(n, ".sp", "k32", "k64", descriptors metadata ", 0", flag, transposes)         \
  } else if constexpr (COUNT == n / 2) {                                                      \
    WGMMA_TYPES(n, "", "k16", "k32", descriptors, flag, transposes)                           \
    if constexpr (is_same<T, tf32>) WGMMA(n, "", "k8.f32.tf32.tf32", f, descriptors, flag, ", 1, 1"); \
  }

// Starts d (64 x 2 COUNT) = a (64 x 32 bytes) * b (32 bytes x 2 COUNT), plus d if `accumulate`.
// a and b are descriptors of shared memory. Only 16-bit operands may be other than k-major.
// A sparse a holds the two of every four that `metadata` places, and b is twice as deep.
template <class T, bool K_MAJOR_A, bool K_MAJOR_B, bool IS_SPARSE, int COUNT>
DEVICE void wgmma(AccumulatorOf<T> (&d)[COUNT], u64 a, u64 b, u32 metadata, bool accumulate) {
  static_assert((COUNT % 8 == 0 && COUNT <= 80) || COUNT == 96 || COUNT == 104 || COUNT == 128,
                "this n is not listed");
  WGMMA_FOR(16, "%8, %9", ", %10", "%11", ", %12, %13")
  WGMMA_FOR(32, "%16, %17", ", %18", "%19", ", %20, %21")
  WGMMA_FOR(48, "%24, %25", ", %26", "%27", ", %28, %29")
  WGMMA_FOR(64, "%32, %33", ", %34", "%35", ", %36, %37")
  WGMMA_FOR(80, "%40, %41", ", %42", "%43", ", %44, %45")
  WGMMA_FOR(96, "%48, %49", ", %50", "%51", ", %52, %53")
  WGMMA_FOR(112, "%56, %57", ", %58", "%59", ", %60, %61")
  WGMMA_FOR(128, "%64, %65", ", %66", "%67", ", %68, %69")
  WGMMA_FOR(144, "%72, %73", ", %74", "%75", ", %76, %77")
  WGMMA_FOR(160, "%80, %81", ", %82", "%83", ", %84, %85")
  WGMMA_FOR(192, "%96, %97", ", %98", "%99", ", %100, %101")
  WGMMA_FOR(208, "%104, %105", ", %106", "%107", ", %108, %109")
  WGMMA_FOR(256, "%128, %129", ", %130", "%131", ", %132, %133")
}

#undef PLACEHOLDER
