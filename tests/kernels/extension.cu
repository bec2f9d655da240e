// A PyTorch extension. Each FAULT but 0 is one that only shows in the tensors that it makes.
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

constexpr int THREADS = 128;
#define FAULT 0
static_assert(THREADS >= 32, "a block needs a warp");

__device__ float max(float2 pair) { return max(pair.x, pair.y); }  // overloads CUDA's own

__global__ void scale(float* y, float* negated, const float* x, float factor, int n) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < n - (FAULT == 1)) y[i] = max(float2{factor * x[i], 0});
  if (i < n + (FAULT == 2)) negated[i] = -x[min(i, n - 1)];
}

std::vector<at::Tensor> forward(const at::Tensor& x, double factor) {
  auto y = at::empty_like(x), negated = at::empty_like(x);
  const int n = x.numel();
  scale<<<n / THREADS + 1, THREADS>>>(y.data_ptr<float>(), negated.data_ptr<float>(), x.data_ptr<float>(), factor, n);
  if (FAULT == 3) return {y};
  return {y, negated};
}

TORCH_LIBRARY(ckprof_test, m) { m.def("forward", forward); }
