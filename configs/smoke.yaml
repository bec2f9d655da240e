# Every op and kernel family, on small ragged shapes. Under a minute on the emulator.
name: smoke
defaults: {sample: 3}
cases:
  - {op: gemm-fastgelu, m: 136, n: 200, k: 328}
  - {op: gemm, m: 127, n: 16, k: 129, dtype: bf16, layout: TN, beta: 0.5, batch_count: 2}
  - op: layernorm
    sizes: [{m: 39, n: 777}, {m: 100, n: 200}]
  - {op: layernorm, m: 2, n: 40000, rms: true}
  - {op: gelu, n: 5001, offset: {x: 1}}
  - {op: gelu-backward, shape: [7, 300], dtype: bf16}
  - op: transpose
    sizes:
      - {shape: [2, 3, 9, 40], perm: [0, 2, 3, 1]}
      - {shape: [5, 7, 48], perm: [1, 0, 2]}
  - {op: spmm, m: 72, n: 136, k: 200, sparse_b: true, bias: true, activation: gelu}
  - {op: prune, m: 12, k: 208, sample: 1}
  - {op: compress, m: 12, k: 208, dtype: int8, sample: 1}
  - {op: gemm-gated, m: 70, n: 72, k: 136}
  - {op: grouped-gemm, groups: 3, m: 150, n: 72, k: 144, dtype: e4m3, scale: block}
  - {op: gemm, m: 9, n: 136, k: 256, weights: int4, zero_point: true, sample: 2}
  - {op: attention, batch: 1, heads: 2, kv_heads: 1, seq: 70, head_dim: 64, dtype: fp16, causal: true, sample: 2}
  - {op: attention-decode, batch: 2, heads: 4, kv_heads: 1, kv_seq: 70, head_dim: 64, dtype: fp16, sample: 1}
  - {op: quantize, m: 9, k: 300, scale: block, sample: 1}
