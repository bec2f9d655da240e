// Prunes, checks or compresses a matrix that is 2:4 along k.
//
// A thread takes UNROLL patches of HEIGHT stored rows by VECTOR_BYTES, and has all their loads in
// flight at once. Groups of four run along a patch's rows if K_MAJOR, and else down its columns;
// either way the work sees LINES lines of GROUPS groups. Any size and alignment will do.
#include "sparsity.cuh"

enum class Work { STRIP, TILE, CHECK, COMPRESS };
using Element = ELEMENT;
using Group = Packed<Element, 4>;
constexpr int WIDTH = VECTOR_BYTES / sizeof(Element);
constexpr int LINES = K_MAJOR ? HEIGHT : WIDTH, DEPTH = K_MAJOR ? WIDTH : HEIGHT, GROUPS = DEPTH / 4;

template <class T> struct Strided { T* data; i64 batch_stride, row_stride; };

struct Patches {
  Strided<const Element> a;
  Strided<Element> out;  // pruned, or the values; under CHECK a count
  Strided<u8> metadata;
  int rows, columns;
  u32 across, down;  // blocks
};

struct Corner { int batch, row, column; };

// A patch of a tensor whose k is SHRINK times shorter than a's.
template <class T, int SHRINK = 1> struct Patch {
  static constexpr int ALONG = K_MAJOR ? SHRINK : 1, DOWN = K_MAJOR ? 1 : SHRINK;
  Packed<T, WIDTH / ALONG> rows[HEIGHT / DOWN] = {};

  DEVICE u32 bits(int line, int k) const { return K_MAJOR ? rows[line].bits(k) : rows[k].bits(line); }
  DEVICE void set(int line, int k, u32 bits) { K_MAJOR ? rows[line].set(k, bits) : rows[k].set(line, bits); }

  DEVICE Group group(int line, int index) const {
    if constexpr (K_MAJOR) return rows[line].template part<4>(4 * index);
    Group four = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) four.set(i, bits(line, 4 * index + i));
    return four;
  }

  DEVICE void fetch(const Patches& p, Corner at) {
    const T* first = p.a.data + at.batch * p.a.batch_stride + at.row * p.a.row_stride + at.column;
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i) {
      if (at.row < p.rows) rows[i] = load_clipped<WIDTH>(first + i * p.a.row_stride, p.columns - at.column);
    }
  }

  DEVICE void store(const Patches& p, const Strided<T>& to, Corner at) const {
    T* first = to.data + at.batch * to.batch_stride + at.row / DOWN * to.row_stride + at.column / ALONG;
#pragma unroll
    for (int i = 0; i < HEIGHT / DOWN; ++i) {
      store_clipped(first + i * to.row_stride, rows[i], (p.columns - at.column) / ALONG);
    }
  }
};

// The 90 masks of a 4x4 block with two bits a row and two a column; row 0 is the highest nibble.
struct TileMasks {
  u16 masks[90] = {};

  constexpr TileMasks() {
    const int pairs[6] = {3, 5, 6, 9, 10, 12};
    for (int i = 0, count = 0; i < 6 * 6 * 6 * 6; ++i) {
      const int mask = pairs[i / 216] << 12 | pairs[i / 36 % 6] << 8 | pairs[i / 6 % 6] << 4 | pairs[i % 6];
      bool even = true;
      for (int column = 0; column < 4; ++column) even &= (mask >> column & 0x1111) % 15 == 2;
      if (even) masks[count++] = mask;
    }
  }
};

// The first mask with the largest sum of magnitudes. The order of the additions is the host's.
template <class T> DEVICE u32 best_tile(const Packed<T, 4> (&block)[4]) {
  constexpr TileMasks ALL;
  float sizes[4][4], most = -1;
  u32 best = 0;
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    unpack(block[row], sizes[row]);
#pragma unroll
    for (float& x : sizes[row]) x = x == x ? fabsf(x) : __uint_as_float(0x7f800000);
  }
#pragma unroll
  for (int i = 0; i < 90; ++i) {
    auto pair = [&](int row) {
      const int two = ALL.masks[i] >> 4 * (3 - row);
      return sizes[row][two & 1 ? 0 : two & 2 ? 1 : 2] + sizes[row][two & 8 ? 3 : two & 4 ? 2 : 1];
    };
    const float sum = (pair(0) + pair(1)) + (pair(2) + pair(3));
    if (sum > most) {
      most = sum;
      best = ALL.masks[i];
    }
  }
  return best;
}

template <Work KIND> DEVICE void process(const Patches& p, const Patch<Element>& a, Corner at) {
  constexpr int TOGETHER = KIND == Work::TILE ? 4 : 1;  // lines
  Patch<Element, KIND == Work::COMPRESS ? 2 : 1> out;
  Patch<u8, KIND == Work::COMPRESS ? 8 : 1> metadata;
  u32 bad = 0;
#pragma unroll
  for (int i = 0; i < LINES / TOGETHER * GROUPS; ++i) {
    const int line = i / GROUPS * TOGETHER, index = i % GROUPS;
    Group block[TOGETHER];
#pragma unroll
    for (int j = 0; j < TOGETHER; ++j) block[j] = a.group(line + j, index);
    if constexpr (KIND == Work::CHECK) {
      bad += __popc(nonzeros(*block)) > 2;
    } else if constexpr (KIND == Work::COMPRESS) {
      const u32 nibble = nibble_for(nonzeros(*block));
      out.set(line, 2 * index, pick(*block, nibble % 4));
      out.set(line, 2 * index + 1, pick(*block, nibble / 4));
      metadata.set(line, index / 2, nibble << index % 2 * 4);
    } else {
      u32 kept;
      if constexpr (KIND == Work::TILE) kept = best_tile(block);
      else kept = two_largest(*block);
#pragma unroll
      for (int j = 0; j < 4 * TOGETHER; ++j) {
        const bool keep = kept >> (TOGETHER - 1 - j / 4) * 4 + j % 4 & 1;
        out.set(line + j / 4, 4 * index + j % 4, keep ? block[j / 4].bits(j % 4) : 0);
      }
    }
  }
  if (KIND != Work::CHECK) out.store(p, p.out, at);
  if (KIND == Work::COMPRESS) metadata.store(p, p.metadata, at);
  if (bad) atomicAdd(reinterpret_cast<u64*>(p.out.data), u64(bad));
}

extern "C" __global__ void __launch_bounds__(THREADS) patches(const Patches p) {
  const u32 band = blockIdx.x / p.across;
  auto corner = [&](int i) {
    const u32 patch_row = (band % p.down * UNROLL + i) * blockDim.y + threadIdx.y;
    const u32 run = blockIdx.x % p.across * blockDim.x + threadIdx.x;
    return Corner{int(band / p.down), int(patch_row * HEIGHT), int(run * WIDTH)};
  };
  Patch<Element> held[UNROLL];
#pragma unroll
  for (int i = 0; i < UNROLL; ++i) held[i].fetch(p, corner(i));
#pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    if (corner(i).row < p.rows) process<Work::WORK>(p, held[i], corner(i));
  }
}
