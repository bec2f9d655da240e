"""Matches GEMMs: alone, with an epilogue, as a gate, and as layers that share an input."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import methodcaller
from typing import Any, cast

import torch
from torch.fx import Node

from ckprof.core.dtypes import DType
from ckprof.graphs.formulas import activation_after
from ckprof.graphs.match import Match, Operand, Output, Unfit, type_of
from ckprof.graphs.nodes import (
    RESHAPES,
    SLICES,
    are_equal,
    arguments_of,
    is_plain_tensor,
    is_vector,
    name_of,
    only_user,
    source_of,
    value_of,
)
from ckprof.ops.matmul.problems.dense import PART_NAMES, PART_UNIT

_NO_WEIGHT = "neither factor is a matrix of weights"


def plain(node: Node) -> Match:
    """Returns the match of a product with its bias, or raises Unfit."""
    if (name := name_of(node)) not in _FORMS:
        raise Unfit("ckprof has no convolution" if "conv" in str(name) else _NO_WEIGHT)
    if not is_plain_tensor(node) or not (match := arguments_of(node, partial(_FORMS[name], node))):
        raise Unfit("it has arguments that ckprof's kernels do not take")
    if match.leader.dim() < 2:
        raise Unfit("its input is a vector")
    return cast(Match, match)


def _layer(node: Node, a: Any, b: Any, bias: Any, *, k_last: bool, rank: int = 2) -> Match:
    first, weight, out = Operand.of(a), Operand.of(b), value_of(node)
    shape, source = weight.value.shape, source_of(b)
    is_fixed = all(isinstance(extent, int) for extent in shape)
    # Tuning for the shape of what is no weight would be in vain.
    if len(shape) != rank or not (
        is_fixed or (source.op == "placeholder" and source is not source_of(a))
    ):
        raise Unfit(_NO_WEIGHT)
    n, k = shape[-2:] if k_last else shape[-2:][::-1]
    if not weight.value.is_contiguous():
        weight, k_last = weight.then(lambda x: x.mT), not k_last
    if not weight.value.is_contiguous():
        raise Unfit("its weights are not contiguous")
    fields = {"n": n, "k": k, "layout": "NT" if k_last else "NN", "dtype": type_of(out)}
    inputs = {"a": first, "b": weight}
    if first.value.dtype.itemsize > 1:
        inputs = {name: each.cast(out.dtype) for name, each in inputs.items()}
    if bias is not None:
        if not is_vector(bias, n):
            raise Unfit("its bias is no vector")
        inputs["bias"], fields["bias"] = Operand.of(bias).cast(out.dtype), True
    return Match("gemm", fields, inputs, {node: Output("d")}, frozenset([node]), (node,))


def _linear(node: Node, input: Any, weight: Any, bias: Any = None) -> Match:
    return _layer(node, input, weight, bias, k_last=True)


def _addmm(node: Node, input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Match:
    if alpha != 1 or beta not in (0, 1):
        raise Unfit("it is scaled by alpha or beta")
    return _layer(node, mat1, mat2, input if beta else None, k_last=False)


def _matmul(node: Node, input: Any, other: Any) -> Match:
    match = _layer(node, input, other, None, k_last=False)
    total, bias = _other_operand(node, "add")
    if not total or not is_vector(bias, match.fields["n"]) or bias > node:
        return match
    biased = _layer(node, input, other, bias, k_last=False)
    return replace(biased, outputs={total: Output("d")}, nodes=match.nodes | {total})


def _grouped_mm(
    node: Node, input: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Match:
    match = _layer(node, input, mat2, None, k_last=False, rank=3)
    fields, groups = dict(match.fields), value_of(mat2).shape[0]
    is_usual = fields.pop("layout") == "NT" and fields["dtype"].bits == 16 and bias is None
    if not (is_usual and match.leader.dim() == 2 and is_vector(offs, groups)):
        raise Unfit("grouped GEMMs take rows in 16 bits, weights with k contiguous, and no bias")
    inputs = {**match.inputs, "offsets": Operand.of(offs)}
    return replace(match, op="grouped-gemm", fields=fields | {"groups": groups}, inputs=inputs)


def _scaled_mm(
    node: Node,
    input: Any,
    mat2: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Match:
    match = _layer(node, input, mat2, bias, k_last=False)
    scales = {"scale_a": Operand.of(scale_a), "scale_b": Operand.of(scale_b)}
    (m, _), n, (of_a, of_b) = (
        match.leader.shape,
        match.fields["n"],
        (x.value for x in scales.values()),
    )
    by_row = are_equal((*of_a.shape, *of_b.shape), (m, 1, 1, n))
    has_scales = by_row or are_equal((of_a.numel(), of_b.numel()), (1, 1))
    types = [each.value.dtype for each in (match.inputs["a"], match.inputs["b"], *scales.values())]
    if types != [torch.float8_e4m3fn] * 2 + [torch.float32] * 2 or not has_scales or scale_result:
        raise Unfit("scaled GEMMs take e4m3, with an fp32 scale for each tensor or each row")
    fields = {"dtype": DType.FP8_E4M3, "out_dtype": match.fields["dtype"]}
    return replace(
        match,
        fields={**match.fields, **fields, "scale": "row" if by_row else "tensor"},
        inputs={**match.inputs, **{k: x.then(lambda x: x.reshape(-1)) for k, x in scales.items()}},
        rival="fast-accum" if use_fast_accum else "torch",
    )


def _int4pack_mm(node: Node, input: Any, mat2: Any, group_size: Any, scales: Any) -> Match:
    inputs = {"a": Operand.of(input), "b": Operand.of(mat2), "scale_b": Operand.of(scales)}
    if not are_equal(value_of(mat2).shape[2:], (32, 4)):
        raise Unfit("its weights were not packed with 8 inner tiles")
    fields = {"n": value_of(node).shape[-1], "k": value_of(input).shape[-1], "weights": "int4"}
    fields |= {"packing": "int4pack", "group_size": value_of(group_size)}
    fields |= {"layout": "NT", "dtype": type_of(value_of(node))}
    return Match("gemm", fields, inputs, {node: Output("d")}, frozenset([node]), (node,))


# Each takes a node, and then that node's own arguments.
_FORMS: Mapping[str | None, Callable[..., Match]] = {
    "linear": _linear,
    "addmm": _addmm,
    "matmul": _matmul,
    "_grouped_mm": _grouped_mm,
    "_scaled_mm": _scaled_mm,
    "_weight_int4pack_mm": _int4pack_mm,
}


def _other_operand(x: Node, name: str) -> tuple[Node | None, Any]:
    """Returns the one user of x, if it is an add or a mul in x's type, and its other operand."""
    user = only_user(x, [name])
    operands = user and arguments_of(user, lambda input, other: (input, other))
    if not operands or not is_plain_tensor(user) or value_of(user).dtype != value_of(x).dtype:
        return None, None
    return user, operands[operands[0] is x]


