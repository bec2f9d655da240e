"""Plans what comes before a GEMM with 4-bit weights: their repacking, and any reordering of a."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ckprof.core.dtypes import DType
from ckprof.core.plan import Kernel, KernelLaunch, Plan, Pointer, ceil_div, scratch_bytes
from ckprof.core.symbols import int64
from ckprof.core.target import Target
from ckprof.core.tensor import Role, Tensor
from ckprof.ops.matmul.description import Matmul
from ckprof.ops.matmul.four_bit import slab
from ckprof.ops.matmul.four_bit.checkpoint import INT4PACK, Checkpoint

_REPACK, _ACT_ORDER, _DEQUANTIZE = (
    Path(__file__).with_name("four_bit") / f"{name}.cu"
    for name in ("repack", "act_order", "dequantize")
)
_THREADS = 128
_SPARE_SLABS = 3  # as many as the tallest tile may read past the last


def after_repacking(p: Matmul, plan_of: Callable[[Matmul], Plan]) -> Plan:
    """Returns the whole plan of a GEMM that has been flipped, so that its a is the weights.

    The setup is the same for every instance, so a bound function keeps one copy of its result.
    PyTorch's packing has no setup: a graph holds it, and may get other weights at any call.
    """
    weights = p.a.checkpoint
    assert weights
    if not p.k:
        return without_slabs(plan_of(p))
    experts = math.prod(weights.experts)
    blocks = experts * slab.count(weights, p.m) + _SPARE_SLABS
    order = Tensor("order", DType.INT32, (experts, p.k), Role.SCRATCH) if weights.g_idx else None
    constants = weights.constants | slab.constants(weights)
    kernel = Kernel.of(_REPACK, "repack_weights", **constants, stacked=p.stacked)
    both = weights.argument(), ((p.up and p.up.checkpoint) or weights).argument()
    arguments = slab.argument(weights, p.m), *both, Pointer(order.name if order else None), experts
    repack = KernelLaunch(kernel, (blocks,), (_THREADS,), arguments)
    slabs = (scratch_bytes(slab.SLABS, blocks * slab.nbytes(weights)),)
    before = (
        Plan((repack,), (), slabs) if weights.packing == INT4PACK else Plan((), (repack,), slabs)
    )
    if order:
        p, sorting = _in_order(p, weights, order)
        before = sorting.then(before)
    return before.then(plan_of(p))


def without_slabs(plan: Plan) -> Plan:
    """Returns the whole plan of a kernel that reads no slab, but still has a pointer to them."""
    return plan.then(Plan((), scratch=(scratch_bytes(slab.SLABS, 16),)))


def repacking_us(p: Matmul, target: Target) -> float:
    """Returns the time of what `after_repacking` adds to each call."""
    is_timed = p.a.checkpoint and p.a.checkpoint.packing == INT4PACK
    return target.copy_us(2 * p.a.nbytes) if is_timed else 0


def _in_order(p: Matmul, weights: Checkpoint, order: Tensor) -> tuple[Matmul, Plan]:
    """Returns the GEMM on a copy of the activations with k sorted, and the plan that makes it."""
    assert weights.g_idx
    given, experts = p.b.tensor, order.shape[0]
    copy = Tensor("sorted", p.dtype, given.shape, Role.SCRATCH)
    sort = KernelLaunch(
        Kernel.of(_ACT_ORDER, "sort_terms", input=p.dtype.cuda),
        (ceil_div(p.k, _THREADS), experts),
        (_THREADS,),
        (Pointer(order.name), Pointer(weights.g_idx.name), p.k),
    )
    rows = Pointer(copy.name), Pointer(given.name), int64(given.strides[1])
    offsets = Pointer(p.groups.offsets.name if p.groups else None)
    gather = KernelLaunch(
        Kernel.of(_ACT_ORDER, "gather_terms", input=p.dtype.cuda),
        (p.n, ceil_div(p.k, 8 * _THREADS)),
        (_THREADS,),
        (*rows, Pointer(order.name), offsets, experts, p.k),
    )
    return replace(p, b=p.b._replace(tensor=copy)), Plan((gather,), (sort,), (order, copy))


def dequantizing(weights: Checkpoint, target: Tensor, first_row: int = 0) -> KernelLaunch:
    """Returns the launch that writes the weights in 16 bits, from that row of `target` on."""
    place = Pointer(target.name, target.dtype.nbytes(first_row * weights.k))
    kernel = Kernel.of(_DEQUANTIZE, "dequantize", **weights.constants)
    return KernelLaunch(kernel, (weights.n,), (_THREADS,), (place, weights.argument()))
