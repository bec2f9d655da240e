// Cuts attention into tiles of queries, and says which keys each sees. tiles.py fills in the struct and these macros:
//   CAUSAL, WINDOWED, RAGGED   as the problem has them
//   STRIPS                     in a tile
//   TILE_N                     the keys in a block
//
// A strip is 16 queries of one head. A line is all the strips that share a sequence's KV head, ordered by row and then
// by head. It is cut into tiles from its end, so the one tile that is part empty is the one that sees the fewest keys.
#pragma once
#include "divisor.cuh"
#include "softmax.cuh"

struct alignas(16) Tile {
  int batch, kv_head;
  int start;        // of its sequence, among a ragged batch's tokens
  int rows, keys;   // in its sequence
  int first_strip;  // is negative in a tile that is part empty
  int first_key;
  int blocks;       // of keys: none for an empty tile, and else at least one, even if that is wholly masked
};

struct Strip { int head, row; };

// Tiles are numbered section by section, and within one the last rows come first, as those see the most keys.
// A section has a few lines, whose keys stay in the L2. The last one also has the lines that are left over.
struct Attention {
  const int* offsets;
  int batch, seq, kv_seq, window;  // a ragged batch counts as one sequence of all its tokens
  Divisor group, kv_heads;         // group counts the query heads of one KV head
  u32 lines, tiles_a_line, section_lines, section_tiles, last_section;  // a section's last tiles may be empty
  u32 tiles;
  Scoring scoring;

  DEVICE Tile operator[](u32 number) const {
    const u32 section = min(number / section_tiles, last_section), first_line = section * section_lines;
    const u32 within = number - section * section_tiles, width = section == last_section ? lines - first_line : section_lines;
    const u32 line = first_line + within % width;
    Tile tile = {int(kv_heads.quotient(line)), int(kv_heads.remainder(line)), 0, seq, kv_seq};
    const int later_tiles = RAGGED ? find_sequence(tile, tiles_a_line - 1 - within / width) : within / width;
    const int end = ceil_div(tile.rows, 16) * group.value - later_tiles * STRIPS;
    if (later_tiles < 0 || end <= 0) return {};
    tile.first_strip = end - STRIPS;
    tile.first_key = first_key(tile, 16 * group.quotient(max(tile.first_strip, 0)));
    tile.blocks = max(1, ceil_div(end_of_keys(tile, 16 * group.quotient(end - 1) + 15) - tile.first_key, TILE_N));
    return tile;
  }

  // An empty strip lies past the sequence's end.
  DEVICE Strip strip(const Tile& tile, int index) const {
    const int number = max(tile.first_strip + index, 0);
    return {int(tile.kv_head * group.value + group.remainder(number)), tile.first_strip + index < 0 ? tile.rows : int(16 * group.quotient(number))};
  }

  // Offsets that fall or pass the last token are clamped, so that no access leaves the tensors.
  DEVICE int offset(int sequence) const { return max(0, min(offsets[sequence], seq)); }
  // Each sequence has more places in the line than its share, which covers a ragged strip and a ragged tile.
  DEVICE int first_place(int sequence) const { return (offset(sequence) / 16 + sequence) * group.value / STRIPS + sequence; }

  // Returns how many of that sequence's places come later.
  DEVICE int find_sequence(Tile& tile, int place) const {
    int sequence = 0;
    for (int past = batch; past - sequence > 1;) {
      const int middle = (sequence + past) / 2;
      if (first_place(middle) <= place) sequence = middle;
      else past = middle;
    }
    tile.start = offset(sequence);
    tile.rows = tile.keys = max(0, offset(sequence + 1) - tile.start);
    return first_place(sequence + 1) - 1 - place;
  }

  // The mask is aligned to the last key.
  DEVICE static int own_key(const Tile& tile, int row) { return row + tile.keys - tile.rows; }
  DEVICE int first_key(const Tile& tile, int row) const { return WINDOWED ? max(0, own_key(tile, row) + 1 - window) : 0; }
  DEVICE static int end_of_keys(const Tile& tile, int row) { return CAUSAL ? min(own_key(tile, row) + 1, tile.keys) : tile.keys; }

  // For the strip that starts at `row`, and a block of keys.
  DEVICE Visible visible(const Tile& tile, int row, int block) const {
    const int base = tile.first_key + block * TILE_N;
    Visible seen = {end_of_keys(tile, row) < base + TILE_N || first_key(tile, row + 15) > base};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = row + 8 * i + threadIdx.x % 32 / 4;
      seen.first[i] = first_key(tile, own) - base;
      seen.end[i] = end_of_keys(tile, own) - base;
    }
    return seen;
  }
};
