// sums[row] = the sum of x[row, :]. A block has a row, and a thread UNROLL loads in flight.
#include <cuda_fp16.h>

template <class T, int THREADS, int UNROLL>
__global__ void __launch_bounds__(THREADS) row_sum(float* sums, const T* x, int columns) {
  const T* row = x + size_t(blockIdx.x) * columns;
  float sum = 0;
  for (int first = threadIdx.x; first < columns; first += THREADS * UNROLL) {
    float terms[UNROLL];
    for (int i = 0; i < UNROLL; ++i) terms[i] = first + i * THREADS < columns ? float(row[first + i * THREADS]) : 0;
    for (float term : terms) sum += term;
  }
  for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);

  __shared__ float of_warp[THREADS / 32];
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < THREADS / 32; ++warp) sum += of_warp[warp];
  sums[blockIdx.x] = sum;
}
