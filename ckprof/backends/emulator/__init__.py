"""The same kernels without a GPU: built by the host's compiler, and run as fibers."""
