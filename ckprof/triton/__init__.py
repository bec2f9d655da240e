"""For Triton kernels: `autotune` in place of Triton's own, and tensor descriptors."""

from ckprof.triton.autotuner import autotune
from ckprof.tunable.arguments import Descriptor

__all__ = ["Descriptor", "autotune"]
