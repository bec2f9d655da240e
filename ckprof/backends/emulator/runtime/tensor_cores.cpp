// Number formats, matrix loads and stores, mma and wgmma, with the PTX ISA's fragment layouts.
// A wgmma happens as late as it may, when it is waited for. Sums round to nearest, where the
// hardware truncates; those of fp8 keep 13 bits, as they do there.
#include <algorithm>
#include <cmath>

#include "state.h"

namespace emu {
namespace {

constexpr u32 WHOLE_WARP = ~0u;

float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
int element_bytes(Format format) { return format == Format::TF32 ? 4 : format < Format::TF32 ? 2 : 1; }

void require_whole(u32 mask) {
  if (mask != WHOLE_WARP) fail("wrong", "uses the tensor cores after some of its warp has exited");
}

// The compiler keeps these in the host's vector registers.
using Floats = float __attribute__((vector_size(16)));
using Words = u32 __attribute__((vector_size(16)));
using Integers = int __attribute__((vector_size(16)));
using Halves = unsigned short __attribute__((vector_size(8)));

// Does as `widen` does, for four 16-bit elements and with no branch.
Floats widen_four(Format format, const void* from) {
  Halves halves;
  memcpy(&halves, from, sizeof halves);
  const Words bits = __builtin_convertvector(halves, Words);
  if (format == Format::BF16) return Floats(bits << 16);
  const Words rest = (bits & 0x7fff) << 13, normal = rest + (112 << 23);
  const Words subnormal = Words(Floats(normal + (1 << 23)) - 0x1p-14f);
  return Floats(bits >> 15 << 31 | (rest >= 0x7c00 << 13 ? rest | 0x7f800000 : rest < 0x400 << 13 ? subnormal : normal));
}

// Widens `bytes` of elements to every `stride`-th float.
[[gnu::always_inline]] inline void widen_run(Format format, const void* from, int bytes, float* to, int stride) {
  auto each = [&](const auto* elements) {
    for (u32 i = 0; i < bytes / sizeof *elements; ++i) to[i * stride] = widen(format, elements[i]);
  };
  if (element_bytes(format) == 2 && bytes == 16) {
    const Floats low = widen_four(format, from), high = widen_four(format, static_cast<const char*>(from) + 8);
    for (int i = 0; i < 8; ++i) to[i * stride] = i < 4 ? low[i % 4] : high[i % 4];
  } else if (element_bytes(format) == 2) each(static_cast<const unsigned short*>(from));
  else if (element_bytes(format) == 4) each(static_cast<const u32*>(from));
  else each(static_cast<const unsigned char*>(from));
}

// One warp's product: 16 rows of a, 32 bytes deep.
struct Tile {
  static constexpr int PITCH = 256 + 16;  // so that the rows of b do not share the cache's sets
  alignas(64) float a[16][32], b[64][PITCH];
  int places[16][32];  // the row of b that each element of a meets

  // A nibble places two elements among four. For 16-bit types, the first two lanes of each four
  // hold 16 of k each, for two rows 8 apart; for 8-bit types each lane holds 32 of k for one row.
  template <class MetadataOf> void place(Format format, bool sparse, MetadataOf metadata_of) {
    const int depth = 32 / element_bytes(format);
    for (int row = 0; row < 16; ++row) {
      for (int pair = 0; pair < depth / 2; ++pair) {
        int* at = &places[row][2 * pair];
        at[0] = 2 * pair;
        at[1] = at[0] + 1;
        if (!sparse) continue;
        const u32 nibble = depth == 16 ? metadata_of(row % 8 * 4 + pair / 4) >> (row / 8 * 16 + pair % 4 * 4)
                                       : metadata_of(row % 8 * 4 + pair / 8 * 2 + row / 8) >> pair % 8 * 4;
        at[0] = 4 * pair + nibble % 4;
        at[1] = 4 * pair + nibble / 4 % 4;
        if (at[0] >= at[1]) fail("wrong", "has sparse metadata whose indices do not rise");
      }
    }
  }

