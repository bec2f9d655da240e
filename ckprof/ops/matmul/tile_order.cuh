// Maps the number of a tile to its place in d.
#pragma once
#include "divisor.cuh"
#include "scan.cuh"

// The corner of a tile of d.
struct Origin {
  int batch, row, column;
  int end = 0;  // where `batch` is a group, this is the row or the column after the group's last
};

// Numbers the tiles of d so that those in flight share their operands. Bands of columns do that for
// the L2. Within a band, groups of rows, each taken column by column, do it for the SMs of
// one GPC, whose requests for the same line are merged. `Matmul.tile_order` fills it in.
template <int HEIGHT, int COLUMNS> struct DenseOrder {
  Divisor per_batch, per_band, per_group, per_last_bands_group;  // tiles
  Divisor height, last_height;                                   // of a group
  u32 band_width, last_band, last_group;

  DEVICE bool has(u32) const { return true; }

  DEVICE Origin operator[](u32 tile) const {
    const u32 in_batch = per_batch.remainder(tile);
    const u32 band = per_band.quotient(in_batch), in_band = per_band.remainder(in_batch);
    const Divisor tiles = either(band == last_band, per_last_bands_group, per_group);
    const u32 group = tiles.quotient(in_band), in_group = tiles.remainder(in_band);
    const Divisor rows = either(group == last_group, last_height, height);
    const u32 row = group * height.value + rows.remainder(in_group), column = band * band_width + rows.quotient(in_group);
    return {int(per_batch.quotient(tile)), int(row * HEIGHT), int(column * COLUMNS)};
  }

  // Field by field, or the parameters would be copied to the stack.
  DEVICE static Divisor either(bool first, Divisor x, Divisor y) {
    return {first ? x.value : y.value, first ? x.multiplier : y.multiplier, first ? x.shift : y.shift};
  }
};

// Up to HEIGHT rows of tiles in one group. They are taken column by column, to share the group's b.
struct alignas(16) Band {
  static constexpr int HEIGHT = 16;
  int group, first_row, end_row;
  u32 tile_rows_before;
};

// What cut_groups.cu makes of the offsets: the count of rows of tiles, and then the band of each.
struct Bands {
  u32 count;

  DEVICE Band& operator[](u32 row) { return reinterpret_cast<Band*>(this)[1 + row]; }
};

template <int HEIGHT, int COLUMNS> struct GroupedOrder {
  Bands* bands;
  Divisor across;

  DEVICE bool has(u32 tile) const { return across.quotient(tile) < bands->count; }

  DEVICE Origin operator[](u32 tile) const {
    const Band band = (*bands)[across.quotient(tile)];
    const u32 within = tile - band.tile_rows_before * across.value, height = ceil_div(band.end_row - band.first_row, HEIGHT);
    return {band.group, int(band.first_row + within % height * HEIGHT), int(within / height * COLUMNS), band.end_row};
  }
};

// The ways in which parts of a go with parts of b. Each has:
//   Order             the numbering of the tiles
//   END_ANYWHERE      whether a tile's rows may end before the matrix does, as only the device knows
//   end               the row after the last one that a tile may use
//   COLUMNS_END_ANYWHERE, end_of_columns    the same for its columns
//   group, batch      a tile's group, and its batch in d
struct Batches {
  template <int HEIGHT, int COLUMNS> using Order = DenseOrder<HEIGHT, COLUMNS>;
  static constexpr bool END_ANYWHERE = false, COLUMNS_END_ANYWHERE = false;

  DEVICE static int end(Origin, int m) { return m; }
  DEVICE static int end_of_columns(Origin, int n) { return n; }
  DEVICE static int group(Origin) { return 0; }
  DEVICE static int batch(Origin tile) { return tile.batch; }
};

struct Groups : Batches {
  template <int HEIGHT, int COLUMNS> using Order = GroupedOrder<HEIGHT, COLUMNS>;
  static constexpr bool END_ANYWHERE = true;

  DEVICE static int end(Origin tile, int) { return tile.end; }
  DEVICE static int group(Origin tile) { return tile.batch; }
  DEVICE static int batch(Origin) { return 0; }
};

// Groups in a GEMM that has been flipped: each has its own a, and a range of the columns.
struct ColumnGroups : Groups {
  template <int HEIGHT, int COLUMNS> struct Order : GroupedOrder<COLUMNS, HEIGHT> {
    DEVICE Origin operator[](u32 tile) const {
      const Origin unflipped = GroupedOrder<COLUMNS, HEIGHT>::operator[](tile);
      return {unflipped.batch, unflipped.column, unflipped.row, unflipped.end};
    }
  };
  static constexpr bool END_ANYWHERE = false, COLUMNS_END_ANYWHERE = true;

  DEVICE static int end(Origin, int m) { return m; }
  DEVICE static int end_of_columns(Origin tile, int) { return tile.end; }
};

// A block that has only one tile finds it among the offsets sooner than cut_groups.cu could be launched.
struct UncutColumnGroups : ColumnGroups {
  template <int HEIGHT, int COLUMNS> struct Order {
    const int* offsets;
    int groups, columns;
    Divisor down;
    mutable Origin found;

    // A whole warp asks, with a lane for each group, before it uses the tile. Offsets are clamped as cut_groups.cu does it.
    DEVICE bool has(u32 tile) const {
      const int lane = threadIdx.x % 32;
      int ahead = down.quotient(tile), start = 0;  // ahead counts columns of tiles
#pragma unroll 1
      for (int base = 0; base < groups; base += 32) {
        const int offset = base + lane < groups ? offsets[base + lane] : 0;
        const int end = warp_scan(max(start, min(offset, columns)), [](int x, int y) { return max(x, y); });
        const int previous = __shfl_up_sync(ALL_LANES, end, 1), first = lane ? previous : start;
        const int across = ceil_div(end - first, COLUMNS), so_far = running_sum(across);
        if (const u32 past = __ballot_sync(ALL_LANES, ahead < so_far)) {
          const int owner = __ffs(past) - 1, column = __shfl_sync(ALL_LANES, first + min(ahead - so_far + across, across) * COLUMNS, owner);
          found = {base + owner, int(down.remainder(tile) * HEIGHT), column, __shfl_sync(ALL_LANES, end, owner)};
          return true;
        }
        ahead -= __shfl_sync(ALL_LANES, so_far, 31);
        start = __shfl_sync(ALL_LANES, end, 31);
      }
      return false;
    }

    DEVICE Origin operator[](u32) const { return found; }
  };
};
