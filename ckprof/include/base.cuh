// The names that every kernel uses. No toolkit header is needed, which keeps compiles short.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i64 = long long;

// Storage only: arithmetic is in float, through packed.cuh.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct tf32 { u32 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };

// Describes a tensor to TMA. Pass it as a __grid_constant__ parameter.
struct alignas(64) TensorMap { u64 opaque[16]; };

constexpr u32 ALL_LANES = 0xffffffff;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool CONDITION, class Then, class Else> struct Select { using Type = Then; };
template <class Then, class Else> struct Select<false, Then, Else> { using Type = Else; };
template <bool CONDITION, class Then, class Else>
using Either = typename Select<CONDITION, Then, Else>::Type;

template <class T> constexpr bool is_fp8 = is_same<T, e4m3> || is_same<T, e5m2>;
template <class T> constexpr bool is_integer = is_same<T, i8> || is_same<T, int>;
template <class T> using AccumulatorOf = Either<is_integer<T>, int, float>;

__host__ __device__ constexpr int ceil_div(int dividend, int divisor) {
  return (dividend + divisor - 1) / divisor;
}
