"""Puts calls of `ckprof::replacement` in the place of matches."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.proxy import GraphAppendingTracer

from ckprof.graphs.match import Match
from ckprof.graphs.nodes import are_equal, call, is_pure, name_of, value_of
from ckprof.torch.replacement import Replacement

_READ_STRIDES = "as_strided", "stride", "storage_offset", "is_contiguous"


class Rewriter:
    def __init__(self, graph: Any) -> None:
        self._graph, self._tracer = graph, GraphAppendingTracer(graph)
        self._restrided: set[Node] = set()  # results that must keep their strides
        self._changed: dict[Node, Any] = {}  # the fake tensors whose strides are new
        self._standing_for: dict[Node, Proxy] = {}

    def apply(self, replacements: Sequence[tuple[Match, Replacement]]) -> None:
        ordered = sorted(replacements, key=lambda each: max(each[0].results))
        inside = {node for match, _ in ordered for node in match.nodes}
        for match, replacement in ordered:
            outputs = dict(zip(replacement.outputs, replacement.fake([match.leader]), strict=True))
            for node, output in match.outputs.items():
                for result in [*match.bypassed] or [node]:
                    value = output.make(outputs[output.name])
                    value = value.reshape(value_of(result).shape) if match.bypassed else value
                    if not self._tolerates(result, value, inside):
                        self._restrided.add(result)
        for each in ordered:
            self._replace(*each)
        for node in sorted(inside, reverse=True):
            if not node.users:
                self._graph.erase_node(node)
        self._graph.lint()

    def _tolerates(self, result: Node, value: Any, inside: set[Node]) -> bool:
        """Says whether the rest of the graph works as before, if a result has these strides."""
        changed, waiting = dict(self._changed), set[Node]()

        def note(node: Node, new: Any) -> None:
            changed.pop(node, None)
            if _strides(new) != _strides(value_of(node)):
                changed[node] = new
                waiting.update(node.users.keys() - inside)

        note(result, value)
        while waiting:
            waiting.remove(node := min(waiting))
            if name_of(node) in (None, *_READ_STRIDES) or _depends_on_data(value_of(node)):
                return False
            if not is_pure(node):
                if node.args[0] in changed or "out" in node.kwargs:
                    return False
                continue
            try:
                with value.fake_mode:
                    note(node, call(node, lambda x: changed.get(x, value_of(x))))
            except Exception:  # such as a view that is no longer possible
                return False
        self._changed = changed
        return True

    def _replace(self, match: Match, replacement: Replacement) -> None:
        def proxy(node: Node) -> Proxy:
            return self._standing_for.get(node, Proxy(node, self._tracer))

        place = max(min(match.nodes), max(proxy(node).node for node in match.sources).next)
        with self._graph.inserting_before(place):
            arguments = []
            for name, operand in match.inputs.items():
                made = operand.make(*map(proxy, operand.nodes))
                arguments.append((made if match.takes_as_it_is(name) else made.contiguous()).node)
            called = torch.ops.ckprof.replacement.default, (replacement.handle, arguments)
            results = Proxy(self._graph.call_function(*called), self._tracer)
            names = [*replacement.outputs]
            new = {
                node: output.make(operator.getitem(results, names.index(output.name)))
                for node, output in match.outputs.items()
            }
        for result, view in match.bypassed.items():
            ((product, made),) = new.items()
            product.replace_all_uses_with(made.node)
            new = {result: made if view is product else proxy(view)}
        for old, made in new.items():
            self._standing_for[old] = made
            if old in self._restrided:
                with self._graph.inserting_before(made.node.next):
                    made = _in_order_of(value_of(old), made)
            old.replace_all_uses_with(made.node)


def _depends_on_data(value: Any) -> bool:
    """Running such a node again would leave symbols that nothing binds."""
    parts = value if isinstance(value, tuple | list) else [value]
    kinds = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool
    return any(isinstance(part, kinds) and has_free_unbacked_symbols(part) for part in parts)


def _strides(value: Any) -> Any:
    """Returns what to compare. An axis of one element has no stride to speak of."""
    if isinstance(value, tuple | list):
        return [*map(_strides, value)]
    if not isinstance(value, torch.Tensor):
        return None
    return [
        str(stride)
        for size, stride in zip(value.shape, value.stride(), strict=True)
        if not are_equal([size], [1])
    ]


def _in_order_of(like: Any, x: Proxy) -> Any:
    """Copies x so that its axes lie in memory as those of `like` do."""
    order = [*like.dim_order()]
    return x.permute(order).contiguous().permute([*map(order.index, range(len(order)))])
