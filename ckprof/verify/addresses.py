"""Finds a host launcher that keeps the address of a tensor from one call to the next."""

import numpy as np

from ckprof.core.errors import MachineError, Unsupported
from ckprof.core.plan import Plan
from ckprof.verify.buffers import Buffer
from ckprof.verify.draws import Draw
from ckprof.verify.verdict import Verdict
from ckprof.verify.workload import BoundPlan, Workload

_KEPT = (
    "it keeps an address from an earlier call, as a static tensor map does: it is right on its "
    "first buffers, and wrong on the same data in others"
)


def moved_trial(
    workload: Workload, plan: Plan, first: BoundPlan, draw: Draw, bound: str
) -> Verdict:
    """Runs a plan that has just passed as `first` again, with every tensor at a new address.

    Meanwhile the old buffers hold zeros, which are safe even as indices.
    """
    backend, old = workload.backend, workload.buffers
    try:
        new = {name: Buffer(backend, each.tensor, 1, each.guard) for name, each in old.items()}
    except MachineError:
        raise Unsupported("the GPU has no room to try its launcher at other addresses") from None
    moved = workload.bind(plan, buffers=new)

    def call_elsewhere() -> None:
        for name, buffer in old.items():
            backend.copy(new[name].slot, buffer.slot, buffer.slot_bytes)
        for buffer in *old.values(), *first.scratch:
            backend.fill(buffer.address, 0, buffer.tensor.span_bytes)
        for call in *moved.setup, moved.watched, moved.collect:
            call()
        for name, buffer in old.items():
            backend.copy(buffer.slot, new[name].slot, buffer.slot_bytes)

    whole = BoundPlan((), [call_elsewhere], lambda: None, moved.scratch)
    verdict = workload.trial(whole, draw, bound)
    if verdict.faults or any(each.read().view(np.uint8).any() for each in first.scratch):
        return Verdict(verdict.error, [_KEPT, *verdict.faults])
    return verdict
