"""Users' own kernels as ordinary ops."""
