"""Reads a graph's nodes: what each calls, with which arguments, and whether it has effects."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

_MODULES = ("torch", "torch._C._nn", "torch.nn.functional", "_operator", "math")
_SYNONYMS = {"mm": "matmul", "grouped_mm": "_grouped_mm", "relu_": "relu", "truediv": "div"}
_SYNONYMS |= dict.fromkeys(["to", "float", "half", "bfloat16", "type", "type_as"], "cast")
_SYNONYMS |= {"scaled_dot_product_attention": "sdpa", "special_erf": "erf"}
_OPERATORS_IN_PLACE = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_WITH_EFFECTS = {f"i{name}" for name in _OPERATORS_IN_PLACE.split()}
_WITH_EFFECTS |= {"setitem", "delitem", "batch_norm", "instance_norm", "manual_seed"}
_KEYWORDS = "and_", "or_", "not_"  # which end as PyTorch's calls in place do

RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
SLICES = {"getitem", "chunk", "split", "narrow"}
VIEWS = RESHAPES | SLICES | {"t", "transpose", "permute", "getattr", "expand"}
PRODUCTS = {"linear", "addmm", "matmul", "_grouped_mm", "_scaled_mm", "_weight_int4pack_mm"}
PRODUCTS |= {"bmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d"}


def value_of(argument: Any) -> Any:
    """Returns a node's fake tensor or symbol, or else the constant itself."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def is_plain_tensor(argument: Any) -> bool:
    """Says whether it is a tensor of no subclass, whose size does not depend on data."""
    value = value_of(argument)
    is_dense = isinstance(value, torch._subclasses.FakeTensor) and value.layout == torch.strided
    return is_dense and not has_free_unbacked_symbols(value)


def are_equal(sizes: Iterable[Any], others: Iterable[Any]) -> bool:
    """Says whether two lists of sizes are the same in every call, and adds no guard for that."""
    sizes, others = list(sizes), list(others)
    pairs = zip(sizes, others, strict=False)
    return len(sizes) == len(others) and all(statically_known_true(x == y) for x, y in pairs)


def example(size: Any) -> int:
    """Returns a size as it is in the call that was traced, and adds no guard for that."""
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def is_vector(node: Any, length: Any) -> bool:
    return is_plain_tensor(node) and value_of(node).shape == (length,)


def name_of(node: Any) -> str | None:
    """Returns None for all but calls of PyTorch's own functions and methods."""
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        name = str(node.target)
    elif node.target is getattr or getattr(node.target, "__module__", None) in _MODULES:
        name = node.target.__name__
    else:
        return None
    return _SYNONYMS.get(name, name)


def arguments_of(node: Node, signature: Callable[..., Any]) -> Any:
    """Calls `signature` with the node's arguments. Returns None if it has others, such as `out`."""
    try:
        return signature(*node.args, **node.kwargs)
    except TypeError:
        return None


def call(node: Node, value: Callable[[Any], Any]) -> Any:
    """Runs a node that has a name, on the `value` of each input and each constant."""
    args, kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), value)
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def works_in_place(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    has_flag = bool(node.kwargs.get("inplace")) or "out" in node.kwargs
    has_flag |= bool(node.args[1:]) and node.args[-1] is True and name.endswith(("lu", "dropout"))
    name = name.strip("_") if name.startswith("__") else name  # as in `__eq__` and `__iadd__`
    return has_flag or name in _WITH_EFFECTS or (name.endswith("_") and name not in _KEYWORDS)


def is_pure(node: Node) -> bool:
    """Says that it changes no tensor, and nothing of how later nodes run."""
    if node.op in ("placeholder", "get_attr") or node.target is torch._C._log_api_usage_once:
        return True
    has_value = value_of(node) is not None
    return has_value and bool(name_of(node)) and not works_in_place(node)


def between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) < last:
        yield first


def source_of(node: Node) -> Node:
    """Returns the tensor of which `node` is a view."""
    while name_of(node) in VIEWS and node.args and isinstance(node.args[0], Node):
        node = node.args[0]
    return node


def readers_of(node: Node) -> list[Node]:
    """Returns the users of a tensor's elements, directly or through views."""
    found = []
    for user in node.users:
        if name_of(user) in VIEWS:
            found += readers_of(user)
        elif not isinstance(value_of(user), int | torch.SymInt | torch.Size):
            found.append(user)
    return found


def only_user(node: Node, names: Collection[str]) -> Node | None:
    user, *others = node.users or [None]
    return user if not others and name_of(user) in names else None


def _drops_nothing(input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> bool:
    return not training or (not isinstance(p, Node) and p == 0)


def simplify(graph: Any) -> None:
    """Makes each call's input its first argument, and takes out those that give it back as it is.

    Dropout in inference is one of them.
    """
    for node in list(graph.nodes):
        if name_of(node) and not node.args and "input" in node.kwargs:
            others = dict(node.kwargs)
            node.args, node.kwargs = (others.pop("input"),), others
        name, given = name_of(node), node.args[0] if node.args else None
        if name == "dropout":
            is_identity = arguments_of(node, _drops_nothing)
        else:
            is_identity = name in ("cast", "contiguous") and value_of(node) is value_of(given)
        if is_identity and is_plain_tensor(given):
            node.replace_all_uses_with(given)
            graph.erase_node(node)
