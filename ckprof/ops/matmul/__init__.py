"""Matrix products: three families of kernels that share one description and one epilogue."""

SUMMARIES = {
    "gemm": "d = activation(alpha * op(a) @ op(b) + beta * c + bias)",
    "gemm-fastgelu": "d = gelu(op(a) @ op(b) + bias), with the tanh form of GELU",
    "spmm": "gemm with one 2:4 sparse operand, an alpha vector and a gate",
}
