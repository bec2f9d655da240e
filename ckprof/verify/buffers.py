"""Holds a tensor in device memory, as sets of storage that each lie between guard bands."""

from collections.abc import Iterable

import numpy as np

from ckprof.backends.base import Backend, Memory
from ckprof.core.dtypes import Array
from ckprof.core.plan import round_up
from ckprof.core.tensor import UNWRITTEN_BYTE, Role, Tensor

GUARD_BYTES = 4096
NAN_BYTE = 0xFF  # around inputs, so that a stray read spoils the result
MARK_BYTE = 0xA5  # around outputs, where a stray NaN must show too


def slot_bytes(tensor: Tensor, guard: int = GUARD_BYTES) -> int:
    used = tensor.dtype.nbytes(tensor.offset) + tensor.span_bytes
    if guard:
        return round_up(used, 256) + 2 * guard
    # compute-sanitizer takes a cp.async of a row's last few bytes for one of all 16.
    return round_up(used, 16 if tensor.row_stride else 1)


def footprint(tensors: Iterable[Tensor]) -> int:
    """Returns the least device memory, which is one set and a pristine copy of each input."""
    return sum(slot_bytes(tensor) * (2 if tensor.is_read else 1) for tensor in tensors)


class Buffer:
    """Set 0 is the one that is checked. Padding holds the guards' byte too."""

    def __init__(self, backend: Backend, tensor: Tensor, sets: int, guard: int) -> None:
        self._backend, self.tensor, self.guard = backend, tensor, guard
        self.lead = guard + tensor.dtype.nbytes(tensor.offset)  # bytes before the first element
        self.layout = tensor.dtype, tensor.count, tensor.span, self.lead
        self.guard_byte = NAN_BYTE if tensor.role is Role.INPUT else MARK_BYTE
        self.slot_bytes = slot_bytes(tensor, guard)
        self._memory = backend.allocate(self.slot_bytes * sets)
        self.slot = self._memory.ptr
        self.address = self.slot + self.lead
        self.addresses = [self.address + i * self.slot_bytes for i in range(sets)]
        backend.fill(self.slot, self.guard_byte, self.slot_bytes * sets)

    def pristine(self, values: Array) -> Memory:
        """Returns a slot that holds `values`, to restore from."""
        memory = self._backend.allocate(self.slot_bytes)
        self._backend.fill(memory.ptr, self.guard_byte, self.slot_bytes)
        self._backend.upload(memory.ptr + self.lead, self._padded(values))
        return memory

    def restore(self, pristine: Memory | None) -> None:
        if pristine:
            self._backend.copy(self.slot, pristine.ptr, self.slot_bytes)
        else:
            self._backend.fill(self.slot, self.guard_byte, self.slot_bytes)
            if self.tensor.partial:
                self._backend.fill(self.address, UNWRITTEN_BYTE, self.tensor.span_bytes)

    def spread(self) -> None:
        """Copies set 0 to all the others."""
        filled, whole = self.slot_bytes, self.slot_bytes * len(self.addresses)
        while filled < whole:
            self._backend.copy(self.slot + filled, self.slot, min(filled, whole - filled))
            filled *= 2

    def read(self) -> Array:
        storage = np.empty(self.tensor.span, self.tensor.dtype.numpy)
        return self._elements(self._backend.download(self.address, storage)).reshape(
            self.tensor.shape
        )

    def write(self, values: Array) -> None:
        self._backend.upload(self.address, np.ascontiguousarray(self._padded(values)))

    def element(self, index: int) -> Array:
        offset = np.dot(np.unravel_index(index, self.tensor.extents), self.tensor.strides)
        address = self.address + self.tensor.dtype.nbytes(int(offset))
        return self._backend.download(address, np.empty((), self.tensor.dtype.numpy))

    def _padded(self, values: Array) -> Array:
        if self.tensor.span == self.tensor.count:
            return values
        storage = np.full(self.tensor.span_bytes, self.guard_byte, np.uint8).view(values.dtype)
        self._elements(storage)[...] = values.reshape(self.tensor.extents)
        return storage

    def _elements(self, storage: Array) -> Array:
        strides = [stride * storage.itemsize for stride in self.tensor.strides]
        return np.ndarray(self.tensor.extents, storage.dtype, storage, strides=strides)
