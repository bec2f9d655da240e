// One tile of a dense matrix on its way through TMA into a stage, and from there into wgmma.
//
// A cluster's blocks take neighbouring tiles of d. Each fetches its share of the operand that they
// have in common, and multicasts it. The matrix's rows must start on multiples of 16 bytes.
#pragma once
#include "stages.cuh"
#include "tile.cuh"

constexpr int TILE_K = LINE / sizeof(Input);

// The blocks of a cluster that fetch one operand together.
struct Multicast {
  u32 place;  // of this block among them
  u16 ranks;
};

DEVICE Multicast multicast_of_a() { return {rank_n(), u16(((1 << CLUSTER) - 1) / ((1 << CLUSTER_M) - 1) << rank_m())}; }
DEVICE Multicast multicast_of_b() { return {rank_m(), u16(((1 << CLUSTER_M) - 1) << rank_n() * CLUSTER_M)}; }

// A dense matrix has two tensor maps, as TmaTile explains.
struct Maps { const TensorMap &whole, &edge; };

// The tile is EXTENT long along m or n, and BLOCKS blocks fetch it in equal shares. It is made of
// panels one LINE wide: a single one if it is k-major, and else one for every 64 of EXTENT.
//
// TMA is slow to fill whole rows past a matrix's edge, so that is never asked of it: `edge` has a box
// that ends with the last row. The stage keeps stale data there, whose accumulators are not stored. Where no
// box can end with the last row, WHOLE_SHARES lets the last share run on into the rows that follow.
template <int EXTENT, bool K_MAJOR, int BLOCKS, bool WHOLE_SHARES = false> struct TmaTile {
  static_assert(K_MAJOR || EXTENT % 64 == 0);
  static constexpr int BYTES = EXTENT * LINE;
  static constexpr int PANELS = K_MAJOR ? 1 : EXTENT / 64, PANEL_ROWS = K_MAJOR ? EXTENT : TILE_K;
  static constexpr int SHARE = PANEL_ROWS / BLOCKS;

  const TensorMap &whole, &edge;
  const Multicast multicast;
  const int batch, first, inside;  // of the tile's EXTENT, so many lie in the matrix

  DEVICE TmaTile(const TensorMap& whole, const TensorMap& edge, Multicast multicast, int batch, int first, int size)
      : whole(whole), edge(edge), multicast(multicast), batch(batch), first(first), inside(rounded(max(0, min(EXTENT, size - first)))) {}

  DEVICE static int rounded(int rows) { return WHOLE_SHARES ? ceil_div(rows, SHARE) * SHARE : rows; }

  DEVICE static void prefetch(const TensorMap& map) { tma_prefetch(map); }

  DEVICE int bytes() const { return (K_MAJOR ? inside : ceil_div(inside, 64) * TILE_K) * LINE; }

  DEVICE void fetch(u32 to, u32 step, u32 full) const {
    const int share = multicast.place * SHARE, first_k = step * TILE_K;
    const TensorMap& map = K_MAJOR && inside < share + SHARE ? edge : whole;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      if ((K_MAJOR ? share : panel * 64) >= inside) break;
      const u32 target = to + (panel * PANEL_ROWS + share) * LINE;
      const int3 at = K_MAJOR ? int3{first_k, first + share, batch} : int3{first + panel * 64, first_k + share, batch};
      if constexpr (BLOCKS > 1) tma_multicast(target, map, at, full, multicast.ranks);
      else tma_load(target, map, at, full);
    }
  }

  // Asks the L2 for a step's lines, one for each of 256 threads.
  DEVICE static void warm(const Matrix<const Input>& from, int batch, int first, int size, u32 step, int k, int line) {
    const int across = first + (K_MAJOR ? line : line % PANELS * 64), along = step * TILE_K + (K_MAJOR ? 0 : line / PANELS);
    if (line >= EXTENT || across >= size || along >= k) return;
    prefetch_to_l2(K_MAJOR ? from.at(batch, across, along) : from.at(batch, along, across));
  }

  DEVICE static u64 descriptor(u32 tile) { return K_MAJOR ? operand_descriptor(tile) : operand_descriptor(tile, PANEL_ROWS * LINE); }

  // Returns what to add to a descriptor for a later slab of 64 rows, and a later one of `slices` along k.
  DEVICE static u64 step_to(int slab, int slice, int slices) {
    return (slab * 64 * LINE + slice * (K_MAJOR ? LINE : TILE_K * LINE) / slices) / 16;
  }
};
