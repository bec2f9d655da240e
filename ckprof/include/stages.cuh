// A ring of buffers in shared memory, between the thread that fetches through TMA and the warps that multiply.
#pragma once
#include "ptx/hopper.cuh"

constexpr int LINE = 128;  // bytes in a row of a buffer: the width of the swizzle

// A place in a ring, and the parity of the laps before it.
template <int DEPTH> struct RingPlace {
  int stage = 0, parity = 0;

  DEVICE void next() {
    if (++stage == DEPTH) {
      stage = 0;
      parity ^= 1;
    }
  }
  DEVICE void skip(u32 steps) {
    parity ^= (stage + steps) / DEPTH % 2;
    stage = (stage + steps) % DEPTH;
  }
};

// The barriers that say when each buffer has been filled, and when it has been read.
template <int DEPTH> struct Ring {
  u64 filled[DEPTH], emptied[DEPTH];

  DEVICE u32 full(int stage) const { return address_of(&filled[stage]); }
  DEVICE u32 empty(int stage) const { return address_of(&emptied[stage]); }

  DEVICE void init(int writers, int readers) const {
#pragma unroll
    for (int stage = 0; stage < DEPTH; ++stage) {
      mbarrier_init(full(stage), writers);
      mbarrier_init(empty(stage), readers);
    }
  }

  DEVICE void await_full(RingPlace<DEPTH> place) const { mbarrier_wait(full(place.stage), place.parity); }
  DEVICE void await_empty(RingPlace<DEPTH> place) const { mbarrier_wait(empty(place.stage), place.parity ^ 1); }
};

// Describes a buffer to wgmma, in units of 16 bytes: its address, the step between panels that are one LINE wide, and the
// step between groups of eight rows. The top bits select the swizzle. A k-major operand is a single panel.
DEVICE u64 operand_descriptor(u32 buffer, u64 panel_bytes = 16) {
  return (buffer & 0x3ffff) / 16 | panel_bytes / 16 << 16 | u64(8 * LINE / 16) << 32 | 1ull << 62;
}
