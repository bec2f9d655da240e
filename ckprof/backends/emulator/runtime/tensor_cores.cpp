// Number formats, matrix loads and stores, mma and wgmma, with the PTX ISA's fragment layouts.
// A wgmma happens as late as it may, when it is waited for. Sums round to nearest, where the
// hardware truncates.
#include <cmath>

#include "state.h"

namespace emu {
namespace {

constexpr u32 WHOLE_WARP = ~0u;

float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
int element_bytes(Format format) { return format == Format::TF32 ? 4 : 2; }

void require_whole(u32 mask) {
  if (mask != WHOLE_WARP) fail("wrong", "uses the tensor cores after some of its warp has exited");
}

// Widens `bytes` of elements to every `stride`-th float.
void widen_run(Format format, const void* from, int bytes, float* to, int stride) {
  for (int i = 0; i < bytes / element_bytes(format); ++i) {
    const u32 bits = format == Format::TF32 ? static_cast<const u32*>(from)[i]
                                            : static_cast<const unsigned short*>(from)[i];
    to[i * stride] = widen(format, bits);
  }
}

// One warp's product: 16 rows, 32 bytes deep.
struct Tile {
  float a[16][16], b[16][256];

  // A lane's sums 4j..4j+3 are two adjacent columns of the j-th eight, in two rows 8 apart.
  template <class SumsOf> void multiply(Format format, int n, bool accumulate, SumsOf sums_of) const {
    for (int row = 0; row < 16; ++row) {
      for (int first = 0; first < n; first += 8) {
        float d[8] = {};
        for (int k = 0; k < 32 / element_bytes(format); ++k) {
          for (int i = 0; i < 8; ++i) d[i] += a[row][k] * b[k][first + i];
        }
        for (int i = 0; i < 8; ++i) {
          float& sum = sums_of(row % 8 * 4 + i / 2)[first / 2 + row / 8 * 2 + i % 2];
          sum = accumulate ? sum + d[i] : d[i];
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
    for (int i = 0; i < 4; ++i) {
      memcpy(row + 4 * i, operands<Matrices>(lanes[lane % 8 * 4 + i]).registers + lane / 8, 4);
    }
  }
}

struct Mma { Format format; float* d; const u32* a; u32 b[2]; };

void mma_all(Fiber* lanes, u32 mask) {
  require_whole(mask);
  const Format format = operands<Mma>(*lanes).format;
  for (int lane = 0; lane < 32; ++lane) {
    const Mma& mine = operands<Mma>(lanes[lane]);
    for (int half = 0; half < 2; ++half) {
      const int k = (half * 16 + lane % 4 * 4) / element_bytes(format);
      widen_run(format, &mine.a[2 * half], 4, &tile.a[lane / 4][k], 1);
      widen_run(format, &mine.a[2 * half + 1], 4, &tile.a[lane / 4 + 8][k], 1);
      widen_run(format, &mine.b[half], 4, &tile.b[k][lane / 4], 256);
    }
  }
  tile.multiply(format, 8, true, [&](int lane) { return operands<Mma>(lanes[lane]).d; });
}

// Reads `count` rows of m or n from `first` on, into to[row * row_step + k * k_step].
void read_operand(const PendingWgmma& pending, u64 descriptor, bool k_major, int first, int count,
                  float* to, int row_step, int k_step) {
  if (descriptor >> 62 != 1) fail("unsupported", "needs a wgmma swizzle that is not emulated");
  auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) * 16; };
  const u32 start = field(0), panel_step = field(16), group_step = field(32);
  const Format format = pending.operation.format;
  auto read = [&](u32 offset, float* into, int stride) {
    widen_run(format, read_async(swizzled(start + offset), pending.issued, "wgmma"), 16, into, stride);
  };
  for (int i = 0; i < count; i += k_major ? 1 : 8) {
    const int row = first + i;
    for (int k = 0; k < 32 / element_bytes(format); k += k_major ? 16 / element_bytes(format) : 1) {
      float* into = to + i * row_step + k * k_step;
      if (k_major) read(row / 8 * group_step + row % 8 * 128 + k * element_bytes(format), into, k_step);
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
    read_operand(queue[done], next.a, next.a_k_major, lanes->thread / 32 % 4 * 16, 16, *tile.a, 16, 1);
    read_operand(queue[done], next.b, next.b_k_major, 0, next.n, *tile.b, 1, 256);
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

void store_matrices(u32 row, uint4 registers) {
  caller();
  Matrices mine = {&registers.x, row};
  converge(WHOLE_WARP, store_all, &mine);
}

void mma(Format format, float* d, const u32* a, u32 b0, u32 b1) {
  caller();
  Mma mine = {format, d, a, {b0, b1}};
  converge(WHOLE_WARP, mma_all, &mine);
}

void wgmma(Wgmma operation) {
  Fiber& fiber = caller();
  if (!fiber.wgmma_fenced) fail("wrong", "starts a wgmma with no fence since its sums were used");
  fiber.wgmmas.push_back({operation, now++, fiber.wgmma_groups, fiber.pc});
}

void wgmma_fence() { self->wgmma_fenced = true; }
void wgmma_commit() { ++self->wgmma_groups; }

void wgmma_wait(u32 pending) {
  caller();
  converge(WHOLE_WARP, wait_all, &pending);
}

void wgmma_claim(const float* d) {
  Fiber& fiber = caller();
  fiber.wgmma_fenced = false;
  for (const PendingWgmma& pending : fiber.wgmmas) {
    if (pending.operation.d == d) fail("wrong", "uses the sums of a wgmma that it has not waited for");
  }
}

}  // namespace emu
