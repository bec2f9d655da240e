// Cuts attention into tiles of queries, and says which keys each sees. description.py fills in the struct and these macros:
//   CAUSAL, WINDOWED, RAGGED   as the problem has them
//   TILE_ROWS, TILE_HEADS      a tile's queries, and its heads, which all use one KV head
//   TILE_N                     the keys in a block
#pragma once
#include "softmax.cuh"

struct Tile {
  int batch, head, kv_head;
  int start;        // of its sequence, among a ragged batch's tokens
  int rows, keys;   // in its sequence
  int first_row;
  int first_key, blocks;  // of keys. There is at least one, even if it is wholly masked.

  DEVICE bool is_empty() const { return first_row >= rows; }
};

// Tiles are numbered section by section, and within one the last rows come first, as those see the most keys. A line is
// the tiles of the same heads and sequence, and a section has as many lines as have room for their keys in the L2.
struct Attention {
  const int* offsets;
  int batch, seq, kv_seq;  // a ragged batch counts as one line for each head, with all of its tokens
  int group, window;       // group counts the query heads of one KV head
  u32 lines_a_batch, lines, section_lines, tiles_a_line;
  Scoring scoring;

  DEVICE u32 tiles() const { return lines * tiles_a_line; }

  DEVICE Tile operator[](u32 number) const {
    const u32 first_line = number / (section_lines * tiles_a_line) * section_lines;
    const u32 within = number - first_line * tiles_a_line, width = min(section_lines, lines - first_line);
    const u32 line = first_line + within % width;
    const int head = line % lines_a_batch * TILE_HEADS, place = tiles_a_line - 1 - within / width;
    Tile tile = {int(line / lines_a_batch), head, head / group, 0, seq, kv_seq, place * TILE_ROWS};
    if (RAGGED) find_sequence(tile, place);
    const int end = end_of_keys(tile, min(tile.first_row + TILE_ROWS, tile.rows) - 1);
    tile.first_key = first_key(tile, tile.first_row);
    tile.blocks = max(1, ceil_div(end - tile.first_key, TILE_N));
    return tile;
  }

  // Offsets that fall or pass the last token are clamped, so that no access leaves the tensors.
  DEVICE int offset(int sequence) const { return max(0, min(offsets[sequence], seq)); }
  // Each sequence has one place more than its share, which covers its ragged last tile.
  DEVICE int first_place(int sequence) const { return offset(sequence) / TILE_ROWS + sequence; }

  DEVICE void find_sequence(Tile& tile, int place) const {
    int sequence = 0;
    for (int past = batch; past - sequence > 1;) {
      const int middle = (sequence + past) / 2;
      if (first_place(middle) <= place) sequence = middle;
      else past = middle;
    }
    const int before = place - first_place(sequence);
    tile.start = offset(sequence);
    tile.rows = tile.keys = before < 0 ? 0 : max(0, offset(sequence + 1) - tile.start);
    tile.first_row = max(0, before) * TILE_ROWS;
  }

  // The mask is aligned to the last key.
  DEVICE static int own_key(const Tile& tile, int row) { return row + tile.keys - tile.rows; }
  DEVICE int first_key(const Tile& tile, int row) const { return WINDOWED ? max(0, own_key(tile, row) + 1 - window) : 0; }
  DEVICE static int end_of_keys(const Tile& tile, int row) { return CAUSAL ? min(own_key(tile, row) + 1, tile.keys) : tile.keys; }

  // For the 16 rows from `row`, and a block of keys.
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
