"""Symbolic arguments to the bytes that a kernel takes, for all sets of buffers at once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ckprof.backends.base import Place
from ckprof.core.dtypes import Array
from ckprof.core.plan import Argument, Pointer, TensorMap

_TENSOR_MAP = np.dtype([("opaque", np.uint64, 16)])


def pack(
    argument: Argument,
    places: Mapping[str, Place],
    sets: int,
    encode: Callable[[TensorMap, tuple[int, ...]], bytes],
) -> Array:
    """One element a set, laid out as C lays it out."""
    match argument:
        case Pointer(tensor):
            return np.array(places[tensor].addresses[:sets] if tensor else [0] * sets, np.uint64)
        case TensorMap(tensor):
            maps = encode(argument, tuple(places[tensor].addresses[:sets]))
            return np.frombuffer(maps, _TENSOR_MAP)
        case tuple():
            fields: tuple[Any, ...] = argument
            members = [pack(field, places, sets, encode) for field in fields]
            struct = np.zeros(sets, np.dtype([("", m.dtype) for m in members], align=True))
            for name, member in zip(struct.dtype.names or (), members, strict=True):
                struct[name] = member
            return struct
        case np.generic():
            return np.full(sets, argument)
    return np.full(sets, argument, np.int32 if isinstance(argument, int) else np.float32)
