"""Guarded buffers, the reference on the device, and the kernels that compare them."""
