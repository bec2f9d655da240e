"""Symbolic arguments to the bytes that a kernel takes, for all sets of buffers at once."""

from collections.abc import Callable, Iterator, Mapping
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
        case Pointer(tensor, offset):
            firsts = places[tensor].addresses[:sets] if tensor else [0] * sets
            return np.array([first + offset for first in firsts], np.uint64)
        case TensorMap(tensor, offset=offset):
            maps = encode(argument, tuple(a + offset for a in places[tensor].addresses[:sets]))
            return np.frombuffer(bytearray(maps), _TENSOR_MAP)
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


def moving_parts(argument: Argument, packed: Array) -> Iterator[tuple[Pointer | TensorMap, Array]]:
    """What depends on a tensor's address, each with the view of `packed` that holds it."""
    match argument:
        case Pointer(tensor) | TensorMap(tensor):
            if tensor:
                yield argument, packed
        case tuple():
            fields: tuple[Any, ...] = argument
            for field, name in zip(fields, packed.dtype.names or (), strict=True):
                yield from moving_parts(field, packed[name])
