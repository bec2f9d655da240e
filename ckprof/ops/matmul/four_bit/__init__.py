"""Holds what both families of kernels share of 4-bit weights: their formats, and the repacking."""
