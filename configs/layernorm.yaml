name: layernorm
cases:
  - op: layernorm
