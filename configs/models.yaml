# Three models' linear layers, at log-uniform token counts from 1 to 8192:
#   python -m benchmarks.models 20261227
name: models
defaults:
  op: gemm
  dtype: bf16
  layout: NT
  require: {arch: sm_90a, speedup: {cublaslt: 0.88}}
cases:
  - {name: Llama-3-8B qkv, n: 6144, k: 4096, m: [3, 575, 1551, 3618, 6562]}
  - {name: Llama-3-8B output, n: 4096, k: 4096, m: [3, 41, 186, 1164, 1598]}
  - {name: Llama-3-8B gate and up, n: 28672, k: 4096, m: [16, 364, 386, 3141, 7287]}
  - {name: Llama-3-8B down, n: 4096, k: 14336, m: [6, 10, 33, 256, 1030]}
  - {name: Qwen3-32B qkv, n: 10240, k: 5120, m: [2, 5, 20, 59, 79]}
  - {name: Qwen3-32B output, n: 5120, k: 8192, m: [113, 154, 600, 1630, 2242]}
  - {name: Qwen3-32B gate and up, n: 51200, k: 5120, m: [3, 21, 1732, 4089, 6308]}
  - {name: Qwen3-32B down, n: 5120, k: 25600, m: [2, 72, 115, 865, 3797]}
  - {name: Mistral-Small qkv, n: 6144, k: 5120, m: [5, 6, 90, 1448, 4532]}
  - {name: Mistral-Small output, n: 5120, k: 4096, m: [4, 10, 23, 31, 1232]}
  - {name: Mistral-Small gate and up, n: 65536, k: 5120, m: [2, 13, 53, 90, 331]}
  - {name: Mistral-Small down, n: 5120, k: 32768, m: [3, 165, 1175, 1927, 6360]}
