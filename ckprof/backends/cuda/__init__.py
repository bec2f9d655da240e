"""Kernels on an NVIDIA GPU, through CuPy."""
