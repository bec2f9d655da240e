"""Works out a mask that a graph computes from constants, and says which of ckprof's it is."""

from typing import Any

import torch
from torch.fx import Node

from ckprof.graphs.match import Unfit
from ckprof.graphs.nodes import call, is_pure, name_of, readers_of, value_of

_NOT_REPEATABLE = "rand", "empty", "bernoulli", "normal", "multinomial", "dropout"


def visible(mask: Node, *, hides: bool = False) -> Any:
    """Returns which keys each query sees. A mask of floats is added to the scores."""
    values = _computed(mask)
    if values.dtype == torch.bool:
        return ~values if hides else values
    if not ((values == 0) | (values <= torch.finfo(values.dtype).min)).all():
        raise Unfit("it adds a bias to its scores")
    return values == 0


def flags(seen: Any, rows: int, keys: int) -> dict[str, Any]:
    """Returns the flags of `attention` under which each query sees those keys."""
    if seen.all():
        return {}
    gaps = torch.arange(keys - rows, keys, device=seen.device)[:, None]
    gaps = gaps - torch.arange(keys, device=seen.device)
    window = int(seen.sum(-1).max())
    if rows > keys or not (seen == ((gaps >= 0) & (gaps < window))).all():
        raise Unfit("its mask is neither causal nor a window")
    return {"causal": True, "window": window if window < keys else None}


def _computed(mask: Node) -> Any:
    nodes, waiting = set[Node](), [mask]
    while waiting:
        if (node := waiting.pop()) in nodes:
            continue
        if not (name := name_of(node)) or any(each in name for each in _NOT_REPEATABLE):
            is_size = isinstance(value_of(node), torch.SymInt)
            raise Unfit(f"its mask depends on {'a size that varies' if is_size else 'an input'}")
        if not all(is_pure(each) or each.op == "output" for each in (node, *readers_of(node))):
            raise Unfit("its mask is changed in place")
        nodes.add(node)
        waiting += node.all_input_nodes
    values: dict[Node, Any] = {}
    for node in sorted(nodes):
        values[node] = call(node, values.__getitem__)
    if values[mask].is_meta:
        raise Unfit("its mask has no values on the meta device")
    return values[mask]
