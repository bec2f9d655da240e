"""Products on the CUDA cores."""
