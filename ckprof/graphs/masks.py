"""Works out a mask that a graph computes from sizes alone, and says which of ckprof's it is."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from ckprof.graphs.match import Unfit
from ckprof.graphs.nodes import call, example, is_pure, name_of, readers_of, value_of

_ON_HOST = {torch.device("meta"): "cpu", "meta": "cpu"}  # there, a mask would have no values
_NOT_REPEATABLE = "rand", "empty", "bernoulli", "normal", "multinomial", "dropout"


def flags(mask: Any, rows: int, keys: int) -> dict[str, Any]:
    """Returns the flags of `attention` that do as the mask does. One of floats is added."""
    if mask.dtype != torch.bool:
        if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            raise Unfit("it adds a bias to its scores")
        mask = mask == 0
    if mask.all():
        return {"causal": False, "window": None}
    gaps = torch.arange(keys - rows, keys, device=mask.device)[:, None]
    gaps = gaps - torch.arange(keys, device=mask.device)
    window = int(mask.sum(-1).max())
    if rows > keys or not window or not (mask == ((gaps >= 0) & (gaps < window))).all():
        raise Unfit("its mask is neither causal nor a window")
    return {"causal": True, "window": window if window < keys else None}


def computed(mask: Node, symbols: Collection[Any]) -> Any:
    """Returns its values at the example's sizes. It may depend on those symbols alone."""
    values, nodes, waiting = dict[Node, Any](), set[Node](), [mask]
    while waiting:
        if (node := waiting.pop()) in nodes:
            continue
        if isinstance(size := value_of(node), torch.SymInt) and set(symbols) >= {
            *free_symbols(size)
        }:
            values[node] = example(size)
            continue
        if not (name := name_of(node)) or any(each in name for each in _NOT_REPEATABLE):
            raise Unfit("its mask depends on the graph's inputs")
        if not all(is_pure(each) or each.op == "output" for each in (node, *readers_of(node))):
            raise Unfit("its mask is changed in place")
        nodes.add(node)
        waiting += node.all_input_nodes
    for node in sorted(nodes):
        values[node] = call(
            node, lambda x: values[x] if isinstance(x, Node) else _ON_HOST.get(x, x)
        )
    return values[mask]