def _ending_in(match: Match, x: Node, result: Node, nodes: frozenset[Node]) -> Match:
    """Returns the match with an epilogue from x, which is its product or a view of that."""
    return replace(match, nodes=match.nodes | nodes | {x}, bypassed={result: x})


def _product_or_view(match: Match) -> Node:
    (product,) = match.outputs
    view = only_user(product, RESHAPES)
    return view if view and value_of(view).dtype == value_of(product).dtype else product


def activated(match: Match) -> Iterator[Match]:
    x = _product_or_view(match)
    if match.op == "gemm" and (found := activation_after(x)):
        name, result, nodes = found
        yield replace(
            _ending_in(match, x, result, nodes), fields={**match.fields, "activation": name}
        )


def with_residual(match: Match) -> Iterator[Match]:
    x = _product_or_view(match)
    total, residual = _other_operand(x, "add")
    is_dense = match.op == "gemm" and match.inputs.keys() <= {"a", "b", "bias"}
    if not (is_dense and total and residual is not x and is_plain_tensor(residual)):
        return
    like = value_of(residual)
    if like.dtype == value_of(x).dtype and are_equal(like.shape, value_of(x).shape):
        c = Operand.of(residual).then(methodcaller("reshape", -1, int(match.fields["n"])))
        larger = _ending_in(match, x, total, frozenset([total]))
        inputs, fields = {**match.inputs, "c": c}, {**match.fields, "beta": 1.0}
        yield replace(larger, inputs=inputs, fields=fields, alternative=match)


def gated(match: Match, products: Mapping[Node, Match]) -> Iterator[Match]:
    """Matches a product as a gate, or as both a gate and its values. `products` are by result."""
    (product,) = match.outputs
    if match.fields["dtype"].bits != 16 or match.inputs.keys() - {"a", "b", "offsets"}:
        return
    whole = _with_rows_zeroed(product) or product
    halves = _halves(whole)
    for gate in product, *halves:
        if not (found := activation_after(gate)):
            continue
        name, result, nodes = found
        total, up = _other_operand(result, "mul")
        if total and isinstance(up, Node) and up is not gate:
            if gate in halves and up in halves and halves[gate] != halves[up]:
                both = _of_halves(match, halves[gate], (gate, up))
            else:
                both = _of_two(match, products.get(up)) if gate is product else None
            if both:
                is_grouped = match.op == "grouped-gemm"
                yield replace(
                    both,
                    op=match.op if is_grouped else "gemm-gated",
                    fields={**both.fields, "activation": name}
                    | ({"gated": True} if is_grouped else {}),
                    outputs={total if whole is product else product: Output("d")},
                    bypassed={} if whole is product else {total: whole},
                    nodes=both.nodes | nodes | {total},
                )


