"""Memory that the worker shares with candidates: their inputs, and room for their outputs."""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ckprof.backends.base import Backend
from ckprof.core.plan import round_up

_GAP = 4096  # bytes between two tensors


@dataclass(frozen=True)
class Slot:
    first: int  # bytes
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)


@dataclass(frozen=True)
class Layout:
    handle: bytes | str  # CUDA's for another process, or a file's path
    nbytes: int
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


class Arena:
    def __init__(self, layout: Layout, address: int | None, owner: object = None) -> None:
        self.layout, self._owner = layout, owner
        if address is None:
            memory = torch.from_file(layout.handle, True, layout.nbytes, dtype=torch.uint8)
        else:
            interface = {"shape": (layout.nbytes,), "typestr": "|u1", "version": 2}
            interface["data"] = address, False
            memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))

        def view(slot: Slot) -> Any:
            flat = memory[slot.first :][: slot.nbytes].view(slot.dtype)
            return flat.as_strided(slot.shape, slot.strides)

        self.inputs, self.outputs = [*map(view, layout.inputs)], [*map(view, layout.outputs)]

    @classmethod
    def made(cls, inputs: Sequence[Any], outputs: Sequence[Any], backend: Backend) -> "Arena":
        """For tensors like these. Inputs keep the order of their axes in memory."""
        slots, end = [], _GAP
        for place, tensor in enumerate([*inputs, *outputs]):
            form = torch.preserve_format if place < len(inputs) else torch.contiguous_format
            strides = torch.empty_like(tensor, device="meta", memory_format=form).stride()
            slots.append(Slot(end, tensor.dtype, tuple(tensor.shape), strides))
            end = round_up(end + slots[-1].nbytes, _GAP) + _GAP
        parts = end, tuple(slots[: len(inputs)]), tuple(slots[len(inputs) :])
        if backend.target.emulated:
            file = tempfile.TemporaryFile()  # noqa: SIM115  # it has no name to leave behind
            file.truncate(end)
            return cls(Layout(f"/proc/{os.getpid()}/fd/{file.fileno()}", *parts), None, file)
        from cupy.cuda import runtime

        memory = backend.allocate(end)
        return cls(Layout(runtime.ipcGetMemHandle(memory.ptr), *parts), memory.ptr, memory)

    @classmethod
    def opened(cls, layout: Layout) -> "Arena":
        if isinstance(layout.handle, str):
            return cls(layout, None)
        from cupy.cuda import runtime

        return cls(layout, runtime.ipcOpenMemHandle(layout.handle))
