"""Runs `reference.py` on the GPU, and picks strips of queries for the host to verify."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ckprof.core.plan import Kernel, KernelLaunch, Plan, Pointer, ceil_div
from ckprof.core.problem import STANDARD, DeviceReference
from ckprof.ops.attention.heads import HeadsProblem
from ckprof.ops.attention.reference import OneSequence, Terms

_SOURCE = Path(__file__).with_suffix(".cu")
_STRIP, _THREADS = 16, 256


def of(p: HeadsProblem, sequences: Sequence[OneSequence]) -> DeviceReference:
    """Each of the sequences has a query."""
    checks = [
        partial(each.expected, p, row // _STRIP * _STRIP, _STRIP)
        for each in (sequences[0], *sequences[1:][-1:])
        for row in (0, len(each.q) // 2, len(each.q) - 1)
    ]
    return DeviceReference(Plan(tuple(_launch(p, each) for each in sequences)), checks)


def _launch(p: HeadsProblem, sequence: OneSequence) -> KernelLaunch:
    q, k, v = sequence.q, sequence.k, sequence.v
    (rows, heads, width), (keys, kv_heads, _) = q.shape, k.shape
    inputs = (
        (Pointer(name, p.dtype.nbytes(first)), *np.array(x.strides[:2]) // x.itemsize)
        for name, x, first in zip("qkv", (q, k, v), sequence.firsts, strict=True)
    )
    outputs = (
        Pointer(x, 4 * sequence.start * heads * width) for x in (DeviceReference.VALUES, STANDARD)
    )
    window = min(p.window or keys, keys) if sequence.is_causal else 0
    numbers = tuple(map(np.float64, (p.score_scale, p.softcap or 0, *Terms.of(p, width))))
    arguments = *inputs, *outputs, rows, keys, heads, heads // kv_heads, window, numbers
    kernel = Kernel.of(_SOURCE, "attention_reference", input=p.dtype.cuda, head_dim=width)
    grid = (ceil_div(rows, _STRIP) * heads,)
    return KernelLaunch(replace(kernel, trusted=True), grid, (_THREADS,), arguments)
