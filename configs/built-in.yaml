# Every op's built-in problem list, for correctness alone.
name: built-in
defaults: {time: false, baselines: false}
cases:
  - op: gemm
  - op: gemm-fastgelu
  - op: layernorm
  - op: gelu
  - op: gelu-backward
  - op: transpose
  - op: spmm
  - op: prune
  - op: compress
  - op: gemm-gated
  - op: grouped-gemm
  - op: quantize
  - op: attention
  - op: attention-decode
