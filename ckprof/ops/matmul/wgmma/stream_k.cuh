// The tile scheduler that fills a last wave, by sharing out the k of its tiles.
//
// Full waves take whole tiles. Each tile that is left goes to as many owners as there are clusters
// for, and the clusters that are still over help: each sums the end of k for several tiles. Unlike
// one even cut through all the steps, that keeps the clusters at the same k, sharing operands in the L2.
//
// The parts meet in a workspace, warp by warp. Whoever arrives last adds them in a fixed order, so
// every run gives the same bits.
#pragma once
#include "../arrivals.cuh"
#include "schedulers.cuh"

struct StreamK {
  static constexpr bool ONLY_WHOLE_TILES = false;
  struct Parameters {
    Arrivals* arrivals;
    PartialSums* partials;
    u32 whole_tiles, steps;
    Divisor split_tiles;
    u32 owners, helpers, helped_steps;
    EvenParts owned;
  };

  const Parameters& given;
  u32 tile = blockIdx.x / CLUSTER;  // first among the whole tiles, then among the split ones
  int part = -1;

  DEVICE bool next(Work& work) {
    const u32 cluster = blockIdx.x / CLUSTER, split_tiles = given.split_tiles.value;
    if (part < 0 && tile < given.whole_tiles) {
      work = {tile, 0, given.steps};
      tile += gridDim.x / CLUSTER;
      return true;
    }
    if (part < 0) {
      part = min(given.split_tiles.quotient(cluster), given.owners);
      tile = cluster - part * split_tiles;
      if (part == given.owners && tile >= given.helpers) return false;
    } else {
      tile += part < given.owners ? split_tiles : given.helpers;
    }
    work = given.owned(given.whole_tiles + tile, part);
    if (part == given.owners) work.steps = given.helped_steps;
    return tile < split_tiles;
  }

  DEVICE void set_up(const Pipeline&) const {}

  DEVICE bool reduce(Accumulators& acc, Origin& corner, const Matmul& p, const Pipeline&, int warp) const {
    const u32 parts = given.helpers > 0 ? given.owners + 1 : given.owners;
    if (part < 0 || parts == 1) return true;
    if (corner.row >= p.m || corner.column >= p.n) return false;
    const u32 place = (tile * CLUSTER + blockIdx.x % CLUSTER) * TILE_WARPS + warp % TILE_WARPS;
    PartialSums* partials = given.partials + place * parts;
    Arrivals& arrivals = given.arrivals[place];
    // The first two parts may add the others to their registers, as addition commutes.
    const bool keeps_sums = part < 2;
    if (!keeps_sums || part == given.owners || !for_the_warp([&] { return arrivals.are_the_others_in(parts); })) {
#pragma unroll
      for (int i = 0; i < PartialSums::QUADS; ++i) partials[part][i] = PartialSums::quad(acc, i);
      if (!for_the_warp([&] { return arrivals.arrive_is_last(parts); })) return false;
    }
#pragma unroll
    for (int i = 0; i < SLABS * TILE_N / 2; ++i) {
      if (!keeps_sums) acc[i % SLABS][i / SLABS] = -Accumulator(0);
    }
#pragma unroll 1
    for (int other = 0; other < parts; ++other) {
      if (other != part || !keeps_sums) partials[other].add_to(acc);
    }
    return true;
  }
};
