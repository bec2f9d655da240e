"""Symbolic arguments to the bytes that a kernel takes."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np

from ckprof.core.plan import Argument, Pointer, TensorMap, round_up

Encoder: TypeAlias = Callable[[int], bytes]  # from a tensor's address

_TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64
_ADDRESS = struct.Struct("Q")


class Arguments:
    """Laid out once, as C lays them out. A launch rewrites only the addresses that have moved."""

    def __init__(
        self, arguments: Sequence[Argument], map_encoder: Callable[[TensorMap], Encoder]
    ) -> None:
        self._map_encoder, self._bytes = map_encoder, bytearray()
        self._moving: list[tuple[str, slice, Encoder]] = []
        self._addresses: Mapping[str, int] = {}
        starts = [self._append(argument) for argument in arguments]
        self._bytes.append(0)  # an empty buffer has no address
        self._view = memoryview(self._bytes)
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._bytes))
        self._table = (ctypes.c_void_p * len(starts))(*(first + start for start in starts))
        self._table_address = ctypes.addressof(self._table)

    def at(self, addresses: Mapping[str, int]) -> int:
        """The address of a pointer to each argument, which holds until the next call."""
        if addresses is not self._addresses:
            before, self._addresses = self._addresses, {}  # in case an encoder refuses
            for name, place, encode in self._moving:
                if addresses[name] != before.get(name):
                    self._view[place] = encode(addresses[name])
            self._addresses = addresses
        return self._table_address

    def _append(self, argument: Argument) -> int:
        start = self._pad(_alignment(argument))
        match argument:
            case Pointer(None):
                self._bytes += bytes(8)
            case Pointer(str(tensor), offset):
                self._append_moving(tensor, 8, lambda address: _ADDRESS.pack(address + offset))
            case TensorMap(tensor):
                self._append_moving(tensor, _TENSOR_MAP_BYTES, self._map_encoder(argument))
            case np.generic():
                self._bytes += argument.tobytes()
            case int() | float():
                self._bytes += struct.pack("i" if isinstance(argument, int) else "f", argument)
            case _:
                for member in cast(tuple[Argument, ...], argument):
                    self._append(member)
                self._pad(_alignment(argument))
        return start

    def _append_moving(self, tensor: str, count: int, encode: Encoder) -> None:
        self._moving.append((tensor, slice(len(self._bytes), len(self._bytes) + count), encode))
        self._bytes += bytes(count)

    def _pad(self, alignment: int) -> int:
        self._bytes += bytes(round_up(len(self._bytes), alignment) - len(self._bytes))
        return len(self._bytes)


def _alignment(argument: Argument) -> int:
    match argument:
        case Pointer():
            return 8
        case TensorMap():
            return _TENSOR_MAP_ALIGNMENT
        case np.generic():
            return argument.dtype.alignment
        case int() | float():
            return 4
    return max(map(_alignment, argument))
