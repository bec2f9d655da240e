// Division by a number that the host knows, in three instructions. `divisor` of plan.py makes one.
#pragma once
#include "base.cuh"

struct Divisor {
  u32 value, multiplier;
  int shift;

  // For dividends under 2^31.
  DEVICE u32 quotient(u32 dividend) const { return (__umulhi(dividend, multiplier) + dividend) >> shift; }
  DEVICE u32 remainder(u32 dividend) const { return dividend - quotient(dividend) * value; }
};
