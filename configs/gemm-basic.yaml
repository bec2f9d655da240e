# The 729 basic sizes: every edge of a tile or a vector, for correctness alone.
name: gemm-basic
defaults: {time: false, baselines: false}
cases:
  - op: gemm
    m: &sizes [1, 3, 4, 16, 127, 128, 129, 133, 1024]
    n: *sizes
    k: *sizes
