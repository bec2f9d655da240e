// A GEMM on Hopper: the main loop, under the tile scheduler that SCHEDULER names.
#include "cluster_split.cuh"
#include "mainloop.cuh"
#include "store.cuh"
#include "stream_k.cuh"

// The launch alone sets the size of a cluster that splits k, so one compilation serves every split.
#if CLUSTER_M * CLUSTER_N > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif

extern "C" __global__ void IN_CLUSTERS __launch_bounds__(THREADS, RESIDENT)
gemm_wgmma(const __grid_constant__ A::Source a, const __grid_constant__ TensorMap a_edge,
           const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap b_edge,
#if HAS_UP
           const __grid_constant__ TensorMap up, const __grid_constant__ TensorMap up_edge,
#endif
#if IN_PARTS
           const __grid_constant__ TensorMap second, const __grid_constant__ TensorMap third,
#endif
           const __grid_constant__ TensorMap d, const Matmul p, const ClusterOrder order,
           const SCHEDULER::Parameters schedule) {
#if !HAS_UP
  const TensorMap &up = b, &up_edge = b_edge;
#endif
#if !IN_PARTS
  const TensorMap &second = b, &third = b;
#endif
  run_matmul<SCHEDULER, StoreEpilogue<SCHEDULER::ONLY_WHOLE_TILES>>(p, order, schedule, {a, a_edge, {{b, b_edge}, {up, up_edge}}, second, third}, d);
}
