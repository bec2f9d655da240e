"""NVIDIA's libraries, through nvmath-python's bindings."""

import importlib
from functools import cache
from typing import Any

from ckprof.core.errors import InstanceError, Status


@cache
def library(name: str) -> Any:
    try:
        bindings = importlib.import_module(f"nvmath.bindings.{name}")
        bindings.get_property(0)  # the first call loads the library itself
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        mend = "it needs a GPU and, in ckprof's folder, pip install '.[vendor]'"
        raise InstanceError(Status.UNSUPPORTED, f"{name} did not load ({cause}); {mend}") from None
    return bindings
