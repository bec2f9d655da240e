# One instance of every kernel family, on ragged shapes, for compute-sanitizer:
#   compute-sanitizer --error-exitcode 1 ckprof sweep configs/sanitize.yaml --debug
name: sanitize
defaults: {sample: 3, time: false, baselines: false}
cases:
  - {op: gemm-fastgelu, m: 133, n: 200, k: 131, lda: 136, layout: NN, sample: 6}
  - {op: gemm-fastgelu, m: 41, n: 136, k: 1000, instance: ["*_k3_*", "*_2pass_*", "*_streamk*"], sample: 12}
  - {op: gemm, m: 300, n: 328, k: 712, instance: ["*_c4x1_*", "*_c1x4_*", "*_c2x2_*"], sample: 7}
  - {op: gemm, m: 35, n: 603, k: 601, dtype: [fp16, int8], instance: "*_repack", sample: 6}
  - {op: gemm, m: 2056, n: 2568, k: 136, instance: wgmma_128x256_coop_c2x1_s4}
  - {op: gemm, m: 127, n: 3, k: 129, layout: TT, beta: 1, batch_count: 2}
  - {op: gemm, m: 136, n: 136, k: 100, layout: NT, dtype: tf32}
  - {op: gemm, m: 133, n: 144, k: 400, dtype: e4m3, layout: NT, scale: [tensor, row, block]}
  - {op: gemm-gated, m: 133, n: 136, k: 200, activation: [silu, gelu-erf]}
  - op: gemm-gated
    m: 333
    n: 1000
    k: 1096
    instance: [wgmma_256x168_coop_c1x2_s4_flip, wgmma_192x160_coop_c1x1_s4]
  - op: grouped-gemm
    groups: 9
    m: 300
    n: 136
    k: 272
    routing: skewed
    sizes: [{gated: false}, {gated: true}, {dtype: e4m3, scale: block}]
  - {op: grouped-gemm, groups: 4, m: 150, n: 136, k: 6144, instance: "wgmma_*_coop_*"}
  - {op: gemm, m: 19, n: 200, k: 1152, weights: int4, packing: gptq, act_order: true, sample: 8}
  - {op: gemm-gated, m: 70, n: 136, k: 416, weights: int4, packing: awq, group_size: 32, sample: 4}
  - {op: grouped-gemm, groups: 37, m: 45, n: 136, k: 416, routing: skewed, weights: mxfp4, sample: 8}
  - op: gemm
    m: 7
    n: 200
    k: 1152
    weights: int4
    packing: [gptq, int4pack]
    instance: [mma_64x8_direct_w4_s2_w4, mma_16x4_direct_w16_s1_w4, wgmma_128x16_pingpong_c1x1_s3_w4]
  - {op: gemm, m: 133, n: 384, k: 200, layout: NT, parts: "256,64,64", bias: true, sample: 6}
  - {op: gemm, m: 333, n: 200, k: 136, layout: NT, beta: 1, sample: 6}
  - op: attention
    batch: 3
    heads: 6
    kv_heads: 1
    seq: 131
    dtype: fp16
    sample: 4
    sizes:
      - {head_dim: 72, kv_seq: 70}
      - {head_dim: 64, causal: true, ragged: true, window: 50}
  - {op: attention-decode, batch: 5, heads: 14, kv_heads: 2, kv_seq: 333, head_dim: 72, dtype: fp16, lengths: skewed}
  - {op: quantize, m: 9, k: [300, 20000], scale: [row, block]}
  - {op: layernorm, m: 3, n: [777, 40001, 262144], stats: true, write_sum: true}
  - {op: gelu, n: 5001, offset: {x: 3}}
  - {op: gelu-backward, n: 5001, offset: {dy: 1}}
  - op: transpose
    sizes:
      - {shape: 131x67}
      - {shape: 2x3x1001, perm: [0, 2, 1]}
      - {shape: 5x7x48, perm: [1, 0, 2]}
  - {op: gemm, m: 133, n: 80, k: 131, lda: 144, ldb: 144, layout: NT, dtype: [int8, e4m3]}
  - op: spmm
    m: 144
    n: 80
    k: 208
    batch_count: 2
    sizes:
      - {beta: 1, bias: true, bias_stride: -1, alpha_vector: true, gate_residual: true}
      - {dtype: int8, layout: NT, sparse_b: true}
  - {op: prune, m: 12, k: 208, lda: 211, algo: [strip, tile], sample: 1}
  - {op: prune, m: 13, k: 208, order: col, check: true, sample: 1}
  - {op: compress, m: 13, k: 208, order: [row, col], sample: 1}
