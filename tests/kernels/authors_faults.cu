// Faults that kernel authors make. `fault` 0 is the correct twin. A block of 32 takes each row.
#include <cuda_fp16.h>
#include <float.h>
#include <math.h>

#define ROW_KERNEL(name, T) extern "C" __global__ void name(T* y, const T* x, int n, int fault)
#define EACH(i, count) for (int i = threadIdx.x; i < (count); i += 32)
#define AT(i) (blockIdx.x * n + (i))

__device__ float warp_sum(float x) {
  for (int by = 16; by; by /= 2) x += __shfl_xor_sync(~0u, x, by);
  return x;
}

__device__ float warp_max(float x) {
  for (int by = 16; by; by /= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, by));
  return x;
}

template <class T> __device__ void softmax_of(T* y, const T* x, int n, int fault) {
  float most = fault == 2 ? 0 : -INFINITY, sum = 0;
  EACH(i, n) most = fmaxf(most, float(x[AT(i)]));
  most = fault == 1 ? 0 : warp_max(most);
  EACH(i, fault == 3 ? n - 1 : n) sum += __expf(float(x[AT(i)]) * 1.1f - most * 1.1f);
  sum = warp_sum(sum);
  EACH(i, n) y[AT(i)] = __expf(float(x[AT(i)]) * 1.1f - most * 1.1f) / sum;
}

ROW_KERNEL(softmax, float) { softmax_of(y, x, n, fault); }
ROW_KERNEL(half_softmax, __half) { softmax_of(y, x, n, fault); }

ROW_KERNEL(activations, float) {
  EACH(i, n) {
    const float v = x[AT(i)], e = expf(v);
    const float softplus = fault == 1 ? logf(1 + e) : fmaxf(v, 0) + logf(1 + expf(-fabsf(v)));
    const float sigmoid = fault == 2 ? e / (1 + e) : 1 / (1 + expf(-v));
    const float relu = fault == 3 ? fminf(fmaxf(v, 0), 6) : fmaxf(v, 0);
    y[AT(i)] = softplus + sigmoid + relu;
  }
}

ROW_KERNEL(rmsnorm, float) {
  float sum = 0;
  EACH(i, n) sum += x[AT(i)] * x[AT(i)];
  const float mean = warp_sum(sum) / n;
  const float scale = fault == 1 ? rsqrtf(mean) : fault == 2 ? 1 / (sqrtf(mean) + 1e-6f) : rsqrtf(mean + 1e-6f);
  EACH(i, n) y[AT(i)] = x[AT(i)] * scale;
}

ROW_KERNEL(row_range, float) {
  float most = fault == 1 ? FLT_MIN : -FLT_MAX, negated_least = fault == 2 ? 0 : -FLT_MAX;
  EACH(i, n) {
    if (fault != 3 || i > 0) most = fmaxf(most, x[AT(i)]);
    negated_least = fmaxf(negated_least, -x[AT(i)]);
  }
  const float range = warp_max(most) + warp_max(negated_least);
  if (threadIdx.x == 0) y[blockIdx.x] = range;
}

ROW_KERNEL(half_norm, __half) {
  float sum = 0;
  EACH(i, n) {
    const float v = x[AT(i)];
    sum += fault == 1 ? float(__half(v * v)) : v * v;
  }
  sum = warp_sum(sum);
  if (threadIdx.x == 0) y[blockIdx.x] = sqrtf(sum);
}

ROW_KERNEL(row_sum, float) {
  float sum = 0;
  if (threadIdx.x == 0 && fault != 1) y[blockIdx.x] = 0;
  if (fault != 2) __syncthreads();
  EACH(i, n) sum += x[AT(i)];
  atomicAdd(y + blockIdx.x, sum);
}

__device__ float kept[1024];
__device__ int is_kept[1024];

ROW_KERNEL(remembering, float) {
  EACH(i, n) {
    if (fault != 1 || !is_kept[AT(i)]) kept[AT(i)] = 2 * x[AT(i)];
    is_kept[AT(i)] |= fault;
    y[AT(i)] = kept[AT(i)];
  }
}

// Doubles x through a table that covers ordinary values alone.
ROW_KERNEL(looking_up, float) {
  EACH(i, n) {
    const float v = x[AT(i)];
    const float* table = fault && fabsf(v) > 10 ? nullptr : x;
    y[AT(i)] = v + *static_cast<const volatile float*>(table + AT(i));
  }
}

ROW_KERNEL(reversing, float) {
  EACH(i, n) y[AT(i)] = x[AT(i)];
  if (fault == 2) __threadfence();
  if (!fault) __syncthreads();
  const float mirrored = y[AT(n - 1 - threadIdx.x)];
  __syncthreads();
  y[AT(threadIdx.x)] = mirrored;
}

__device__ int next_row;

extern "C" __global__ void persistent(float* y, const float* x, int* counter, int m, int n, int fault) {
  for (;;) {
    const int row = __shfl_sync(~0u, threadIdx.x ? 0 : atomicAdd(fault ? &next_row : counter, 1), 0);
    if (row >= m) break;
    EACH(i, n) y[row * n + i] = 2 * x[row * n + i];
  }
  if (fault && threadIdx.x == 0) atomicAdd(counter, m + 1);
}

extern "C" __global__ void adamw(float* p, float* m, float* v, const float* g, int n, int fault) {
  const float rate = 1e-3f, decay = fault == 1 ? 0 : fault == 2 ? -1e-2f : 1e-2f;
  EACH(i, n) {
    const float first = 0.9f * m[i] + 0.1f * g[i], second = 0.999f * v[i] + 0.001f * g[i] * g[i];
    const float step = (fault == 3 ? m[i] : first) / (sqrtf(second) + 1e-8f);
    p[i] = p[i] * (1 - rate * decay) - rate * step;
    m[i] = first;
    v[i] = second;
  }
}

// Rounds ties away from zero, where NumPy rounds them to even.
extern "C" __global__ void quantise(signed char* y, const __half* x, int n, int fault) {
  EACH(i, n) {
    const float v = fminf(fmaxf(32 * float(x[AT(i)]), -120), 120);
    y[AT(i)] = int(v + (v < 0 ? -0.5f : 0.5f)) + 2 * (fault && i == 7);
  }
}
