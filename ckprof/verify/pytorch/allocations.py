"""Poisons and guards the tensors that a PyTorch extension allocates for itself.

PyTorch would hand it the memory of the last result, in which an unwritten element is right.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ckprof.verify.buffers import GUARD_BYTES, MARK_BYTE, NAN_BYTE
from ckprof.verify.pytorch.inputs import span_of


class Allocations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[Any] = []
        # Any integer may be right, but no element is right with both of these bytes.
        self._integer_bytes = itertools.cycle([MARK_BYTE, 0])

    def watch(self, call: Callable[[], None]) -> None:
        self._blocks.clear()
        self._integer_byte = next(self._integer_bytes)
        with self:
            call()

    def faults(self) -> list[str]:
        """Checks the guard bands of the last call, which must have ended."""
        return [
            f"it wrote {side} a tensor of {block.numel() - 2 * GUARD_BYTES:,} bytes that it made"
            for block in self._blocks
            for side, guard in (("before", block[:GUARD_BYTES]), ("past", block[-GUARD_BYTES:]))
            if guard.ne(MARK_BYTE).any()
        ]

    def __torch_dispatch__(
        self, operator: Any, types: Any, ordered: Sequence[Any] = (), named: Any = None
    ) -> Any:
        result = operator(*ordered, **named or {})
        is_new = torch.is_tensor(result) and not operator._schema.returns[0].alias_info
        if not is_new or result.layout is not torch.strided or not result.numel():
            return result
        if result.device.type == "cpu" and result.is_pinned():
            return result
        nbytes = span_of(result.shape, result.stride()) * result.element_size()
        block = result.new_full([nbytes + 2 * GUARD_BYTES], MARK_BYTE, dtype=torch.uint8)
        self._blocks.append(block)
        memory = block[GUARD_BYTES:-GUARD_BYTES]
        memory.fill_(NAN_BYTE if result.is_floating_point() else self._integer_byte)
        moved = memory.view(result.dtype).as_strided(result.shape, result.stride())
        return moved if "empty" in operator.name() else moved.copy_(result)
