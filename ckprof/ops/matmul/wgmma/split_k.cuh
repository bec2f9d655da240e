// Adds up the partial sums of a cluster whose blocks have shared out one tile's k.
//
// Warp w of block w % parts finishes the rows of all the warps w. The others send it their
// registers, into the pipeline's memory, and it adds them in a fixed order: there is no workspace and
// no atomic, and every run gives the same bits.
#pragma once
#include "pipeline.cuh"

constexpr int TILE_WARPS = PINGPONG ? 4 : 8, QUADS = TILE_N / 8;
using PartialSums = Packed<Accumulator, 4>[SLABS * QUADS][32];  // one warp's sums

DEVICE int gathered_bytes(const TileScheduler& scheduler) {
  const u32 owned_warps = (TILE_WARPS + scheduler.parts - 1 - scheduler.part) / scheduler.parts;
  return owned_warps * (scheduler.parts - 1) * sizeof(PartialSums);
}

// Whether this warp now holds whole sums.
DEVICE bool gather(Accumulators& acc, const TileScheduler& scheduler, Shared& shared, int warp) {
  const u32 owner = warp % scheduler.parts, lane = threadIdx.x % 32, barrier = address_of(&shared.gathered);
  PartialSums* partials =
      reinterpret_cast<PartialSums*>(shared.stages) + warp / scheduler.parts * (scheduler.parts - 1);
  cluster_arrive();
  cluster_wait();  // every pipeline is at rest
  if (scheduler.part != owner) {
    PartialSums& partial = partials[scheduler.part - (scheduler.part > owner)];
#pragma unroll
    for (int i = 0; i < SLABS * QUADS; ++i) {
      const Accumulator* x = &acc[i / QUADS][i % QUADS * 4];
      const Accumulator quad[4] = {x[0], x[1], x[2], x[3]};
      store_at(address_of(&partial[i][lane]), owner, pack<Accumulator>(quad).words, barrier);
    }
    return false;
  }
  mbarrier_wait(barrier, 0);
#pragma unroll 1
  for (u32 other = 0; other < scheduler.parts - 1; ++other) {
#pragma unroll
    for (int i = 0; i < SLABS * QUADS; ++i) {
      Accumulator quad[4];
      unpack(Packed<Accumulator, 4>(partials[other][i][lane]), quad);
#pragma unroll
      for (int j = 0; j < 4; ++j) acc[i / QUADS][i % QUADS * 4 + j] += quad[j];
    }
  }
  return true;
}
