// What a kernel may call in the emulator's runtime. It includes nothing, to keep compiles short.
#pragma once

#define VECTORS(T, name)                                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                         \
  struct name##3 { T x, y, z; };                                             \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(unsigned, uint)
#undef VECTORS

namespace emu {

using u32 = unsigned;
using u64 = unsigned long long;

// ---- Threads. `const` lets the compiler keep these in registers, as it would on a GPU.

[[gnu::const]] uint3 thread_index();
[[gnu::const]] uint3 block_index();
[[gnu::const]] uint3 block_size();
[[gnu::const]] uint3 grid_size();
[[gnu::const]] int lane();
u64 nanoseconds();

// ---- Barriers and warps

void barrier(int id, int threads, bool wait);  // 0 threads means all that are left
void cluster_barrier();

struct Exchanged { u64 value; u32 ballot; };
Exchanged exchange(u32 mask, u64 value, int source_lane);

// ---- Memory. A shared address is an offset, as on a GPU.

[[gnu::const]] u32 shared_address(const void* pointer);
void check_atomic(const void* pointer, int bytes);
void fence();

void copy_async(u32 to, const void* from, int bytes, int valid);
void copy_async_commit();
void copy_async_wait(u32 pending);

void mbarrier_init(u32 barrier, int arrivals);
void mbarrier_arrive(u32 barrier, int rank, int expected_bytes);  // rank -1 is this block
void store_at(u32 address, int rank, float value, u32 barrier);
void mbarrier_wait(u32 barrier, int parity);

void tma_load(u32 to, const void* map, int3 at, u32 barrier, u32 ranks);  // no ranks: this block
void tma_load(u32 to, const void* from, int bytes, u32 barrier, u32 ranks);
void tma_store(const void* map, int3 at, u32 from);
void tma_store_wait(u32 pending);
void async_proxy_fence();

// ---- Tensor cores

enum class Format { F16, BF16, TF32, E4M3, E5M2, I8 };
[[gnu::const]] float widen(Format format, u32 bits);
[[gnu::const]] u32 narrow(Format format, float value);

void load_matrices(u32* registers, u32 row, bool transpose);
void store_matrices(u32 row, uint4 registers, bool transpose);

// Sums are ints for I8, and else floats.
struct Mma {
  Format format;
  void* d;
  const u32 *a, *b;
  bool sparse;
  u32 metadata;
};
void mma(Mma operation);

struct Wgmma {
  Format format;
  void* d;
  int n;
  u64 a, b;
  bool a_k_major, b_k_major, accumulate, sparse;
  u32 metadata;
  bool a_is_in_registers;
  u32 a_registers[4];
};
void wgmma(Wgmma operation);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(u32 pending);
void wgmma_claim(const void* d);

}  // namespace emu
