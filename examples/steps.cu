// y = x transposed, over 10, in the four steps of docs/tutorial.md. A block has 32x8 threads.
__global__ void transpose(float* y, const float* x, int n) {
  const int left = blockIdx.x * 32, top = blockIdx.y * 32, lane = threadIdx.x;
#if STEP <= 2
  for (int i = 0; i < 32; i += 8) {
    const int row = top + threadIdx.y + i;
#if STEP == 1
    const float value = x[row * n + left + lane] * 0.1;
#else
    const float value = x[row * n + left + lane] * 0.1f;
#endif
    y[(left + lane) * n + row] = value;
  }
#else
  __shared__ float tile[32][STEP == 3 ? 32 : 33];
  for (int i = 0; i < 32; i += 8) {
    tile[threadIdx.y + i][lane] = x[(top + threadIdx.y + i) * n + left + lane] * 0.1f;
  }
  __syncthreads();
  for (int i = 0; i < 32; i += 8) {
    y[(left + threadIdx.y + i) * n + top + lane] = tile[lane][threadIdx.y + i];
  }
#endif
}
