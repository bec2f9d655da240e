"""Matches layer norms and RMS norms, alone or after an add."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from torch.fx import Node

from ckprof.graphs.formulas import DEFAULT_EPSILONS, ELEMENTWISE, ROW_WISE, Run, agree, normalized
from ckprof.graphs.match import Match, Operand, Output, Unfit, type_of
from ckprof.graphs.nodes import are_equal, arguments_of, example, is_plain_tensor, name_of, value_of

_WHOLE = {"layer_norm", "rms_norm", "group_norm"}
_REDUCTIONS = {"mean", "sum", "var"}
_INPUTS = "x", "gamma", "beta"
_NEUTRAL = [np.ones(1), np.zeros(1)]  # a weight and a bias
_MAGNITUDES = np.logspace(-8, 4, 7)  # of the probe's rows, so that every epsilon shows
_MOST_STEPS = 12  # from a norm's input to its root


def is_anchor(node: Node) -> bool:
    """Says whether it is a norm, or the root of a mean that one is spelled out with."""
    name = name_of(node)
    takes_root = name in ("rsqrt", "sqrt") or (name == "pow" and node.args[1:] == (-0.5,))
    return name in _WHOLE or (takes_root and bool(_inputs_of(node)))


def _inputs_of(anchor: Node) -> list[Node]:
    """Returns the nodes that may be the input of a norm with this anchor, the nearest first."""
    is_whole, found, node = name_of(anchor) in _WHOLE, list[Node](), anchor
    for _ in range(_MOST_STEPS):
        tensors = [each for each in node.all_input_nodes if is_plain_tensor(each)]
        if not tensors or (
            node is not anchor and name_of(node) not in {*ELEMENTWISE, *_REDUCTIONS}
        ):
            break
        is_whole |= name_of(node) in _REDUCTIONS
        node = tensors[0]
        found += [node] if is_whole else []
    return found


def norm(anchor: Node) -> Match:
    """Returns the largest norm with this anchor, or raises Unfit."""
    found = [match for x in _inputs_of(anchor) for match in _norms_of(x, anchor)]
    if not found:
        raise Unfit("it is neither a layer norm nor an RMS norm of the last axis")
    for match in sorted(found, key=lambda match: -len(match.nodes)):
        with suppress(Unfit):
            match.check()
            break
    return match


def _norms_of(x: Node, anchor: Node) -> Iterator[Match]:
    value = value_of(x)
    width = example(value.shape[-1]) if value.dim() >= 2 else 0
    if not width or not value.dtype.is_floating_point:
        return
    rows = _MAGNITUDES[:, None] * np.random.default_rng(0).normal(0.5, 1, (len(_MAGNITUDES), width))
    run = Run(x, probe := rows.reshape(*[1] * (value.dim() - 2), -1, width), ROW_WISE)
    for y, found in run.results():
        if anchor not in (nodes := run.leading_to(y)):
            continue
        vectors = [each for each in run.vectors if not nodes.isdisjoint(each.users)]
        epsilons = dict.fromkeys([*sorted(run.numbers), *DEFAULT_EPSILONS])
        for rms, epsilon in itertools.product((True, False), (e for e in epsilons if 0 <= e < 1)):
            z = normalized(probe, epsilon, rms=rms)
            for order in itertools.permutations(vectors) if len(vectors) <= 2 else ():
                gamma, beta = [run.vectors[each] for each in order] + _NEUTRAL[len(order) :]
                if agree(found, z * gamma + beta, np.abs(z).max(-1, keepdims=True)):
                    given = dict(zip(_INPUTS, map(Operand.of, (x, *order)), strict=False))
                    yield _match(given, y, nodes, anchor, {"rms": rms, "epsilon": epsilon})


def _match(
    inputs: dict[str, Operand],
    y: Node,
    nodes: frozenset[Node],
    anchor: Node,
    fields: dict[str, object],
) -> Match:
    x, weight = inputs["x"].value, inputs.get("gamma", inputs["x"]).value
    types = {
        "dtype": type_of(x),
        "weight_dtype": type_of(weight),
        "out_dtype": type_of(value_of(y)),
    }
    if "beta" in inputs and inputs["beta"].value.dtype != weight.dtype:
        raise Unfit("its weight and its bias differ in type")
    fields = {**fields, **types, "n": x.shape[-1], "residual": False}
    return Match("layernorm", fields, inputs, {y: Output("y")}, nodes, (anchor,))


def after_add(match: Match) -> Iterator[Match]:
    (s,) = match.inputs["x"].nodes
    terms = name_of(s) == "add" and arguments_of(s, lambda input, other: (input, other))
    like = value_of(s)
    if not terms or not all(is_plain_tensor(x) and value_of(x).dtype == like.dtype for x in terms):
        return
    if all(are_equal(value_of(x).shape, like.shape) for x in terms):
        write_sum = not s.users.keys() <= match.nodes
        yield replace(
            match,
            fields={**match.fields, "residual": True, "write_sum": write_sum},
            inputs={**match.inputs, "x": Operand.of(terms[0]), "residual": Operand.of(terms[1])},
            outputs={**match.outputs, **({s: Output("s")} if write_sum else {})},
            nodes=match.nodes | {s},
        )
