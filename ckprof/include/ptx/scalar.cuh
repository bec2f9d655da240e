// One-thread instructions that every supported GPU has.
#pragma once
#include "base.cuh"

// Rounds to nearest even; `low` takes the lower address.
template <class T> DEVICE u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (is_same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T> DEVICE float2 unpack_pair(u32 pair) {
  float2 x;
  if constexpr (is_same<T, f16>) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(x.x), "=f"(x.y) : "r"(pair));
  } else {
    x = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  return x;
}

// Within 2^-11 of tanh.
DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE uint4 load_past_l1(const uint4* from) {
  uint4 x;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from));
  return x;
}

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
