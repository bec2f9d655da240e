// One thread an element of an fp16 NN product, with the fault that FAULT names.
#include "packed.cuh"

enum class Fault { none, zeros, half_sums, dropped_step };
constexpr Fault PLANTED = Fault::FAULT;

extern "C" __global__ void naive_gemm(f16* d, const f16* a, const f16* b, int n, int k) {
  const int row = blockIdx.x, column = threadIdx.x;
  float sum = 0;
  for (int i = PLANTED == Fault::dropped_step ? 64 : 0; i < k; ++i) {
    sum += load_float(a + i64(row) * k + i) * load_float(b + i64(i) * n + column);
    if (PLANTED == Fault::half_sums) sum = unpack_pair<f16>(pack_pair<f16>(sum, 0)).x;
  }
  const float result[] = {PLANTED == Fault::zeros ? 0 : sum};
  store(d + row * n + column, pack<f16>(result));
}
