// y = x on floats, or y += x when IN_PLACE, with the fault that FAULT names.
#include "ptx/scalar.cuh"

enum class Fault {
  none, half, one_nan, past_end, before_start, input, null, misaligned,
  syntax, race, deadlock, stray_read, shared_overrun, intermittent
};
constexpr Fault PLANTED = Fault::FAULT;

__device__ int launches;

extern "C" __global__ void planted(float* y, float* x, int n, float* null, i64 nanoseconds_to_spin) {
  __shared__ float staged[64];
  extern __shared__ float dynamic[];
  const int i = threadIdx.x;
  if (i == 0 && nanoseconds_to_spin) {
    const u64 start = nanoseconds();
    while (nanoseconds() - start < nanoseconds_to_spin) {}
  }
  staged[63 - i] = x[63 - i];
  if (PLANTED == Fault::deadlock && i == 5) __syncwarp();
  if (PLANTED != Fault::race) __syncthreads();
  if (PLANTED != Fault::half || i < n / 2) y[i] = IN_PLACE ? y[i] + staged[i] : staged[i];
  if (i != 7) return;
  if (PLANTED == Fault::one_nan) y[i] = __uint_as_float(0x7fc00000);
  if (PLANTED == Fault::past_end) y[n] = 1;
  if (PLANTED == Fault::before_start) y[-1] = 1;
  if (PLANTED == Fault::input) x[i] += 1;
  if (PLANTED == Fault::null) *null = 1;
  if (PLANTED == Fault::misaligned) y[i] = *reinterpret_cast<volatile double*>(x + 1);
  if (PLANTED == Fault::stray_read) y[i] += 0 * x[n];
  if (PLANTED == Fault::shared_overrun) dynamic[n] = 1;
  if (PLANTED == Fault::intermittent && atomicAdd(&launches, 1) % 3 == 2) y[i] += 1;
  static_assert(PLANTED != Fault::syntax, "planted to break the build");
}
