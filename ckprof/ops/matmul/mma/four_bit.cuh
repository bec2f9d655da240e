// The operand policy of 4-bit weights, which each warp unpacks into registers one slice ahead of its mma.
#pragma once

template <> struct Operand<FourBit> : SlabTile<NibbleSlab> {
  static constexpr int DEPTH = 1;
  using Held = Nibbles;

  struct Fragment {
    u32 values[4];

    DEVICE void load(Held& nibbles, const u8* tile, int first, int i, int slice) {
      if (slice % 4 == 0) nibbles.load(tile, first / 16 + i, slice / 4);
      nibbles.unpack(values, slice % 4);
    }
    DEVICE void multiply(Accumulator (&acc)[4], const u32 (&b)[2]) const { mma<Input>(acc, values, b); }
  };
};