  // A lane's accumulators 4j..4j+3 are two adjacent columns of the j-th eight, in two rows 8 apart.
  template <class SumsOf> void multiply(Format format, int n, bool accumulate, SumsOf sums_of) const {
    const int depth = 32 / element_bytes(format);
    const u32 kept = element_bytes(format) == 1 ? ~0x3ffu : ~0u;
    for (int row = 0; row < 8; ++row) {
      Floats factors[32][2];
      const Floats* terms[32][2];
      for (int i = 0; i < 2 * depth; ++i) {
        factors[i / 2][i % 2] = a[row + i % 2 * 8][i / 2] - Floats{};
        terms[i / 2][i % 2] = reinterpret_cast<const Floats*>(b[places[row + i % 2 * 8][i / 2]]);
      }
      for (int eight = 0; eight < n / 8; ++eight) {
        Floats d[2][2] = {};  // by row, and by four columns
        for (int k = 0; k < depth; ++k) {
          for (int i = 0; i < 4; ++i) d[i / 2][i % 2] += factors[k][i / 2] * terms[k][i / 2][2 * eight + i % 2];
        }
        for (int quad = 0; quad < 4; ++quad) {
          const Floats upper = d[0][quad / 2], lower = d[1][quad / 2];
          const Floats own = quad % 2 ? Floats{upper[2], upper[3], lower[2], lower[3]} : Floats{upper[0], upper[1], lower[0], lower[1]};
          u32* at = static_cast<u32*>(sums_of(row * 4 + quad)) + 4 * eight;
          Words sums = {};
          if (accumulate) memcpy(&sums, at, sizeof sums);
          if (format == Format::I8) sums += Words(__builtin_convertvector(own, Integers));
          else sums = Words(Floats(sums) + own) & kept;
          memcpy(at, &sums, sizeof sums);
        }
      }
    }
  }
} tile;

struct Matrices { u32* registers; u32 row; bool transpose; };

void load_all(Fiber* lanes, u32 mask) {
  require_whole(mask);
  for (int matrix = 0; matrix < 4; ++matrix) {
    unsigned short rows[8][8];
    for (int row = 0; row < 8; ++row) {
      Fiber& lane = lanes[matrix * 8 + row];
      memcpy(rows[row], touch_shared(lane, operands<Matrices>(lane).row, 16, false), 16);
    }
    for (int lane = 0; lane < 32; ++lane) {
      const Matrices& mine = operands<Matrices>(lanes[lane]);
      const int row = lane / 4, column = lane % 4 * 2;
      mine.registers[matrix] = mine.transpose ? rows[column][row] | rows[column + 1][row] << 16
                                              : rows[row][column] | rows[row][column + 1] << 16;
    }
  }
}

void store_all(Fiber* lanes, u32 mask) {
  require_whole(mask);
  for (int lane = 0; lane < 32; ++lane) {
    char* row = touch_shared(lanes[lane], operands<Matrices>(lanes[lane]).row, 16, true);
    for (int i = 0; i < 8; ++i) {
      const bool transpose = operands<Matrices>(*lanes).transpose;
      const int from_row = transpose ? i : lane % 8, column = transpose ? lane % 8 : i;
      const u32* word = operands<Matrices>(lanes[from_row * 4 + column / 2]).registers + lane / 8;
      memcpy(row + 2 * i, reinterpret_cast<const char*>(word) + column % 2 * 2, 2);
    }
  }
}

// The first of the terms that a lane holds of 16 bytes of k.
int k_of(Format format, int lane, int chunk) { return (chunk * 16 + lane % 4 * 4) / element_bytes(format); }

void take_a(Format format, int lane, const u32* registers) {
  for (int i = 0; i < 4; ++i) widen_run(format, &registers[i], 4, &tile.a[lane / 4 + i % 2 * 8][k_of(format, lane, i / 2)], 1);
}

void mma_all(Fiber* lanes, u32 mask) {
  require_whole(mask);
  const Format format = operands<Mma>(*lanes).format;
  const bool sparse = operands<Mma>(*lanes).sparse;
  for (int lane = 0; lane < 32; ++lane) {
    const Mma& mine = operands<Mma>(lanes[lane]);
    take_a(format, lane, mine.a);
    for (int i = 0; i < 2 << sparse; ++i) widen_run(format, &mine.b[i], 4, &tile.b[k_of(format, lane, i)][lane / 4], Tile::PITCH);
  }
  tile.place(format, sparse, [&](int lane) { return operands<Mma>(lanes[lane]).metadata; });
  tile.multiply(format, 8, true, [&](int lane) { return operands<Mma>(lanes[lane]).d; });
}

// Reads `count` rows of m or n from `first` on, `depth` bytes deep, into
// to[row * row_step + k * k_step].
void read_operand(const PendingWgmma& pending, u64 descriptor, bool k_major, int first, int count,
                  int depth, float* to, int row_step, int k_step) {
  const Format format = pending.operation.format;
  const int size = element_bytes(format), line = 256 >> (descriptor >> 62);
  if (line != 128 && !(line == 64 && k_major)) fail("unsupported", "needs a wgmma swizzle that is not emulated");
  auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) * 16; };
  const u32 start = field(0), panel_step = field(16), group_step = field(32);
  auto read = [&](u32 offset, float* into, int stride) {
    widen_run(format, read_async(swizzled(start + offset, line), pending.issued, "wgmma"), 16, into, stride);
  };
  for (int i = 0; i < count; i += k_major ? 1 : 8) {
    const int row = first + i;
    for (int k = 0; k < depth / size; k += k_major ? 16 / size : 1) {
      float* into = to + i * row_step + k * k_step;
      if (k_major) read(row / 8 * group_step + row % 8 * line + k * size, into, k_step);
      else read(row / 64 * panel_step + row % 64 * 2 + k / 8 * group_step + k % 8 * 128, into, row_step);
    }
  }
}

