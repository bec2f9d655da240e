// What runs ahead of a timed burst.
#include "ptx/scalar.cuh"

// Holds the stream until the host has queued the whole burst, so that no launch latency is timed.
extern "C" __global__ void block(const volatile int* released) {
  constexpr u64 PATIENCE = 20'000'000;  // nanoseconds; the host may be waiting on a full queue
  const u64 start = nanoseconds();
  while (!*released && nanoseconds() - start < PATIENCE) {}
}

// Gives the timed stream something to wait for in another, and fills the bursts that prime it.
extern "C" __global__ void nothing() {}

// Has one block more than the GPU holds, which goes where block `early` makes room for it.
extern "C" __global__ void scatter(u64 early) {
  constexpr u64 SHORT = 4'000, LONG = 12'000;  // nanoseconds
  const u64 start = nanoseconds();
  while (nanoseconds() - start < (blockIdx.x == early ? SHORT : LONG)) {}
}

// Empties the L2 by reading zeros. Writing would leave dirty lines for the burst to pay for.
extern "C" __global__ void flush(uint4* zeros) {
  uint4* mine = zeros + blockIdx.x * blockDim.x + threadIdx.x;
  if (mine->x) mine->y = 0;
}

// Watches the clock for a few time slices. It jumps where another process has had the GPU.
extern "C" __global__ void find_gaps(int* shared) {
  constexpr u64 WATCH = 6'000'000, GAP = 50'000;  // nanoseconds
  const u64 start = nanoseconds();
  u64 lost = 0;
  for (u64 last = start, now; last - start < WATCH; last = now) {
    now = nanoseconds();
    if (now - last > GAP) lost += now - last;
  }
  *shared = lost > WATCH / 10;
}
