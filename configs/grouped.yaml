# The experts of mixtures, beside torch._grouped_mm.
name: grouped
defaults: {op: grouped-gemm, baseline: torch}
cases:
  - tags: [plain]
    require: &ahead {arch: sm_90a, speedup: {torch: 1.0}}
    routing: [even, random, skewed]
    sizes:
      - {groups: 128, m: 512, n: 1536, k: 2048}  # Qwen3-30B-A3B
      - {groups: 128, m: 32768, n: 1536, k: 2048}
      - {groups: 128, m: 32768, n: 2048, k: 768}
      - {groups: 8, m: 8192, n: 28672, k: 4096}  # Mixtral-8x7B
      - {groups: 64, m: 6144, n: 2816, k: 2048}  # DeepSeek-V2-Lite
  - tags: [plain, ragged]
    require: *ahead
    routing: [even, random, skewed]
    sizes:
      - {groups: 8, m: 666, n: 4096, k: 14336}
      - {groups: 64, m: 1998, n: 2048, k: 1408}
      - {groups: 60, m: 10004, n: 2816, k: 2048}
      - {groups: 32, m: 20001, n: 4096, k: 7168}
      - {groups: 16, m: 77, n: 5120, k: 8192}
  - {tags: [gated], gated: true, n: 768}
  - {tags: [scaled], dtype: e4m3, scale: block}
  # The floor: the same work in equal groups, as a batched product.
  - {tags: [batched], op: gemm, baseline: null, dtype: bf16, layout: NT, batch_count: 128, m: 256, n: 1536, k: 2048}
