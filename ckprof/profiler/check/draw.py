"""One draw of a problem's inputs, with its reference, for buffers that all draws share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ckprof.backends.base import Backend, Memory
from ckprof.core.dtypes import Array
from ckprof.core.tensor import Role
from ckprof.profiler.check.buffers import Buffer
from ckprof.profiler.check.checker import Checker
from ckprof.profiler.check.reference import Reference


@dataclass(frozen=True, eq=False)
class Draw:
    name: str
    inputs: Mapping[str, Array]
    pristine: Mapping[str, Memory]  # the inputs on the device, with their guard bands
    reference: Reference | None = None
    checker: Checker | None = None


def self_test(backend: Backend, buffers: Mapping[str, Buffer], draw: Draw) -> Iterator[str]:
    """Warns of each output that a kernel could get right with no arithmetic. It overwrites them."""
    assert draw.checker
    for name, buffer in buffers.items():
        tensor = buffer.tensor
        if not tensor.is_written or tensor.trivial or not tensor.count:
            continue
        stand_ins: dict[str, Memory | None] = {"zeros": None}
        if tensor.role is Role.IN_PLACE:
            stand_ins["the untouched input"] = draw.pristine[name]
        for other, pristine in draw.pristine.items():
            if other != name and _lie_alike(buffer, buffers[other]):
                stand_ins[f"a copy of the input {other}"] = pristine
        for what, source in stand_ins.items():
            if source:
                backend.copy(buffer.address, source.ptr + buffer.lead, tensor.span_bytes)
            else:
                backend.fill(buffer.address, 0, tensor.span_bytes)
            if draw.checker.passes(name):
                yield f"the check proves nothing of {name}: {what} would pass"
                break


def _lie_alike(*buffers: Buffer) -> bool:
    return len({(b.tensor.dtype, b.tensor.count, b.tensor.span, b.lead) for b in buffers}) == 1
