// Moves runs of VECTOR elements straight from x to y, finding each by fast division.
//
// With VECTOR = 1 it does any transpose. Where the last axis stays last it is a vector copy of
// rows, and with a single axis a plain copy, whose last elements go one by one. Each thread has
// UNROLL loads in flight.
#include "axes.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
transpose_gather(Element* __restrict__ y, const Element* __restrict__ x, const Axes axes, Index count) {
  const Index runs = count / VECTOR, first = Index(blockIdx.x) * THREADS * UNROLL + threadIdx.x;
  Run<VECTOR> held[UNROLL];
  Index targets[UNROLL];
#pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    const Offsets at = axes[first + i * THREADS];
    if (first + i * THREADS < runs) held[i] = run_at<VECTOR>(x + at.source);
    targets[i] = at.target;
  }
#pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    if (first + i * THREADS < runs) run_at<VECTOR>(y + targets[i]) = held[i];
  }
  if (first < count % VECTOR) y[runs * VECTOR + first] = x[runs * VECTOR + first];
}
