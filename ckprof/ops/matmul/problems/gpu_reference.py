"""`reference.py` on the GPU, for the commonest products, and the host's rows that hold it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ckprof.core.plan import Kernel, KernelLaunch, Plan, Pointer
from ckprof.core.problem import STANDARD, Chunk, DeviceReference, Expected, Sample
from ckprof.ops.gelu import formula
from ckprof.ops.matmul.problems import reference
from ckprof.ops.matmul.product import Product, view

_SOURCE = Path(__file__).with_suffix(".cu")
_TILE, _THREADS = 64, 256
_BOUNDS = STANDARD, reference.UNFUSED, reference.EAGER
_ROWS, _COLUMNS = 6, 1024  # of a spot check


def of(p: Product, sample: Sample) -> DeviceReference | None:
    activation = p.activation
    is_plain = activation.name in ("none", "gelu", "relu") and activation.arg1 == 1
    if not is_plain or p.by_row or p.a.sparse or p.c or p.dtype.is_integer or not p.k:
        return None
    if p.up or p.groups or p.scales:
        return None
    types = {"input": p.dtype.cuda, "bias": (p.bias or p.d.tensor).dtype.cuda}
    numbers = (
        np.float32(p.alpha),
        reference.sum_factor(p, sample.fill),
        reference.underflow_error(p),
        activation.slope,
        formula.error_share(activation.fast_math),
        p.out_dtype.roundoff,
        p.out_dtype.smallest_subnormal,
    )
    arguments = (
        *map(view, (p.a, p.b)),
        Pointer(p.bias.name if p.bias else None),
        Pointer(DeviceReference.VALUES),
        *(Pointer(b if b in sample.bounds else None) for b in _BOUNDS),
        *(p.m, p.n, p.k, activation.name == "gelu", activation.name == "relu"),
        tuple(map(np.float64, numbers)),
    )
    kernel = replace(Kernel.of(_SOURCE, "reference", **types), trusted=True)
    launch = KernelLaunch(kernel, (p.tiles(_TILE, _TILE),), (_THREADS,), arguments)
    return DeviceReference(Plan((launch,)), list(_spot_checks(p, sample)))


def _spot_checks(p: Product, sample: Sample) -> Iterator[Chunk]:
    """Whole rows of the first and last batches, the outermost among them."""
    drawn = np.random.default_rng(0).integers(p.m, size=_ROWS - 2)
    rows = sorted({0, p.m - 1, *drawn.tolist()})

    def chunk(batch: int, first: int) -> list[Expected]:
        columns = slice(first, first + _COLUMNS)
        a, b = (sample.inputs[name] for name in "ab")
        a, b = (x[batch] if x.ndim == 3 else x for x in (a, b))
        inputs = {
            "a": a[:, rows] if p.a.transposed else a[rows],
            "b": b[columns] if p.b.transposed else b[:, columns],
        }
        if p.bias:
            inputs["bias"] = sample.inputs["bias"][columns]
        part = replace(p, m=len(rows), n=min(_COLUMNS, p.n - first), batches=1)
        found = [
            e for each in reference.chunks(part, replace(sample, inputs=inputs)) for e in each()
        ]
        values = np.concatenate([each.values for each in found])
        errors = {b: np.concatenate([each.errors[b] for each in found]) for b in sample.bounds}
        return [
            Expected(
                "d",
                (batch * p.m + row) * p.n + first,
                values[i],
                {bound: error[i] for bound, error in errors.items()},
            )
            for i, row in enumerate(rows)
        ]

    for batch in {0, p.batches - 1}:
        yield from (partial(chunk, batch, first) for first in range(0, p.n, _COLUMNS))
