// WMMA, of mma.h. CUDA leaves open which lane holds what. Here a lane has a run of one row of the
// accumulator, and all of a and b that this needs, so lanes trade nothing.
#pragma once
#include "halves.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major { static constexpr bool BY_ROWS = true; };
struct col_major { static constexpr bool BY_ROWS = false; };
enum layout_t { mem_row_major, mem_col_major };
namespace precision { struct tf32; }

// To nearest, with ties away from zero.
inline float __float_to_tf32(float x) { return __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu); }

template <class T> struct Stored {
  using Type = T;
  static double factor(T x) { return x; }
};
template <> struct Stored<precision::tf32> {
  using Type = float;
  static double factor(float x) { return __uint_as_float(__float_as_uint(x) & ~0x1fffu); }
};

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment {
  static constexpr int RUN = M * N / 32;
  static constexpr bool IS_A = __is_same(Use, matrix_a), IS_B = __is_same(Use, matrix_b);
  static constexpr int ROWS = IS_B ? K : 1, COLUMNS = IS_A ? K : RUN;
  static constexpr int num_elements = ROWS * COLUMNS, num_storage_elements = num_elements;
  using element_type = typename Stored<T>::Type;
  element_type x[num_elements];

  static size_t offset(int i, unsigned stride, bool by_rows) {
    const size_t row = i / COLUMNS + (IS_B ? 0 : emu::lane() * RUN / N);
    const size_t column = i % COLUMNS + (IS_A ? 0 : emu::lane() * RUN % N);
    return by_rows ? row * stride + column : column * stride + row;
  }
};

template <class Fragment, class T> void fill_fragment(Fragment& to, T value) {
  for (auto& element : to.x) element = value;
}

template <class Fragment, class T> void load_matrix_sync(Fragment& to, const T* from, unsigned stride, layout_t layout) {
  __syncwarp();
  for (int i = 0; i < to.num_elements; ++i) to.x[i] = from[to.offset(i, stride, layout == mem_row_major)];
  __syncwarp();
}

template <class Use, int M, int N, int K, class T, class Layout, class Element>
void load_matrix_sync(fragment<Use, M, N, K, T, Layout>& to, const Element* from, unsigned stride) {
  load_matrix_sync(to, from, stride, Layout::BY_ROWS ? mem_row_major : mem_col_major);
}

template <class Fragment, class T> void store_matrix_sync(T* to, const Fragment& from, unsigned stride, layout_t layout) {
  __syncwarp();
  for (int i = 0; i < from.num_elements; ++i) to[from.offset(i, stride, layout == mem_row_major)] = from.x[i];
  __syncwarp();
}

template <class D, int M, int N, int K, class T, class Layout, class B, class C>
void mma_sync(D& d, const fragment<matrix_a, M, N, K, T, Layout>& a, const B& b, const C& c) {
  for (int column = 0; column < d.RUN; ++column) {
    double sum = c.x[column];
    for (int i = 0; i < K; ++i) sum += Stored<T>::factor(a.x[i]) * Stored<T>::factor(b.x[i * d.RUN + column]);
    d.x[column] = sum;
  }
}

}  // namespace nvcuda::wmma
