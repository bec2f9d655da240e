# 4-bit weights. Each dense layer has one seeded, log-uniform m from each of 1 to 16, 17 to 256 and 257 to 4096.
# The smallest also has m = 1, where PyTorch's kernel is at its best.
# `python -m benchmarks.four_bit RECORDS.jsonl` times their winners beside other libraries' 4-bit kernels.
name: four-bit
defaults: {op: gemm, dtype: bf16, weights: int4}
cases:
  - {name: Llama-3-8B qkv, zero_point: true, n: 6144, k: 4096, m: [9, 35], require: {gpu: H100 80GB HBM3, gbps: 1240}}
  - {name: Llama-3-8B qkv, zero_point: true, n: 6144, k: 4096, m: [3555], require: {gpu: H100 80GB HBM3, tflops: 780}}
  - {name: Llama-3-8B output, zero_point: true, n: 4096, k: 4096, m: [1, 11, 18], require: {gpu: H100 80GB HBM3, gbps: 1100}}
  - {name: Llama-3-8B output, zero_point: true, n: 4096, k: 4096, m: [3622], require: {gpu: H100 80GB HBM3, tflops: 760}}
  - {name: Llama-3-8B gate and up, zero_point: true, n: 28672, k: 4096, m: [7, 20], require: {gpu: H100 80GB HBM3, gbps: 2380}}
  - {name: Llama-3-8B gate and up, zero_point: true, n: 28672, k: 4096, m: [599], require: {gpu: H100 80GB HBM3, tflops: 720}}
  - {name: Llama-3-8B down, zero_point: true, n: 4096, k: 14336, m: [11, 24], require: {gpu: H100 80GB HBM3, gbps: 1780}}
  - {name: Llama-3-8B down, zero_point: true, n: 4096, k: 14336, m: [268], require: {gpu: H100 80GB HBM3, tflops: 660}}
  - {name: Qwen3-32B qkv, zero_point: true, n: 10240, k: 5120, m: [3], require: {gpu: H100 80GB HBM3, gbps: 1680}}
  - {name: Qwen3-32B qkv, zero_point: true, n: 10240, k: 5120, m: [204, 1300], require: {gpu: H100 80GB HBM3, tflops: 540}}
  - {name: Qwen3-32B output, zero_point: true, n: 5120, k: 8192, m: [13, 40], require: {gpu: H100 80GB HBM3, gbps: 1330}}
  - {name: Qwen3-32B output, zero_point: true, n: 5120, k: 8192, m: [358], require: {gpu: H100 80GB HBM3, tflops: 650}}
  - {name: Qwen3-32B gate and up, zero_point: true, n: 51200, k: 5120, m: [1], require: {gpu: H100 80GB HBM3, gbps: 2580}}
  - {name: Qwen3-32B gate and up, zero_point: true, n: 51200, k: 5120, m: [159, 2279], require: {gpu: H100 80GB HBM3, tflops: 650}}
  - {name: Qwen3-32B down, zero_point: true, n: 5120, k: 25600, m: [12, 26], require: {gpu: H100 80GB HBM3, gbps: 1790}}
  - {name: Qwen3-32B down, zero_point: true, n: 5120, k: 25600, m: [1133], require: {gpu: H100 80GB HBM3, tflops: 790}}
  - name: gpt-oss-20b experts  # each token goes to four
    op: grouped-gemm
    weights: mxfp4
    groups: 32
    m: [32, 256]
    n: [5760, 2880]
    k: 2880
    require: {gpu: H100 80GB HBM3, gbps: 2400}
  - {name: gpt-oss-20b experts, op: grouped-gemm, weights: mxfp4, groups: 32, m: 4, n: [5760, 2880], k: 2880, require: {gpu: H100 80GB HBM3, gbps: 1640}}
