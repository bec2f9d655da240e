// Reads 4-bit weights, one at a time, from the tensors of a checkpoint. PACKING says how it lays them out.
#pragma once
#include "packed.cuh"

enum class Packing { COMPRESSED_TENSORS, AWQ, GPTQ, MXFP4, INT4PACK };

// A `row` is an index along n, a `term` one along k, and a `group` is the terms that share a scale.
struct Checkpoint {
  static constexpr Packing KIND = Packing::PACKING;
  static constexpr bool N_IS_LAST = KIND == Packing::AWQ || KIND == Packing::GPTQ;

  const u8* values;
  const Either<KIND == Packing::MXFP4, u8, INPUT>* scales;
  const u8* zeros;   // null where the zero is 8
  const int* g_idx;  // null where a group's terms are adjacent
  int n, k, group_size, groups;

  DEVICE static u32 nibble(const u8* bytes, i64 index) { return bytes[index / 2] >> index % 2 * 4 & 15; }
  DEVICE static int awq_place(int row) { return row / 8 * 8 + row % 8 / 2 + row % 2 * 4; }

  DEVICE u32 value(i64 expert, int row, int term) const {
    if constexpr (KIND == Packing::AWQ) return nibble(values, (expert * k + term) * n + awq_place(row));
    if constexpr (KIND == Packing::INT4PACK) {
      const i64 lane = (i64(row / 8) * (k / 128) + term / 128) * 32 + row % 8 * 4 + term % 8 / 2;
      return nibble(values, lane * 32 + term % 128 / 32 * 8 + term % 2 * 4 + term % 32 / 8);
    }
    if constexpr (KIND == Packing::GPTQ) return nibble(values, ((expert * k + term) / 8 * n + row) * 8 + term % 8);
    return nibble(values, (expert * n + row) * (ceil_div(k, 8) * 8) + term);
  }

  DEVICE u32 zero(i64 expert, int row, int group) const {
    if (!zeros) return 8;
    if constexpr (KIND == Packing::AWQ) return nibble(zeros, (expert * groups + group) * n + awq_place(row));
    if constexpr (KIND == Packing::GPTQ) return nibble(zeros, (expert * groups + group) * n + row) + 1;
    return nibble(zeros, ((expert * ceil_div(n, 8) + row / 8) * groups + group) * 8 + row % 8);
  }

  DEVICE u32 scale_bits(i64 expert, int row, int group) const {
    return load<1>(scales + (N_IS_LAST ? (expert * groups + group) * n + row : (expert * n + row) * groups + group)).bits(0);
  }

  // A float holds the product of 5 and 11 bits, so only adding an offset rounds.
  DEVICE float weight(i64 expert, int row, int term) const {
    const int group = g_idx ? g_idx[expert * k + term] : term / group_size;
    const u32 code = value(expert, row, term);
    if constexpr (KIND == Packing::INT4PACK) {
      const float2 scale_and_offset = unpack_pair<INPUT>(reinterpret_cast<const u32*>(scales)[i64(group) * n + row]);
      return fmaf(int(code - 8), scale_and_offset.x, scale_and_offset.y);
    }
    const u32 scale = scale_bits(expert, row, group);
    if constexpr (KIND == Packing::MXFP4) {
      const float magnitude = (0xc8643210 >> code % 8 * 4 & 15) * 0.5f;
      return (code < 8 ? magnitude : -magnitude) * __uint_as_float(scale ? scale << 23 : 1 << 22);
    } else {
      return int(code - zero(expert, row, group)) * unpack_pair<INPUT>(scale).x;
    }
  }
};
