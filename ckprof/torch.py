"""PyTorch in a description. It is imported only once it is used."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def reference(function: Callable[..., Any]) -> Callable[..., Any]:
    """For `Tunable(reference=...)`: `function` takes and gives PyTorch tensors, in float64."""

    @functools.wraps(function)
    def on_arrays(**values: Any) -> Any:
        import torch

        def as_arrays(given: Any) -> Any:
            if isinstance(given, Mapping):
                return {name: as_arrays(each) for name, each in given.items()}
            if isinstance(given, tuple):
                return tuple(map(as_arrays, given))
            return given.numpy(force=True) if torch.is_tensor(given) else given

        arrays = {name: x for name, x in values.items() if isinstance(x, np.ndarray)}
        return as_arrays(function(**values | {k: torch.from_numpy(x) for k, x in arrays.items()}))

    return on_arrays
