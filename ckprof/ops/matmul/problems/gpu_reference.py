"""Runs `reference.py` on the GPU for the commonest GEMMs, and picks rows for the host to verify."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ckprof.core.plan import Argument, Kernel, KernelLaunch, Plan, Pointer
from ckprof.core.problem import STANDARD, Chunk, DeviceReference, Expected, Sample
from ckprof.ops.gelu import formula
from ckprof.ops.matmul.description import SCALE_BLOCK, Matmul, view
from ckprof.ops.matmul.problems import composite, reference

_SOURCE = Path(__file__).with_suffix(".cu")
_TILE, _THREADS = 64, 256
_BOUNDS = STANDARD, reference.UNFUSED, reference.EAGER
_ROWS, _COLUMNS = 6, 1024  # of a spot check


def of(p: Matmul, sample: Sample) -> DeviceReference | None:
    activation = p.activation
    is_plain = activation.name in ("none", "gelu", "relu") and activation.arg1 == 1
    if not is_plain or p.by_row or p.a.sparse or p.c or p.dtype.is_integer or not p.k:
        return None
    ends = sample.inputs["offsets"].tolist() if p.groups else [p.m]
    if p.up or ends[-1] < p.m:
        return None
    spans = enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends])))
    filled = [(group, rows) for group, rows in spans if rows.start < rows.stop]
    launches = tuple(_launch(p, sample, *each) for each in filled)
    if not p.groups:
        return DeviceReference(Plan(launches), list(_spot_checks(p, sample, 0)))
    checks: list[Chunk] = []
    for group, rows in filled[:: max(1, len(filled) - 1)]:  # the first and the last
        checks += _spot_checks(*composite.within_group(p, sample, group, rows), rows.start)
    return DeviceReference(Plan(launches), checks)


def _launch(p: Matmul, sample: Sample, group: int, rows: slice) -> KernelLaunch:
    """Returns the launch for one group. A GEMM with no groups counts as one group."""
    activation, top, part = p.activation, rows.start, replace(p, m=rows.stop - rows.start)
    types = {"input": p.dtype.cuda, "bias": (p.bias or p.d.tensor).dtype.cuda}
    weights = p.b.checkpoint
    numbers = (
        np.float32(p.alpha),
        reference.epilogue_error(p),
        reference.sum_factor(p, sample.fill),
        reference.lost_weights(p),
        reference.underflow_error(p),
        activation.slope,
        formula.error_share(activation.fast_math),
        p.out_dtype.roundoff,
        p.out_dtype.smallest_subnormal,
    )
    arguments = (
        view(p.a, top * p.a.tensor.strides[1]),
        weights.argument(group) if weights else view(p.b, group * p.b.tensor.strides[0]),
        *_scales(p, group, top),
        Pointer(p.bias.name if p.bias else None),
        Pointer(DeviceReference.VALUES, 4 * top * p.n),
        *(Pointer(b if b in sample.bounds else None, 4 * top * p.n) for b in _BOUNDS),
        *(part.m, p.n, p.k, activation.name == "gelu", activation.name == "relu"),
        tuple(map(np.float64, numbers)),
    )
    kernel = replace(
        Kernel.of(_SOURCE, "reference", **types | (weights.constants if weights else {})),
        trusted=True,
    )
    tiles = replace(part, groups=None).tiles(_TILE, _TILE)
    return KernelLaunch(kernel, (tiles,), (_THREADS,), arguments)


def _scales(p: Matmul, group: int, top: int) -> tuple[Argument, Argument]:
    """Returns the kernel's struct `Scales` for a and for b."""

    def scales(name: str, first: int, line_stride: int, block_stride: int, lines: int) -> Argument:
        pointer = Pointer(name if p.scales else None, 4 * first)
        return pointer, np.int64(line_stride), np.int64(block_stride), lines

    if not p.scales or p.scales.mode != "block":
        stride = 1 if p.scale_mode == "row" else 0
        return scales("scale_a", 0, stride, 0, 1), scales("scale_b", 0, stride, 0, 1)
    across, down = p.scales.b.shape[-2:]
    of_b = scales("scale_b", group * across * down, down, 1, SCALE_BLOCK)
    return scales("scale_a", top, 1, p.m, 1), of_b


def _spot_checks(p: Matmul, sample: Sample, top: int) -> Iterator[Chunk]:
    """Yields some whole rows of the first and last batches. `top` rows of d come before these."""
    drawn = np.random.default_rng(0).integers(p.m, size=_ROWS - 2)
    rows = sorted({0, p.m - 1, *drawn.tolist()})

    def chunk(batch: int, first: int) -> list[Expected]:
        columns, given = slice(first, first + _COLUMNS), sample.inputs
        a, b = (x[batch] if x.ndim == 3 else x for x in (given["a"], given["b"]))
        inputs = {
            **given,
            "a": a[:, rows] if p.a.transposed else a[rows],
            "b": b[columns] if p.b.transposed else b[:, columns],
        }
        if p.b.checkpoint:
            inputs |= p.b.checkpoint.rows(given, first, first + _COLUMNS)
        if p.bias:
            inputs["bias"] = given["bias"][columns]
        if p.scale_mode in ("row", "block"):
            inputs["scale_a"] = given["scale_a"][..., rows]
            lines = SCALE_BLOCK if p.scale_mode == "block" else 1
            inputs["scale_b"] = given["scale_b"][first // lines :]
        part = replace(p, m=len(rows), n=min(_COLUMNS, p.n - first), batches=1)
        found = [
            e for each in reference.chunks(part, replace(sample, inputs=inputs)) for e in each()
        ]
        values = np.concatenate([each.values for each in found])
        errors = {b: np.concatenate([each.errors[b] for each in found]) for b in sample.bounds}
        return [
            Expected(
                "d",
                (top + batch * p.m + row) * p.n + first,
                values[i],
                {bound: error[i] for bound, error in errors.items()},
            )
            for i, row in enumerate(rows)
        ]

    for batch in {0, p.batches - 1}:
        yield from (partial(chunk, batch, first) for first in range(0, p.n, _COLUMNS))
