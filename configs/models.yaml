# The linear layers of three models, at token counts drawn log-uniformly from 1 to 8192:
#   python -m benchmarks.models 16
name: models
defaults:
  op: gemm
  dtype: bf16
  layout: NT
  require: {arch: sm_90a, speedup: {cublaslt: 0.92}}
cases:
  - {name: Llama-3-8B qkv, n: 6144, k: 4096, m: [26, 40, 43, 56, 76]}
  - {name: Llama-3-8B output, n: 4096, k: 4096, m: [1, 10, 15, 305, 375]}
  - {name: Llama-3-8B gate and up, n: 28672, k: 4096, m: [4, 16, 20, 811, 1226]}
  - {name: Llama-3-8B down, n: 4096, k: 14336, m: [10, 409, 1447, 3139, 5521]}
  - {name: Qwen3-32B qkv, n: 10240, k: 5120, m: [1, 8, 14, 61, 284]}
  - {name: Qwen3-32B output, n: 5120, k: 8192, m: [10, 16, 23, 45, 1211]}
  - {name: Qwen3-32B gate and up, n: 51200, k: 5120, m: [1, 14, 328, 5145, 6474]}
  - {name: Qwen3-32B down, n: 5120, k: 25600, m: [4, 8, 112, 1238, 1812]}
  - {name: Mistral-Small qkv, n: 6144, k: 5120, m: [2, 16, 64, 545, 705]}
  - {name: Mistral-Small output, n: 5120, k: 4096, m: [1, 72, 84, 1980, 3940]}
  - {name: Mistral-Small gate and up, n: 65536, k: 5120, m: [1, 60, 90, 251, 1300]}
  - {name: Mistral-Small down, n: 5120, k: 32768, m: [4, 8, 28, 39, 129]}
