# The short form of the basic sizes, in all four layouts, for correctness alone.
name: gemm-short
defaults:
  time: false
  baselines: false
  m: [1, 4, 127, 133]
  n: [3, 16, 128]
  k: [3, 129, 1024]
  layout: [NN, NT, TN, TT]
cases:
  - op: gemm
  - op: gemm-fastgelu
