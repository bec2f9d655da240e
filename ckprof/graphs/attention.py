"""Matches attention: `scaled_dot_product_attention`, or a softmax between two products."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ckprof.graphs import masks
from ckprof.graphs.formulas import ELEMENTWISE, PROBE, Run, agree
from ckprof.graphs.match import Match, Operand, Output, Unfit, type_of
from ckprof.graphs.nodes import (
    RESHAPES,
    are_equal,
    arguments_of,
    between,
    example,
    is_plain_tensor,
    is_pure,
    name_of,
    only_user,
    value_of,
)

_LAST_TWO_AXES = [(x, y)[::order] for x in (2, -2) for y in (3, -1) for order in (1, -1)]
_UNKNOWN = "it does more to its scores than to scale, cap and mask them"


def is_anchor(node: Node) -> bool:
    return name_of(node) == "sdpa" or (name_of(node) == "softmax" and bool(_weighted_sum(node)))


def attention(anchor: Node) -> Match:
    """Returns the match, or raises Unfit."""
    if name_of(anchor) == "softmax":
        return _spelled_out(anchor)
    if not (match := arguments_of(anchor, partial(_sdpa, anchor))):
        raise Unfit("it has arguments that ckprof's kernels do not take")
    return cast(Match, match)


def _sdpa(
    node: Node,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Match:
    if value_of(dropout_p):
        raise Unfit("it has dropout")
    q, k, v = map(Operand.of, (query, key, value))
    match = _match(node, node, q, k, v, {"scale": value_of(scale)})
    if value_of(is_causal):
        if attn_mask or match.fields["kv_seq"] is not None:
            raise Unfit("its causal mask is aligned to the first key, and ckprof's to the last")
        return replace(match, fields={**match.fields, "causal": True})
    return _masked(match, Operand.of(attn_mask)) if attn_mask else match


def _weighted_sum(softmax: Node) -> list[Node]:
    """Returns the nodes that follow a softmax, up to its product with the values."""
    nodes = [softmax]
    while user := only_user(nodes[-1], ["cast"]):
        nodes.append(user)
    products = [each for each in nodes[-1].users if name_of(each) in ("matmul", "bmm")]
    return [*nodes, products[0]] if products and products[0].args[0] is nodes[-1] else []


def _spelled_out(softmax: Node) -> Match:
    *_, result = nodes = _weighted_sum(softmax)
    given = arguments_of(softmax, lambda input, dim, _stacklevel=3, dtype=None: (input, dim))
    if not given or given[1] not in (-1, value_of(softmax).dim() - 1):
        raise Unfit("its softmax is not over the last axis")
    scores, mask = given[0], None
    while name_of(scores) == "cast":
        nodes.append(scores)
        scores = scores.args[0]
    if name_of(scores) == "masked_fill" and _hides(scores):
        nodes.append(scores)
        scores, mask = scores.args[0], Operand.of(scores.args[1]).then(operator.invert)
    elif name_of(scores) == "add" and all(map(is_plain_tensor, scores.args)) and not scores.kwargs:
        nodes.append(scores)
        scores, mask = scores.args[0], Operand.of(scores.args[1])
        if not mask.value.dtype.is_floating_point:
            raise Unfit(_UNKNOWN)
    product = scores
    while name_of(product) in ELEMENTWISE:
        product = next(filter(is_plain_tensor, product.all_input_nodes), None)
    if name_of(product) != "matmul" or len(product.args) != 2 or len(result.args) != 2:
        raise Unfit(_UNKNOWN)
    if any(value_of(each).dtype not in (value_of(result).dtype, torch.float32) for each in nodes):
        raise Unfit(_UNKNOWN)
    fields, scaling = _scale_and_cap(product, scores)
    q, k = map(Operand.of, product.args)
    (turned,) = k.nodes
    if name_of(turned) == "transpose" and turned.args[1:] in _LAST_TWO_AXES:
        k = Operand.of(turned.args[0])
    else:
        k = k.then(lambda x: x.mT)
    match = _match(softmax, result, q, k, Operand.of(result.args[1]), fields)
    match = replace(match, nodes=match.nodes | scaling | {product, *nodes})
    return _masked(match, mask) if mask else match


def _hides(fill: Node) -> bool:
    value = fill.args[2] if len(fill.args) == 3 else None
    return isinstance(value, float) and value <= torch.finfo(value_of(fill).dtype).min


def _scale_and_cap(product: Node, scores: Node) -> tuple[dict[str, Any], frozenset[Node]]:
    probe = np.append(PROBE, [2.0**-40, 2.0**100])
    run = Run(product, probe, ELEMENTWISE)
    if scores in run.values:
        *_, least, most = found = run.values[scores]
        scale = float(f"{least / probe[-2]:.15g}")
        for cap, expected in (None, scale * probe), (most, most * np.tanh(scale * probe / most)):
            if scale > 0 and agree(found, expected, expected):
                return {"scale": scale, "softcap": cap and float(cap)}, run.leading_to(scores)
    raise Unfit(_UNKNOWN)


def _match(
    anchor: Node, result: Node, q: Operand, k: Operand, v: Operand, fields: dict[str, Any]
) -> Match:
    out = value_of(result)
    if any(each.value.dim() != 4 for each in (q, k, v)):
        raise Unfit("its tensors do not have four axes")
    unrepeated = [_before_repeating(each, result) for each in (k, v)]
    if are_equal(*(each.value.shape for each in unrepeated)):
        k, v = unrepeated
    q, k, v = (_before_copying(each, result).cast(out.dtype) for each in (q, k, v))
    (batch, heads, seq, width), (_, kv_heads, kv_seq, _) = q.value.shape, k.value.shape
    shapes = *k.value.shape, *v.value.shape, *out.shape
    if not are_equal(shapes, (batch, kv_heads, kv_seq, width) * 2 + (batch, heads, seq, width)):
        raise Unfit("its keys and values differ in shape, or are broadcast")
    sizes = {"batch": batch, "seq": seq, "kv_seq": None if are_equal([seq], [kv_seq]) else kv_seq}
    varying = [
        name for name, size in sizes.items() if size is not None and not is_concrete_int(size)
    ]
    if "kv_seq" in varying:
        raise Unfit("its count of keys varies apart from its queries")
    sizes["batch"] = example(batch)
    del sizes[size := "batch" if varying == ["batch"] else "seq"]
    fields = fields | sizes | {"heads": heads, "kv_heads": kv_heads, "head_dim": width}
    swap = operator.methodcaller("transpose", 1, 2)
    inputs = {"q": q.then(swap), "k": k.then(swap), "v": v.then(swap)}
    outputs, nodes = {result: Output("o", swap)}, frozenset([result])
    return Match(
        "attention", fields | {"dtype": type_of(out)}, inputs, outputs, nodes, (anchor,), size
    )


def _masked(match: Match, mask: Operand) -> Match:
    """Where sizes vary, the replacement gets the mask too, and looks at it once at each size."""
    sizes = (x.node.expr for x in match.leader.shape if isinstance(x, torch.SymInt))
    symbols = {each for each in sizes if each.is_Symbol}
    rows, keys = (example(match.inputs[name].value.shape[1]) for name in "qk")
    flags = masks.flags(mask.make(masks.computed(mask.nodes[0], symbols)), rows, keys)
    inputs = {**match.inputs, "mask": mask} if symbols else match.inputs
    return replace(match, fields={**match.fields, **flags}, inputs=inputs, rival="masked")


def _before_copying(operand: Operand, result: Node) -> Operand:
    """Looks through `contiguous`, since kernels take any strides."""
    (node,) = operand.nodes
    if name_of(node) != "contiguous" or not all(map(is_pure, between(node, result))):
        return operand
    source = Operand((node.args[0],), operand.make)
    return source if source.value.stride(-1) == 1 else operand


def _before_repeating(operand: Operand, result: Node) -> Operand:
    """Looks through the copies of each KV head that a model makes for its query heads."""
    (node,) = operand.nodes
    source = _repeated(node)
    is_unchanged = source and all(map(is_pure, between(source, result)))
    return Operand((source,), operand.make) if source and is_unchanged else operand


def _repeated(node: Node) -> Node | None:
    if name_of(node) == "repeat_interleave":
        given = arguments_of(node, lambda input, repeats, dim=None: (input, repeats, dim))
        return given[0] if given and isinstance(given[1], int) and given[2] in (1, -3) else None
    if name_of(node) not in RESHAPES or name_of(wide := node.args[0]) != "expand":
        return None
    whole = slice(None)
    ways: dict[str, list[Any]] = {
        "unsqueeze": [2],
        "getitem": [(whole, whole, None, *[whole] * n) for n in range(3)],
    }
    if not any(wide.args[0].args[1:] == (x,) for x in ways.get(name_of(wide.args[0]) or "", ())):
        return None
    (batch, heads, *rest), source = value_of(node).shape, wide.args[0].args[0]
    shapes = value_of(wide).shape, value_of(source).shape
    is_alike = len(shapes[0]) == 5 and are_equal((batch, shapes[0][1], *rest), shapes[1])
    return source if is_alike and are_equal([heads], [shapes[0][1] * shapes[0][2]]) else None
