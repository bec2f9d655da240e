// Lets the parts of a split k meet in a workspace. No block ever waits for another that may not be running.
#pragma once
#include "ptx/scalar.cuh"

// Counts the parts that have arrived. A word without the mark counts as zero, so the workspace needs
// no clearing, and the last to arrive leaves zero for the next launch.
struct Arrivals {
  static constexpr u64 MARK = 0xff9c5a3dff8b7100;  // two signalling NaNs, which no float sum is
  u64 word;

  // For one lane. It counts this part only if that makes it the last.
  DEVICE bool are_the_others_in(u32 parts) { return compare_and_swap(&word, MARK + parts - 1, MARK) == MARK + parts - 1; }

  DEVICE bool arrive_is_last(u32 parts) {
    for (u64 seen = MARK;;) {
      const u32 count = (seen - MARK < parts ? seen - MARK : 0) + 1;
      const u64 found = compare_and_swap(&word, seen, count == parts ? MARK : MARK + count);
      if (found == seen) return count == parts;
      seen = found;
    }
  }
};

// Has one lane ask, after all that the warp has written, and gives every lane the answer.
template <class Question> DEVICE bool for_the_warp(Question ask) {
  __syncwarp();
  const bool answer = __any_sync(ALL_LANES, threadIdx.x % 32 == 0 && ask());
  __syncwarp();
  return answer;
}
