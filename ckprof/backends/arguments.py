"""Turns a plan's symbolic arguments into the bytes that a kernel takes."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ckprof.core.plan import Argument, Pointer, TensorMap, round_up
from ckprof.core.symbols import Scalar, Symbol, filler

Encoder: TypeAlias = Callable[[TensorMap, int], bytes]  # it takes the tensor's address too

_ADDRESS = struct.Struct("Q")
# By type, `struct`'s code and C's alignment. Addresses are left blank.
_FORMS: dict[Any, tuple[str, int]]
_FORMS = {int: ("i", 4), bool: ("i", 4), float: ("f", 4), Pointer: ("8x", 8)}
_FORMS |= {TensorMap: ("128x", 64), "l": ("q", 8), "I": ("I", 4)}  # the last two are NumPy's codes


class Arguments:
    """Lays arguments out once, as C would. A launch rewrites only the addresses that moved."""

    def __init__(self, arguments: Sequence[Argument], encode_map: Encoder) -> None:
        numbers, symbols = list[object](), list[Pointer | TensorMap]()
        layout = _layout(_types_of(arguments, numbers, symbols))
        moving: tuple[tuple[str, slice, Any, Any], ...] = tuple(
            (x.tensor, place, encode_map if type(x) is TensorMap else _pointer, x)
            for x, place in zip(symbols, layout.blanks, strict=True)
            if x.tensor
        )
        self._pack, self._filled = layout.numbers.pack, filler((tuple(numbers), moving))
        self._view = memoryview(bytearray(layout.numbers.size))
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._view))
        self._table = (ctypes.c_void_p * len(arguments))(*[first + at for at in layout.starts])

    def at_size(self, size: int = 0) -> Callable[[Mapping[str, int]], Any]:
        """Returns a function of the tensors' addresses, which gives the table of arguments.

        All sizes share that table, so it is valid only until the next call of any of them.
        """
        (numbers, moving), view, table = self._filled(size), self._view, self._table
        image = bytearray(self._pack(*numbers))
        known: Mapping[str, int] = {}

        def table_for(addresses: Mapping[str, int]) -> Any:
            nonlocal known
            if addresses is not known:
                before, known = known, {}  # in case an encoder refuses
                for name, place, encode, argument in moving:
                    if addresses[name] != before.get(name):
                        image[place] = encode(argument, addresses[name])
                known = addresses
            view[:] = image
            return table

        return table_for


def _pointer(pointer: Any, address: int) -> bytes:
    return _ADDRESS.pack(address + pointer.offset)


def _types_of(arguments: Iterable[Any], numbers: list[Any], symbols: list[Any]) -> tuple[Any, ...]:
    """Returns the arguments' types, nested as their structs are, and collects their values."""
    types: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind in _FORMS:
            types.append(kind)
            (symbols if kind is Pointer or kind is TensorMap else numbers).append(argument)
        elif isinstance(argument, Symbol):
            types.append(int)
            numbers.append(argument)
        elif isinstance(argument, Scalar):
            types.append(argument.dtype.char)
            numbers.append(argument.symbol)
        elif isinstance(argument, np.generic):
            types.append(argument.dtype)
            numbers.append(argument.tobytes())
        else:
            types.append(_types_of(argument, numbers, symbols))
    return tuple(types)


class _Layout(NamedTuple):
    numbers: struct.Struct
    starts: Sequence[int]  # of the arguments
    blanks: Sequence[slice]  # for pointers and tensor maps


@cache  # it takes longer to find than the rest of a binding
def _layout(types: tuple[Any, ...]) -> _Layout:
    codes, blanks = "=", []

    def pad(kind: Any) -> int:
        nonlocal codes
        end = struct.calcsize(codes)
        codes += "x" * (round_up(end, _alignment(kind)) - end)
        return struct.calcsize(codes)

    def append(kind: Any) -> int:
        nonlocal codes
        start = pad(kind)
        if isinstance(kind, tuple):
            for member in kind:
                append(member)
            pad(kind)
        else:
            codes += _form(kind)[0]
        if kind is Pointer or kind is TensorMap:
            blanks.append(slice(start, struct.calcsize(codes)))
        return start

    starts = [append(kind) for kind in types]
    return _Layout(struct.Struct(codes + "x"), starts, blanks)  # an empty buffer has no address


def _form(kind: Any) -> tuple[str, int]:
    return (f"{kind.itemsize}s", kind.alignment) if isinstance(kind, np.dtype) else _FORMS[kind]


def _alignment(kind: Any) -> int:
    return max(map(_alignment, kind)) if isinstance(kind, tuple) else _form(kind)[1]
