"""The host's float64 reference, moved to the device chunk by chunk."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckprof.backends.base import Backend, Memory
from ckprof.core.dtypes import Array
from ckprof.core.problem import Chunk, Expected, Problem, Sample
from ckprof.core.tensor import Tensor

_CHUNKS_AT_ONCE = 32  # where the reference does not stay on the device


@dataclass(frozen=True, eq=False)
class Piece:
    """`count` expected elements of an output, from its `first`, in device memory."""

    tensor: Tensor
    first: int
    count: int
    values: Memory
    errors: Mapping[str, Memory]  # by bound
    otherwise: Memory | None


def value_type(tensor: Tensor) -> np.dtype[Any]:
    return tensor.dtype.numpy if tensor.exact or tensor.dtype.size == 8 else np.dtype(np.float32)


def resident_bytes(problem: Problem, bounds: int) -> int:
    def element_bytes(tensor: Tensor) -> int:
        values = value_type(tensor).itemsize * (2 if tensor.two_valued else 1)
        return values if tensor.exact else values + 4 * bounds

    return sum(t.count * element_bytes(t) for t in problem.tensors() if t.is_written)


class Reference:
    """Stays on the device where it fits, and else is computed again for every use."""

    def __init__(
        self, backend: Backend, problem: Problem, sample: Sample, pool: Executor, *, resident: bool
    ) -> None:
        self._backend, self._problem, self._sample, self._pool = backend, problem, sample, pool
        self._outputs = {tensor.name: tensor for tensor in problem.tensors() if tensor.is_written}
        self.is_resident = resident
        self._resident = self._compute_whole() if resident else None

    def pieces(self) -> Iterator[Piece]:
        if self._resident is not None:
            yield from self._resident
            return
        chunks = self._chunks()
        while batch := list(itertools.islice(chunks, _CHUNKS_AT_ONCE)):
            for expected in itertools.chain(*self._pool.map(_evaluate, batch)):
                piece = self._allocate(
                    self._outputs[expected.tensor], expected.first, expected.values.size
                )
                self._upload(expected, piece)
                yield piece
                self._backend.synchronize()  # before its memory goes

    def read(self) -> dict[str, Array]:
        arrays = {name: np.empty(t.shape, value_type(t)) for name, t in self._outputs.items()}
        for piece in self.pieces():
            flat = arrays[piece.tensor.name].reshape(-1)
            self._backend.download(piece.values.ptr, flat[piece.first :][: piece.count])
        return arrays

    def _chunks(self) -> Iterator[Chunk]:
        with np.errstate(all="ignore"):
            return iter(list(self._problem.reference(self._sample)))

    def _compute_whole(self) -> list[Piece]:
        pieces = {name: self._allocate(t, 0, t.count) for name, t in self._outputs.items()}

        def deliver(chunk: Chunk) -> Counter[str]:
            delivered: Counter[str] = Counter()
            for expected in _evaluate(chunk):
                self._upload(expected, pieces[expected.tensor])
                delivered[expected.tensor] += expected.values.size
            return delivered

        delivered = sum(self._pool.map(deliver, self._chunks()), Counter[str]())
        assert all(delivered[name] == piece.count for name, piece in pieces.items())
        return list(pieces.values())

    def _allocate(self, tensor: Tensor, first: int, count: int) -> Piece:
        values = self._backend.allocate(count * value_type(tensor).itemsize)
        bounds = () if tensor.exact else self._sample.bounds
        errors = {bound: self._backend.allocate(4 * count) for bound in bounds}
        otherwise = self._backend.allocate(4 * count) if tensor.two_valued else None
        return Piece(tensor, first, count, values, errors, otherwise)

    def _upload(self, expected: Expected, piece: Piece) -> None:
        dtype, offset = value_type(piece.tensor), expected.first - piece.first
        assert 0 <= offset <= piece.count - expected.values.size
        parts: list[tuple[Memory, Array, Any]] = [(piece.values, expected.values, dtype)]
        parts += [(memory, expected.errors[b], np.float32) for b, memory in piece.errors.items()]
        if piece.otherwise and expected.otherwise is not None:
            parts.append((piece.otherwise, expected.otherwise, dtype))
        with np.errstate(all="ignore"):
            for memory, array, kind in parts:
                values = np.ascontiguousarray(np.broadcast_to(array, expected.values.shape), kind)
                self._backend.upload(memory.ptr + offset * values.itemsize, values)


def _evaluate(chunk: Chunk) -> list[Expected]:
    with np.errstate(all="ignore"):  # NaN and infinity are results like any other
        return list(chunk())
