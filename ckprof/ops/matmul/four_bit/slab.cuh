// 4-bit weights in the form that both families read, whatever the checkpoint's packing. repack.cu makes it.
//
// They are cut into slabs of 64 rows by 128 terms. A slab is contiguous and has its own scales, so it reaches shared
// memory by a plain copy. Each lane finds its own nibbles in 16 adjacent bytes, placed so that a shift and a mask
// leave a pair of them where a register of two 16-bit floats needs them. These macros describe it:
//   IS_MXFP4     the nibbles are e2m1 floats, with a byte for a scale
//   GROUP_SIZE   the terms of a slab that share a scale
//   HAS_ZEROS    each scale has a zero point, which is else 8
//   IS_INT4PACK  a lane's words and scales are as PyTorch packs them: those of its one row, and then of its other
// A gated GEMM's two weights are stacked: 16 rows of the gate, then the same rows of the other, and so on.
#pragma once
#include "../compressed.cuh"

// A fragment is 16 rows, of which a lane has two, 8 apart. A slice is 16 terms, and a half 64.
struct NibbleSlab {
  static constexpr int DEPTH = 128, GROUPS = DEPTH / GROUP_SIZE;

  Packed<u32, 4> words[2][4][32];  // by half, fragment and lane; a word is a slice
#if IS_MXFP4
  u32 scales[2][32];  // by half and pair of rows: a byte for each row, for each of two groups
#else
  u32 scales[GROUPS][32];  // by group and pair of rows
#endif
#if HAS_ZEROS
  Either<IS_INT4PACK, u32, u16> zeros[GROUPS][32];
#endif
};

// An e2m1 whose three low bits start here in a 16-bit float is right but for a power of two, even where it is subnormal.
constexpr int E2M1_PLACE = is_same<Input, f16> ? 9 : 6;

// Where the `pair`-th register of a slice has its e2m1 bits in each half of a word. Two pairs move in one piece.
DEVICE constexpr int magnitude_place(int pair) { return (E2M1_PLACE + 12 - 3 * pair) % 12; }
DEVICE constexpr int sign_place(int pair) { return pair ? 11 + pair : 15; }

// Returns a nibble's bits in the low half of its word.
DEVICE u32 placed(u32 nibble, int pair) {
  return IS_MXFP4 ? nibble % 8 << magnitude_place(pair) | nibble / 8 << sign_place(pair) : nibble << 4 * pair;
}

// What one lane holds of one half of one fragment.
struct Nibbles {
  static constexpr int GROUPS = IS_MXFP4 ? 1 : ceil_div(64, GROUP_SIZE);
  Packed<u32, 4> words;
  u32 scales[GROUPS], zeros[GROUPS];

  DEVICE void load(const u8* slabs, int fragment, int half) {
    const NibbleSlab& slab = reinterpret_cast<const NibbleSlab*>(slabs)[fragment / 4];
    const int lane = threadIdx.x % 32, rows = fragment % 4 * 8 + lane / 4;
    words = slab.words[half][fragment % 4][lane];
#pragma unroll
    for (int i = 0; i < GROUPS; ++i) {
      const int group = IS_MXFP4 ? half : half * 64 / GROUP_SIZE + i;
      scales[i] = slab.scales[group][rows];
#if HAS_ZEROS
      zeros[i] = slab.zeros[group][rows];
#else
      zeros[i] = 0x0808;
#endif
    }
  }

  // Reads PyTorch's own tensors, where a row past the end repeats the last eight. `scales` and `zeros` each get one row's scale and offset.
  template <class Checkpoint> DEVICE void load(const Checkpoint& from, int first_row, int step, int half) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const i64 eight = min(first_row + 8 * i, from.n - 8) / 8;
      const auto two = reinterpret_cast<const Packed<u32, 2>*>(from.values)[((eight * (from.k / 128) + step) * 32 + lane) * 2 + half];
      words.words[2 * i] = two.words[0];
      words.words[2 * i + 1] = two.words[1];
#pragma unroll
      for (int j = 0; j < GROUPS; ++j) {
        const i64 group = step * NibbleSlab::GROUPS + half * 64 / GROUP_SIZE + j;
        (i ? zeros : scales)[j] = reinterpret_cast<const u32*>(from.scales)[group * from.n + 8 * eight + lane / 4];
      }
    }
  }

  // Makes one of its four slices an operand of the tensor cores. Each weight is rounded at most once.
  DEVICE void unpack(u32 (&pairs)[4], int slice) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = IS_MXFP4 ? from_e2m1(slice, i) : from_int4(slice, i);
  }

  // A nibble in the low bits of 1024, or of 128 in bf16, adds its value to that number.
  DEVICE u32 from_int4(int slice, int pair) const {
    constexpr u32 OFFSETS = is_same<Input, f16> ? 0x64006400 : 0x43004300;
    const int group = slice * 16 / GROUP_SIZE % GROUPS, row = pair % 2;
    if constexpr (IS_INT4PACK) {
      const u32 values = masked_or<0x000f000f, OFFSETS>(words.words[2 * row + slice / 2] >> (slice % 2 * 8 + pair / 2 * 4));
      const u32 both = (row ? zeros : scales)[group];
      return multiply_add_pairs<Input>(add_pairs<Input>(values, OFFSETS | 0x80088008), __byte_perm(both, 0, 0x1010), __byte_perm(both, 0, 0x3232));
    }
    const u32 values = masked_or<0x000f000f, OFFSETS>(words.words[slice] >> 4 * pair);
    const u32 negated_zeros = __byte_perm(zeros[group], OFFSETS | 0x80008000, row ? 0x5151 : 0x5050);
    return multiply_pairs<Input>(add_pairs<Input>(values, negated_zeros), __byte_perm(scales[group], 0, row ? 0x3232 : 0x1010));
  }

  DEVICE u32 from_e2m1(int slice, int pair) const {
    constexpr u32 BIAS_GAPS = is_same<Input, f16> ? 0x74007400 : 0x7e807e80;  // 2^14, or 2^126
    const u32 word = words.words[slice];
    const int up = E2M1_PLACE - magnitude_place(pair), byte = slice / 2 * 2 + pair % 2;
    const u32 magnitudes = (up < 0 ? word >> -up : word << up) & 0x00070007 << E2M1_PLACE;
    const u32 values = magnitudes | (word << (15 - sign_place(pair)) & 0x80008000);
    const u32 exponents = __byte_perm(scales[0], 0, 0x4040 + byte * 0x0101);
    const float scale = __uint_as_float(exponents << 23);
    return multiply_pairs<Input>(multiply_pairs<Input>(values, BIAS_GAPS), is_same<Input, f16> ? pack_pair<f16>(scale, scale) : exponents << 7);
  }
};

struct FourBit { using Stored = Slabs<NibbleSlab>; };
