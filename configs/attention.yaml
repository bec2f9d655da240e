# Attention beside PyTorch's cuDNN and flash backends, and decoding beside a copy.
name: attention
defaults: {op: attention, baseline: torch}
cases:
  # Seeded: log-uniform lengths from 100 to 2,000, in batches of 1,000 to 30,000 tokens.
  - tags: [short]
    require: {gpu: H100 80GB HBM3, speedup: {cudnn: 1.04, flash: 1.04}}
    sizes:
      - {batch: 10, heads: 24, kv_heads: 8, seq: 1255, head_dim: 64, causal: true}
      - {batch: 8, heads: 40, kv_heads: 8, seq: 463, head_dim: 128, causal: false}
      - {batch: 71, heads: 16, kv_heads: 16, seq: 292, head_dim: 64, causal: true}
      - {batch: 8, heads: 20, kv_heads: 20, seq: 962, head_dim: 64, causal: true}
      - {batch: 23, heads: 32, kv_heads: 8, seq: 890, head_dim: 128, causal: true}
      - {batch: 32, heads: 28, kv_heads: 4, seq: 135, head_dim: 64, causal: false}
      - {batch: 45, heads: 20, kv_heads: 20, seq: 417, head_dim: 64, causal: false}
      - {batch: 2, heads: 32, kv_heads: 8, seq: 517, head_dim: 128, causal: false}
      - {batch: 7, heads: 28, kv_heads: 4, seq: 1050, head_dim: 128, causal: false}
      - {batch: 44, heads: 32, kv_heads: 8, seq: 271, head_dim: 64, causal: true}
      - {batch: 4, heads: 16, kv_heads: 16, seq: 547, head_dim: 128, causal: true}
      - {batch: 10, heads: 24, kv_heads: 8, seq: 1960, head_dim: 64, causal: true}
      - {batch: 6, heads: 20, kv_heads: 20, seq: 239, head_dim: 64, causal: false}
      - {batch: 12, heads: 24, kv_heads: 8, seq: 609, head_dim: 64, causal: false}
      - {batch: 22, heads: 20, kv_heads: 20, seq: 317, head_dim: 64, causal: true}
      - {batch: 45, heads: 32, kv_heads: 8, seq: 175, head_dim: 128, causal: true}
      - {batch: 100, heads: 16, kv_heads: 16, seq: 131, head_dim: 64, causal: false}
      - {batch: 15, heads: 28, kv_heads: 4, seq: 1474, head_dim: 128, causal: false}
      - {batch: 12, heads: 16, kv_heads: 16, seq: 481, head_dim: 64, causal: false}
      - {batch: 43, heads: 28, kv_heads: 4, seq: 585, head_dim: 128, causal: true}
  - tags: [long]
    require: {gpu: H100 80GB HBM3, speedup: {cudnn: 1.0}}
    sizes:
      - {batch: 2, kv_heads: 8, seq: 4096, causal: true}
      - {batch: 1, heads: 24, seq: 4608}
      - {batch: 1, heads: 16, seq: 6000, head_dim: 64}
      - {batch: 1, kv_heads: 8, seq: 8192, causal: true}
      - {batch: 1, heads: 16, seq: 11111}
      - {batch: 1, heads: 16, kv_heads: 2, seq: 16384, causal: true}
  - tags: [wide]
    require: {gpu: H100 80GB HBM3, speedup: {cudnn: 1.03}}
    heads: 16
    kv_heads: 8
    head_dim: 256
    causal: [true, false]
    sizes: [{batch: 2, seq: 2048}, {batch: 9, seq: 777}]
  - &decoding
    op: attention-decode
    tags: [decode]
    baseline: null
    lengths: [even, skewed]
    sizes: [{batch: 1, kv_seq: 1024}]
    require: {gpu: H100 80GB HBM3, time_us: 9}
  - <<: *decoding
    sizes:
      - {batch: 1, kv_seq: 32768}
      - {batch: 16, kv_seq: 2048}
      - {batch: 64, heads: 28, kv_heads: 4, kv_seq: 1024}
    require: {gpu: H100 80GB HBM3, time_us: 55}
  - <<: *decoding
    sizes: [{batch: 128, heads: 64, kv_seq: 4096}]
    require: {gpu: H100 80GB HBM3, time_us: 750}
