// Decoding against a paged cache, as its two kernels see it. decode.py fills in the struct.
//
// The batch's keys are cut into steps of STEP_KEYS, and all the steps into equal shares, however long each sequence is.
// A share leaves one part for each sequence that it touches. Part `share + sequence` is that pair's alone.
#pragma once
#include "divisor.cuh"
#include "softmax.cuh"

// One query's softmax over some of its keys.
struct alignas(16) Part {
  float outputs[HEAD_DIM];  // not yet divided by the sum
  float largest, sum;
};

struct Shares { int first, last; };  // that touch a sequence

struct Paged {
  const int *page_table, *lengths;
  Part* parts;     // by part and head
  Shares* shares;  // by sequence
  int batch, heads, kv_heads, pages, table_width, window;
  Divisor page_size;
  Scoring scoring;

  // A length that the table cannot hold is clamped, so that no access leaves it.
  DEVICE int length(int sequence) const { return max(0, min(lengths[sequence], int(table_width * page_size.value))); }
  DEVICE Part& part(int share, int sequence, int head) const { return parts[i64(share + sequence) * heads + head]; }
};
