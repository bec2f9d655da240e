# Past 2^32 elements, for correctness alone. It takes an 80 GB GPU and 40 GB of host memory.
name: huge
defaults: {time: false, baselines: false, full_size: true, timeout: 300}
cases:
  - {op: layernorm, m: 1048577, n: 4096, residual: false, epsilon: 1e-5, sample: 1}
  - {op: transpose, shape: 65537x65539, dtype: int8, sample: 2}
