"""Checks outputs and guard bands on the device, and puts what is wrong into words."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ckprof.backends.base import Backend, Call
from ckprof.core.dtypes import Array, DType
from ckprof.core.plan import Argument, Kernel, Launch, ceil_div
from ckprof.core.tensor import Role, Tensor
from ckprof.profiler.buffers import Buffer
from ckprof.profiler.reference import Piece, Reference, value_type

KERNELS = {
    entry: Kernel(Path(__file__).with_suffix(".cu"), entry, trusted=True)
    for entry in ("poison", "compare", "find_changes")
}
_FORMATS = {DType.FP16: 1, DType.BF16: 2, DType.FP32: 3}
_FINDING = np.dtype(
    [("count", "u8"), ("worst", "u8"), ("inverted_least", "u8", 3), ("most", "u8", 3)]
)
_INDEX_BITS = 40
_THREADS = 256


class Verdict(NamedTuple):
    error: float | None  # the worst element's error over its bound, if that is finite
    faults: list[str]


class Checker:
    def __init__(
        self, backend: Backend, buffers: Mapping[str, Buffer], reference: Reference
    ) -> None:
        self._backend, self._buffers, self._reference = backend, buffers, reference
        self._findings = backend.allocate((len(buffers) + 1) * _FINDING.itemsize)  # and a workspace
        self._bound: dict[tuple[Any, ...], Call] = {}

    def poison(self) -> None:
        for piece in self._reference.pieces():
            if piece.tensor.role is Role.OUTPUT:
                storage = _storage(self._buffers[piece.tensor.name])
                self._launch("poison", piece.count, storage, _piece(piece, None))
                self._backend.synchronize()

    def check(self, bound: str, workspace: Buffer | None) -> Verdict:
        error, faults = self._compare(bound)
        faults += self._find_changes([*self._buffers.values(), *filter(None, [workspace])])
        return Verdict(error if math.isfinite(error) else None, faults)

    def _compare(self, bound: str) -> tuple[float, list[str]]:
        numbers = {name: number for number, name in enumerate(self._buffers)}
        worst, faults, culprits = 0.0, {}, {}
        self._clear()
        for piece in self._reference.pieces():
            name = piece.tensor.name
            buffer, address = self._buffers[name], self._finding(numbers[name])
            self._launch("compare", piece.count, _storage(buffer), _piece(piece, bound), address)
            finding = self._read()[numbers[name]]
            rank, inverted_index = divmod(int(finding["worst"]), 1 << _INDEX_BITS)
            ratio = float(np.uint32(rank << 7).view(np.float32))
            worst = max(worst, ratio)
            if finding["count"]:
                index = (1 << _INDEX_BITS) - 1 - inverted_index
                if piece.first <= index < piece.first + piece.count:
                    culprits[name] = self._describe_element(buffer, piece, index, ratio)
                faults[name] = _describe_spread(piece.tensor, finding)
        return worst, [f"{fault}; the worst, {culprits[name]}" for name, fault in faults.items()]

    def _describe_element(self, buffer: Buffer, piece: Piece, index: int, ratio: float) -> str:
        expected = np.empty((), value_type(piece.tensor))
        self._backend.download(
            piece.values.ptr + (index - piece.first) * expected.itemsize, expected
        )
        place = ", ".join(map(str, np.unravel_index(index, piece.tensor.shape)))
        excess = f" ({ratio:.3g} times its bound)" if math.isfinite(ratio) else ""
        got, wanted = (f"{value.item():.8g}" for value in (buffer.element(index), expected))
        return f"{piece.tensor.name}[{place}], is {got} for {wanted}{excess}"

    def _find_changes(self, buffers: Sequence[Buffer]) -> list[str]:
        self._clear()
        for number, buffer in enumerate(buffers):
            tensor, words = buffer.tensor, buffer.slot_bytes // 8
            written = tensor.role is not Role.INPUT
            start, end = ceil_div(buffer.lead, 8), (buffer.lead + tensor.span_bytes) // 8
            gap = max(0, end - start) if written and tensor.span == tensor.count else 0
            self._launch(
                "find_changes",
                words - gap,
                _storage(buffer),
                np.uint64(buffer.slot),
                np.uint64(buffer.pristine.ptr if buffer.pristine else 0),
                np.uint64(buffer.guard_byte * 0x0101010101010101),
                np.bool_(written),
                *map(np.int64, (words, start, gap)),
                self._finding(number),
            )
        findings = zip(buffers, self._read(), strict=False)
        return [
            _describe_change(buffer, finding) for buffer, finding in findings if finding["count"]
        ]

    def _launch(self, entry: str, items: int, *arguments: Argument) -> None:
        key = entry, *arguments
        if key not in self._bound:
            device = self._backend.device
            most = 1 if device.emulated else 8 * device.multiprocessors
            grid = (max(1, min(ceil_div(items, _THREADS), most)),)
            launch = Launch(KERNELS[entry], grid, (_THREADS,), arguments)
            (self._bound[key],) = self._backend.bind(launch, {})
        self._bound[key]()

    def _finding(self, number: int) -> np.uint64:
        return np.uint64(self._findings.ptr + number * _FINDING.itemsize)

    def _clear(self) -> None:
        self._backend.fill(self._findings.ptr, 0, (len(self._buffers) + 1) * _FINDING.itemsize)

    def _read(self) -> Array:
        return self._backend.download(
            self._findings.ptr, np.empty(len(self._buffers) + 1, _FINDING)
        )


def _storage(buffer: Buffer) -> Argument:
    tensor = buffer.tensor
    sizes = map(np.int64, (*tensor.extents[1:], *tensor.strides[:2], tensor.span))
    return (
        np.uint64(buffer.address),
        *sizes,
        tensor.dtype.size,
        np.bool_(tensor.span == tensor.count),
    )


def _piece(piece: Piece, bound: str | None) -> Argument:
    dtype = piece.tensor.dtype
    errors = piece.errors[bound].ptr if bound and piece.errors else 0
    return (
        *map(np.uint64, (piece.values.ptr, errors, piece.first, piece.count)),
        *map(np.float64, (dtype.roundoff, dtype.smallest_subnormal, dtype.largest)),
        0 if piece.tensor.exact else _FORMATS[dtype],
    )


def _describe_spread(tensor: Tensor, finding: Any) -> str:
    axes = zip(
        ("batches", "rows", "columns"),
        tensor.extents,
        ~finding["inverted_least"],
        finding["most"],
        strict=True,
    )
    ranges = [f"{axis} {least}..{most}" for axis, extent, least, most in axes if extent > 1]
    within = f", within {' and '.join(ranges)}" if ranges else ""
    return f"{finding['count']:,} of {tensor.count:,} elements of {tensor.name} are wrong{within}"


def _describe_change(buffer: Buffer, finding: Any) -> str:
    tensor = buffer.tensor
    offset = (int(~finding["inverted_least"][0]) - buffer.lead) // tensor.dtype.size
    if offset < 0:
        place = f"before the start of {tensor.name}"
    elif offset >= tensor.span:
        place = f"past the end of {tensor.name}"
    elif tensor.role is Role.INPUT:
        place = f"over the input {tensor.name}"
    else:
        place = f"into the padding of {tensor.name}"
    return f"wrote {finding['count']:,} bytes {place}, first at element {offset} of {tensor.span}"
