// The operand policy of 4-bit weights. Each warp unpacks its own rows into registers, from which wgmma can take only its
// first operand. A part is a few wgmmas, and its registers are filled while the tensor cores read the last part's.
#pragma once

template <> struct Operand<FourBit> : SlabTile<NibbleSlab> {
  using SlabTile::SlabTile;
  // Without the registers for two whole parts, the compiler would wait for each wgmma by itself.
  static constexpr int IN_PART = RESIDENT > 1 && SLABS == 2 ? 2 : 4;
  static constexpr int SLICES = 8, LINES = 2, PARTS = SLICES * SLABS / IN_PART, STEPS_IN_128 = 1;
  static constexpr bool USES_REGISTERS = true;

  DEVICE static u64 descriptor(u32) { return 0; }

  // Asks the L2 for the first steps' lines, one for each of 256 threads.
  DEVICE static void warm(const Source& from, int batch, int first, int, u32 step, int k, int line) {
    constexpr int LINES_IN_STEP = BYTES / LINE;
    step += line / LINES_IN_STEP;
    if (step * NibbleSlab::DEPTH < k) prefetch_to_l2(reinterpret_cast<const u8*>(&from.at(batch, first, step)) + line % LINES_IN_STEP * LINE);
  }

  struct Fragment {
    Nibbles nibbles[SLABS][2];
    u32 pairs[IN_PART][4];

    // A warp takes the same rows of each of two stacked weights, as two slabs of accumulators.
    DEVICE void load(const u8* rows, int warp) {
#pragma unroll
      for (int i = 0; i < 2 * SLABS; ++i) {
        const int slab = i % SLABS, half = i / SLABS;
        nibbles[slab][half].load(rows, STACKED == 2 ? warp % 4 * 2 + slab : slab * 4 + warp % 4, half);
      }
    }
    DEVICE void prepare(int part) {
#pragma unroll
      for (int i = 0; i < IN_PART; ++i) {
        const int slab = (IN_PART * part + i) % SLABS, slice = (IN_PART * part + i) / SLABS;
        nibbles[slab][slice / 4].unpack(pairs[i], slice % 4);
        wgmma_claim(pairs[i]);  // or the arithmetic sinks below the fence
      }
    }
    DEVICE void multiply(SlabAccumulators& acc, u64, u64 b, int slab, int slice, bool accumulate) const {
      wgmma<Input>(acc, pairs[(slice * SLABS + slab) % IN_PART], b, accumulate);
    }
  };
};
