// How blocks share out a tile's k. SPLIT names one of the two ways, and each has:
//   narrow   leaves the GEMM only this block's part of k
//   reduce   meets the other parts. True if this warp then has accumulators to store.
#pragma once
#include "../arrivals.cuh"
#include "operands.cuh"

using Accumulators = Accumulator[WARP_M / 16][WARP_N / 8][4];

struct WholeK {
  int unused;

  DEVICE void narrow(Matmul&) const {}
  DEVICE bool reduce(Accumulators&) const { return true; }
};

// The grid's y is the part. Whichever warp arrives last adds the parts in a fixed order, so every run gives the same bits.
// It takes an a in slabs, and a b with k contiguous.
struct SplitK {
  using Quads = Packed<float, 4>[WARP_M / 16][WARP_N / 8][32];
  Arrivals* arrivals;
  Quads* partials;

  template <class Gemm> DEVICE void narrow(Gemm& p) const {
    const u32 steps = ceil_div(p.k, TILE_K), first = steps * blockIdx.y / gridDim.y, end = steps * (blockIdx.y + 1) / gridDim.y;
    p.a.slabs = &p.a.at(0, 0, first);
    p.b[0].data += first * TILE_K;
    p.k = min(p.k, int(end * TILE_K)) - first * TILE_K;
  }

  template <class Sums> DEVICE bool reduce(Sums& acc) const {
    const u32 place = (blockIdx.x * THREADS + threadIdx.x) / 32, parts = gridDim.y;
    auto each_quad = [&](u32 part, auto visit) {
#pragma unroll
      for (int i = 0; i < WARP_M / 16; ++i) {
#pragma unroll
        for (int j = 0; j < WARP_N / 8; ++j) visit(acc[i][j], partials[place * parts + part][i][j][threadIdx.x % 32]);
      }
    };
    each_quad(blockIdx.y, [](float (&own)[4], Packed<float, 4>& stored) {
      stored = pack<float>(own);
      own[0] = own[1] = own[2] = own[3] = 0;
    });
    if (!for_the_warp([&] { return arrivals[place].arrive_is_last(parts); })) return false;
#pragma unroll 4
    for (u32 part = 0; part < parts; ++part) {
      each_quad(part, [](float (&sums)[4], Packed<float, 4> stored) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += __uint_as_float(stored.words[i]);
      });
    }
    return true;
  }
};
