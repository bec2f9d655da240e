"""Makes the references of gated and grouped GEMMs from those of plain ones."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ckprof.core.dtypes import U
from ckprof.core.problem import Chunk, Expected, Sample
from ckprof.ops.matmul.activations import Activation
from ckprof.ops.matmul.description import Matmul
from ckprof.ops.matmul.problems import reference

_ROWS = 1024  # of a group, for one thread


def chunks(p: Matmul, sample: Sample) -> Iterator[Chunk]:
    if p.groups:
        return _grouped(p, sample)
    if not p.up:
        return reference.chunks(*in_one_piece(p, sample))
    gates = reference.chunks(replace(p, up=None), sample)
    ups = reference.chunks(replace(p, b=p.up, up=None, activation=Activation()), sample)
    return (partial(_joined, *pair) for pair in zip(gates, ups, strict=True))


def in_one_piece(p: Matmul, sample: Sample) -> tuple[Matmul, Sample]:
    """Returns the same GEMM and data, with any parts of b joined."""
    if not p.b.parts:
        return p, sample
    b = np.concatenate([sample.inputs[part.name] for part in p.b.parts])
    return replace(p, b=p.b._replace(parts=())), replace(sample, inputs={**sample.inputs, "b": b})


def _joined(of_gate: Chunk, of_up: Chunk) -> list[Expected]:
    (gate,), (up,) = of_gate(), of_up()
    values, gate_size, up_size = gate.values * up.values, np.abs(gate.values), np.abs(up.values)
    errors = {
        bound: error * (up_size + up.errors[bound]) + gate_size * (up.errors[bound] + U * up_size)
        for bound, error in gate.errors.items()
    }
    return [replace(gate, values=values, errors=errors)]


def within_group(p: Matmul, sample: Sample, group: int, rows: slice) -> tuple[Matmul, Sample]:
    """Returns the plain GEMM and the data that give those rows of d."""
    of_groups = (name for name in sample.inputs if name not in ("a", "scale_a", "offsets"))
    own = {name: sample.inputs[name][group] for name in of_groups}
    own["a"] = sample.inputs["a"][rows]
    if p.scales:
        own["scale_a"] = sample.inputs["scale_a"][:, rows]
    return replace(p, m=len(own["a"]), groups=None), replace(sample, inputs=own)


def _grouped(p: Matmul, sample: Sample) -> Iterator[Chunk]:
    def of_group(group: int, first: int, end: int) -> list[Expected]:
        parts = chunks(*within_group(p, sample, group, slice(first, end)))
        return [replace(x, first=x.first + first * p.n) for chunk in parts for x in chunk()]

    def unwritten(first: int, end: int) -> list[Expected]:
        errors = dict.fromkeys(sample.bounds, np.zeros(1))
        return [Expected("d", first * p.n, np.full((end - first, p.n), np.nan), errors)]

    ends = sample.inputs["offsets"].tolist()
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends, p.m])):
        function = partial(of_group, group) if group < len(ends) else unwritten
        for first in range(start, end, _ROWS):
            yield partial(function, first, min(first + _ROWS, end))
