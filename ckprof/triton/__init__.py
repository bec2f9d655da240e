"""Offers `autotune` in place of Triton's own decorator, `install`, and tensor descriptors."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckprof.triton.autotuner import autotune
    from ckprof.triton.takeover import install
    from ckprof.tunable.arguments import Descriptor

__all__ = ["Descriptor", "autotune", "install"]
_HOMES = "tunable.arguments", "triton.autotuner", "triton.takeover"


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, since `install` may run while Triton is imported."""
    if name not in __all__:
        raise AttributeError(f"module 'ckprof.triton' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ckprof.{_HOMES[__all__.index(name)]}"), name)