void wait_all(Fiber* lanes, u32 mask) {
  require_whole(mask);
  const auto& queue = lanes->wgmmas;
  for (int lane = 0; lane < 32; ++lane) {
    if (lanes[lane].wgmmas.size() != queue.size()) fail("wrong", "has other wgmmas than its warp");
  }
  u32 done = 0;
  for (; done < queue.size() && queue[done].group + operands<u32>(*lanes) < lanes->wgmma_groups; ++done) {
    const Wgmma& next = queue[done].operation;
    self->pc = queue[done].pc;
    if (next.a_is_in_registers) {
      for (int lane = 0; lane < 32; ++lane) take_a(next.format, lane, lanes[lane].wgmmas[done].operation.a_registers);
    } else {
      read_operand(queue[done], next.a, next.a_k_major, lanes->thread / 32 % 4 * 16, 16, 32, *tile.a, 32, 1);
    }
    read_operand(queue[done], next.b, next.b_k_major, 0, next.n, 32 << next.sparse, *tile.b, 1, Tile::PITCH);
    tile.place(next.format, next.sparse, [&](int lane) { return lanes[lane].wgmmas[done].operation.metadata; });
    tile.multiply(next.format, next.n, next.accumulate,
                  [&](int lane) { return lanes[lane].wgmmas[done].operation.d; });
  }
  for (int lane = 0; lane < 32; ++lane) {
    lanes[lane].wgmmas.erase(lanes[lane].wgmmas.begin(), lanes[lane].wgmmas.begin() + done);
  }
}

}  // namespace

float widen(Format format, u32 bits) {
  if (format == Format::TF32) return as_float(bits & 0xffffe000);
  if (format == Format::BF16) return as_float(bits << 16);
  if (format == Format::I8) return static_cast<signed char>(bits);
  if (format == Format::E5M2) bits <<= 8;
  if (format == Format::E4M3) {
    const u32 exponent = bits >> 3 & 15, digits = bits % 8 + (exponent ? 8 : 0);
    const float value = bits % 128 == 127 ? NAN : (digits << std::max(exponent, 1u)) * 0x1p-10f;
    return bits & 128 ? -value : value;
  }
  const u32 sign = bits >> 15 << 31, rest = (bits & 0x7fff) << 13;
  if (rest >= 0x7c00 << 13) return as_float(sign | 0x7f800000 | rest);
  if (rest < 0x400 << 13) return as_float(sign | as_bits((bits & 0x3ff) * 0x1p-24f));
  return as_float(sign | (rest + (112 << 23)));
}

// To nearest, ties to even.
u32 narrow(Format format, float value) {
  if (value != value) return 0x7fff;
  const u32 bits = as_bits(value), sign = bits >> 31 << 15, rest = bits & 0x7fffffff;
  if (format == Format::BF16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (std::fabs(value) >= 65520) return sign | 0x7c00;
  if (std::fabs(value) < 0x1p-14f) return sign | u32(std::rint(std::fabs(value) * 0x1p24f));
  return sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

void load_matrices(u32* registers, u32 row, bool transpose) {
  caller();
  Matrices mine = {registers, row, transpose};
  converge(WHOLE_WARP, load_all, &mine);
}

void store_matrices(u32 row, uint4 registers, bool transpose) {
  caller();
  Matrices mine = {&registers.x, row, transpose};
  converge(WHOLE_WARP, store_all, &mine);
}

void mma(Mma operation) {
  caller();
  converge(WHOLE_WARP, mma_all, &operation);
}

void wgmma(Wgmma operation) {
  Fiber& fiber = caller();
  if (!fiber.wgmma_fenced) fail("wrong", "starts a wgmma with no fence since its accumulators were used");
  fiber.wgmmas.push_back({operation, now++, fiber.wgmma_groups, fiber.pc});
}

void wgmma_fence() { self->wgmma_fenced = true; }
void wgmma_commit() { ++self->wgmma_groups; }

void wgmma_wait(u32 pending) {
  caller();
  converge(WHOLE_WARP, wait_all, &pending);
}

void wgmma_claim(const void* d) {
  Fiber& fiber = caller();
  fiber.wgmma_fenced = false;
  for (const PendingWgmma& pending : fiber.wgmmas) {
    if (pending.operation.d == d) fail("wrong", "uses the accumulators of a wgmma that it has not waited for");
  }
}

}  // namespace emu
