// Adds up the partial sums of a cluster whose blocks have shared out one tile's k.
//
// Warp w of block w % parts finishes the rows of all the warps w. The others send it their
// registers, into the ring's memory, and it adds them in a fixed order: there is no workspace and
// no atomic, and every run gives the same bits.
#pragma once
#include "wgmma_ring.cuh"

constexpr int TILE_WARPS = PINGPONG ? 4 : 8, QUADS = TILE_N / 8;
using Parcel = Packed<Sum, 4>[SLABS * QUADS][32];  // one warp's sums

DEVICE int gathered_bytes(const Work& work) {
  return (TILE_WARPS + work.parts - 1 - work.part) / work.parts * (work.parts - 1) * sizeof(Parcel);
}

// Whether this warp now holds whole sums.
DEVICE bool gather(Sums& sums, const Work& work, Shared& shared, int warp) {
  const u32 owner = warp % work.parts, lane = threadIdx.x % 32, barrier = address_of(&shared.gathered);
  Parcel* parcels = reinterpret_cast<Parcel*>(shared.stages) + warp / work.parts * (work.parts - 1);
  cluster_arrive(), cluster_wait();  // every ring is at rest
  if (work.part != owner) {
    Parcel& parcel = parcels[work.part - (work.part > owner)];
#pragma unroll
    for (int i = 0; i < SLABS * QUADS; ++i) {
      const Sum* x = &sums[i / QUADS][i % QUADS * 4];
      const Sum quad[4] = {x[0], x[1], x[2], x[3]};
      store_at(address_of(&parcel[i][lane]), owner, pack<Sum>(quad).words, barrier);
    }
    return false;
  }
  mbarrier_wait(barrier, 0);
#pragma unroll 1
  for (u32 other = 0; other < work.parts - 1; ++other) {
#pragma unroll
    for (int i = 0; i < SLABS * QUADS; ++i) {
      Sum quad[4];
      unpack(Packed<Sum, 4>(parcels[other][i][lane]), quad);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i / QUADS][i % QUADS * 4 + j] += quad[j];
    }
  }
  return true;
}