def _with_rows_zeroed(product: Node) -> Node | None:
    """Returns a node that sets some of its rows to zero, which may as well follow the gate."""
    fill = only_user(product, ["masked_fill"])
    given = fill and arguments_of(fill, lambda input, mask, value: (input, mask, value))
    is_by_row = given and given[0] is product and are_equal(value_of(given[1]).shape[-1:], [1])
    return fill if given and is_by_row and given[2] == 0 else None


def _halves(product: Node) -> dict[Node, int]:
    """Returns the views of a product that are its first or second half, with 0 or 1."""
    whole, found = value_of(product), {}
    *rows, n = whole.shape
    waiting = [product]
    while waiting:
        for user in (each for each in waiting.pop().users if name_of(each) in SLICES):
            waiting.append(user)
            if is_plain_tensor(user):
                view = value_of(user)
                layout = *view.shape, *view.stride(), view.storage_offset()
                for half in 0, 1:
                    if n % 2 == 0 and are_equal(
                        layout, (*rows, n // 2, *whole.stride(), half * n // 2)
                    ):
                        found[user] = half
    return found


def _of_halves(match: Match, gates_half: int, views: Sequence[Node]) -> Match | None:
    if match.fields.get("layout") == "NN":
        return None
    nodes, (inputs, n) = set(match.nodes), (dict(match.inputs), int(match.fields["n"]) // 2)
    for view in views:
        while view not in nodes:
            nodes.add(view)
            view = view.all_input_nodes[0]
    b = inputs.pop("b")
    inputs["b_gate"] = b.then(lambda x: x.narrow(-2, gates_half * n, n))
    inputs["b_up"] = b.then(lambda x: x.narrow(-2, n - gates_half * n, n))
    return replace(match, fields={**match.fields, "n": n}, inputs=inputs, nodes=frozenset(nodes))


def _of_two(gate: Match, up: Match | None) -> Match | None:
    def shared(match: Match) -> list[Any]:
        return [match.fields, *(x.nodes for name, x in match.inputs.items() if name != "b")]

    if not up or shared(gate) != shared(up):
        return None
    inputs = {**gate.inputs, "b_gate": gate.inputs["b"], "b_up": up.inputs["b"]}
    del inputs["b"]
    return replace(
        gate, inputs=inputs, nodes=gate.nodes | up.nodes, anchors=gate.anchors + up.anchors
    )


def together(matches: Sequence[Match]) -> Iterator[Match]:
    """Matches layers that share an input, such as q, k and v, up to three at a time."""
    groups: dict[Any, list[Match]] = {}
    for match in matches:
        is_dense = match.op == "gemm" and match.inputs.keys() <= {"a", "b", "bias"}
        if is_dense and match.fields["layout"] == "NT" and match.fields["n"] % PART_UNIT == 0:
            groups.setdefault((match.inputs["a"].nodes, match.fields["dtype"]), []).append(match)
    for group in groups.values():
        for first in range(0, len(group) - 1, len(PART_NAMES)):
            yield _joined(group[first : first + len(PART_NAMES)])


def _joined(layers: Sequence[Match]) -> Match:
    parts = tuple(int(each.fields["n"]) for each in layers)
    fields = {**layers[0].fields, "n": sum(parts), "parts": parts}
    weights = dict(zip(PART_NAMES, (each.inputs["b"] for each in layers), strict=False))
    inputs, biases = {"a": layers[0].inputs["a"], **weights}, [x.inputs.get("bias") for x in layers]

    def joined_bias(*given: Any) -> Any:
        left = iter(given)
        made = [bias and bias.make(next(left)) for bias in biases]
        like = next(each for each in made if each is not None)
        return torch.cat(
            [like.new_zeros(n) if x is None else x for x, n in zip(made, parts, strict=True)]
        )

    if any(biases):
        fields["bias"] = True
        inputs["bias"] = Operand(tuple(bias.nodes[0] for bias in biases if bias), joined_bias)
    outputs = {
        each.results[0]: Output("d", methodcaller("narrow", -1, first, n))
        for each, first, n in zip(layers, accumulate(parts, initial=0), parts, strict=False)
    }
    nodes = frozenset[Node]().union(*(each.nodes for each in layers))
    return Match("gemm", fields, inputs, outputs, nodes, tuple(each.anchors[0] for each in layers))
