"""Holds the float64 reference in device memory. The host computes it in chunks, or the GPU does."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ckprof.backends.base import Backend, Memory
from ckprof.core.dtypes import Array, DType
from ckprof.core.errors import MachineError
from ckprof.core.fills import Fill
from ckprof.core.problem import STANDARD, Chunk, DeviceReference, Expected, Problem, Sample
from ckprof.core.tensor import Role, Tensor

_CHUNKS_AT_ONCE = 32  # where the reference does not stay on the device


class OutOfRange(Exception):
    """The reference of an edge draw is not finite in its output's type, so it is left out."""


@dataclass(frozen=True, eq=False)
class Piece:
    """Holds `count` expected elements of an output, from its `first`, in device memory."""

    tensor: Tensor
    first: int
    count: int
    values: Memory
    errors: Mapping[str, Memory]  # by bound
    otherwise: Memory | None


def value_type(tensor: Tensor) -> np.dtype[Any]:
    if tensor.exact:
        return tensor.dtype.numpy
    return np.dtype(np.float64 if tensor.dtype.bits == 64 else np.float32)


def resident_bytes(problem: Problem, bounds: int) -> int:
    def element_bytes(tensor: Tensor) -> int:
        values = value_type(tensor).itemsize * (2 if tensor.two_valued else 1)
        return values if tensor.exact else values + 4 * bounds

    return sum(t.count * element_bytes(t) for t in problem.tensors() if t.is_written)


class Reference:
    """Stays on the device where it fits, and else is computed again for every use."""

    def __init__(
        self,
        backend: Backend,
        problem: Problem,
        sample: Sample,
        pool: Executor,
        on_device: Mapping[str, int] | None,
        *,
        resident: bool,
    ) -> None:
        """With `on_device`, the inputs' addresses, the GPU computes it if the problem allows."""
        self._backend, self._problem, self._sample, self._pool = backend, problem, sample, pool
        self._outputs = {tensor.name: tensor for tensor in problem.tensors() if tensor.is_written}
        self.is_resident, self.is_from_gpu = resident, False
        self.expects_no_nan = sample.fill is Fill.NORMAL
        self._resident: list[Piece] | None = None
        if resident and on_device and (recipe := problem.device_reference(sample)):
            self._resident, self.is_from_gpu = [self._compute_on_device(recipe, on_device)], True
        elif resident:
            self._resident = self._compute_whole()

    def pieces(self) -> Iterator[Piece]:
        if self._resident is not None:
            yield from self._resident
            return
        chunks = self._chunks()
        while batch := list(itertools.islice(chunks, _CHUNKS_AT_ONCE)):
            for run in _runs(itertools.chain(*self._pool.map(_evaluate, batch))):
                count = sum(expected.values.size for expected in run)
                piece = self._allocate(self._outputs[run[0].tensor], run[0].first, count)
                list(self._pool.map(partial(self._upload, piece=piece), run))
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

    def _compute_on_device(self, recipe: DeviceReference, inputs: Mapping[str, int]) -> Piece:
        backend, (tensor,) = self._backend, self._outputs.values()
        piece = self._allocate(tensor, 0, tensor.count)
        written = {recipe.VALUES: piece.values, **piece.errors}
        floats = [Tensor(name, DType.FP32, tensor.shape, Role.OUTPUT) for name in written]
        read = [each for each in self._problem.tensors() if each.is_read]
        executable = backend.bind(recipe.plan, read + floats)
        executable.whole({**inputs, **{k: each.ptr for k, each in written.items()}}, backend.stream)
        for expected in itertools.chain(*self._pool.map(_evaluate, recipe.spot_checks)):
            for name, hosts in {recipe.VALUES: expected.values, **expected.errors}.items():
                # The order of a float64 sum moves it by a sliver of the error that a kernel may
                # have. A baseline's wider bound is held to the same sliver of itself.
                allowed = expected.errors.get(name, expected.errors[STANDARD])
                slack = allowed * 2.0**-10 + DType.FP32.smallest_subnormal
                found = np.empty(hosts.shape, np.float32)
                backend.download(written[name].ptr + 4 * expected.first, found)
                if not np.allclose(found, hosts, rtol=2.0**-23, atol=slack, equal_nan=True):
                    raise MachineError(
                        f"the GPU's reference differs from the host's near element "
                        f"{expected.first} of {tensor.name}; use --host-reference"
                    )
        return piece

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
            if self._sample.at_edge and not np.isfinite(expected.values).all():
                raise OutOfRange
            for memory, array, kind in parts:
                values = np.ascontiguousarray(np.broadcast_to(array, expected.values.shape), kind)
                self._backend.upload(memory.ptr + offset * values.itemsize, values)


def _runs(parts: Iterable[Expected]) -> list[list[Expected]]:
    """Joins neighbours, since each piece costs allocations and a wait."""
    runs: list[list[Expected]] = []
    for part in sorted(parts, key=lambda each: (each.tensor, each.first)):
        last = runs[-1][-1] if runs else None
        if last and (last.tensor, last.first + last.values.size) == (part.tensor, part.first):
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs


def _evaluate(chunk: Chunk) -> list[Expected]:
    with np.errstate(all="ignore"):  # NaN and infinity are results like any other
        return list(chunk())
