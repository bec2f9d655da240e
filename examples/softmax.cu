// A whole program: two kernels, the launcher that picks one, and a main. ckprof takes it as it is.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include <cstdio>
#include <vector>

namespace cg = cooperative_groups;

__global__ void softmax_by_thread(float* y, const float* x, int m, int n) {
  const size_t row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= m) return;
  float most = -INFINITY, sum = 0;
  for (int i = 0; i < n; ++i) most = fmaxf(most, x[row * n + i]);
  for (int i = 0; i < n; ++i) sum += expf(x[row * n + i] - most);
  for (int i = 0; i < n; ++i) y[row * n + i] = expf(x[row * n + i] - most) / sum;
}

__global__ void softmax_by_warp(float* y, const float* x, int m, int n) {
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  const size_t row = blockIdx.x * warp.meta_group_size() + warp.meta_group_rank();
  if (row >= m) return;
  float most = -INFINITY, sum = 0;
  for (int i = warp.thread_rank(); i < n; i += 32) most = fmaxf(most, x[row * n + i]);
  most = cg::reduce(warp, most, cg::greater<float>());
  for (int i = warp.thread_rank(); i < n; i += 32) sum += expf(x[row * n + i] - most);
  sum = cg::reduce(warp, sum, cg::plus<float>());
  for (int i = warp.thread_rank(); i < n; i += 32) y[row * n + i] = expf(x[row * n + i] - most) / sum;
}

void launch_softmax(float* y, const float* x, int m, int n, int lanes, int threads) {
  const int rows = threads / lanes, blocks = (m + rows - 1) / rows;
  if (lanes == 1) softmax_by_thread<<<blocks, threads>>>(y, x, m, n);
  else softmax_by_warp<<<blocks, threads>>>(y, x, m, n);
}

int main() {
  std::vector<float> row = {1, 2, 3};
  const size_t bytes = row.size() * sizeof(float);
  float* x;
  cudaMalloc(&x, 2 * bytes);
  cudaMemcpy(x, row.data(), bytes, cudaMemcpyDefault);
  launch_softmax(x + row.size(), x, 1, row.size(), 32, 32);
  cudaMemcpy(row.data(), x + row.size(), bytes, cudaMemcpyDefault);
  for (float value : row) std::printf("%g\n", value);
}
