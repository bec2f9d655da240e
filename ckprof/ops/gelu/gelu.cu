// out = gelu(x), or with BACKWARD, dy * gelu'(x).
//
// The bulk is cut into runs of VECTOR elements on the output's alignment. Each thread takes UNROLL
// runs, THREADS apart, and has all their loads in flight at once. An input that is SKEWED against
// the output is still read in whole aligned runs, and shifted in registers. The few elements
// before and after the bulk go one by one.
#include "gelu.cuh"
#include "packed.cuh"

using Element = ELEMENT;

struct Gelu {
  Element* out;
  const Element *x, *dy;
  i64 n, head, runs;  // the bulk is `runs` runs from element `head`
};

template <int N> struct Inputs {
  Packed<Element, N> x, dy;

  DEVICE void fetch(const Gelu& p, i64 at) {
    x = X_SKEWED ? load_skewed<N>(p.x + at) : load<N>(p.x + at);
    if (BACKWARD) dy = DY_SKEWED ? load_skewed<N>(p.dy + at) : load<N>(p.dy + at);
  }

  DEVICE void finish(const Gelu& p, i64 at) const {
    float values[N], gradients[N];
    unpack(x, values);
    if (BACKWARD) unpack(dy, gradients);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float half = 0.5f * values[i];
      if (BACKWARD) values[i] = gradients[i] * (ERF ? erf_gelu_slope<FAST_MATH>(values[i]) : gelu_slope<FAST_MATH>(values[i]));
      else values[i] = ERF ? erf_gelu_of_half<FAST_MATH>(half) : gelu_of_half<FAST_MATH>(half);
    }
    store(p.out + at, pack<Element>(values));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) gelu(const Gelu p) {
  for (i64 first = i64(blockIdx.x) * THREADS * UNROLL + threadIdx.x; first < p.runs;
       first += i64(gridDim.x) * THREADS * UNROLL) {
    Inputs<VECTOR> inputs[UNROLL];
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      // Past the end it reads the last run again, so that no branch comes between the loads.
      inputs[i].fetch(p, p.head + min(first + i * THREADS, p.runs - 1) * VECTOR);
    }
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      if (first + i * THREADS < p.runs) inputs[i].finish(p, p.head + (first + i * THREADS) * VECTOR);
    }
    if (!GRID_STRIDE) break;
  }

  static_assert(THREADS >= 4 * VECTOR, "one thread for each element outside the bulk");
  const i64 at = threadIdx.x + (threadIdx.x < p.head ? 0 : p.runs * VECTOR);
  if (blockIdx.x == 0 && at < p.n) {
    Inputs<1> edge;
    edge.fetch(p, at);
    edge.finish(p, at);
  }
}
