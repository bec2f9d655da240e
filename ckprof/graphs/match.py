"""Defines a match: some nodes of a graph, and the call of an op that could stand for them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ckprof import ops
from ckprof.core.dtypes import DType
from ckprof.core.problem import Problem
from ckprof.graphs.nodes import are_equal, between, is_plain_tensor, is_pure, value_of

_SYMBOLS = torch.SymInt, torch.SymFloat
_TYPES = {getattr(torch, x.numpy_name): x for x in (DType.FP16, DType.BF16, DType.FP32)}


class Unfit(Exception):
    """Says why no op of ckprof's can stand for a node."""


def type_of(value: Any) -> DType:
    if value.dtype not in _TYPES:
        raise Unfit(f"ckprof has no such kernel for {str(value.dtype).removeprefix('torch.')}")
    return _TYPES[value.dtype]


def _same(x: Any) -> Any:
    return x


class Operand(NamedTuple):
    """`make` gives an op's input from these nodes. It takes their fake tensors, or proxies."""

    nodes: tuple[Node, ...]
    make: Callable[..., Any] = _same

    @classmethod
    def of(cls, node: Any) -> "Operand":
        if not is_plain_tensor(node):
            raise Unfit("an input is no plain tensor, or has a size that depends on data")
        return cls((node,))

    @property
    def value(self) -> Any:
        return self.make(*map(value_of, self.nodes))

    def then(self, step: Callable[[Any], Any]) -> "Operand":
        return Operand(self.nodes, lambda *given: step(self.make(*given)))

    def cast(self, dtype: Any) -> "Operand":
        """Casts it as autocast would, to the type of a product."""
        return self if self.value.dtype == dtype else self.then(lambda x: x.to(dtype))


class Output(NamedTuple):
    """`make` gives a node's value from the op's output of that name."""

    name: str
    make: Callable[[Any], Any] = _same


@dataclass(frozen=True, eq=False)
class Match:
    op: str
    fields: Mapping[str, Any]  # of its problem, but for the size. Numbers may be symbols.
    inputs: Mapping[str, Operand]  # the first has the outputs' axes, all but the last
    outputs: Mapping[Node, Output]
    nodes: frozenset[Node]  # all that it stands for
    anchors: tuple[Node, ...]  # the GEMMs, the norm or the attention among those
    size: str = "m"  # the field that may change from call to call
    # The result of an epilogue, and the node between it and the product, which takes its place.
    bypassed: Mapping[Node, Node] = field(default_factory=dict)
    alternative: "Match | None" = None  # a smaller match, which it has to gain more than
    rival: str = "torch"  # the baseline that does as the graph's own nodes do

    @cached_property
    def leader(self) -> Any:
        """Returns the first input's fake tensor."""
        return next(iter(self.inputs.values())).value

    @property
    def sources(self) -> list[Node]:
        return [node for operand in self.inputs.values() for node in operand.nodes]

    @property
    def results(self) -> list[Node]:
        """Returns the nodes whose values the rest of the graph uses."""
        return [*(self.bypassed or self.outputs)]

    def takes_as_it_is(self, name: str) -> bool:
        """Says whether the op takes that input with the strides that it has, other than tight."""
        value = self.inputs[name].value
        if self.op == "attention" and name != "mask":
            *outer, last = value.stride()
            return are_equal([last, *(x % 8 for x in outer)], [1, 0, 0, 0]) and 0 not in outer
        return name == "mask" or (self.op == "grouped-gemm" and name in ("b_gate", "b_up"))

    @property
    def place(self) -> Node:
        """Returns the node before which the call goes: as early as its inputs allow."""
        return max(min(self.nodes), max(self.sources).next)

    def check(self) -> None:
        """Raises unless one call in place of its nodes leaves every other value as it is."""
        results = self.results
        if any(not each.users.keys() <= self.nodes for each in self.nodes.difference(results)):
            raise Unfit("a value inside it is also used elsewhere")
        if not all(
            is_plain_tensor(each) and value_of(each).numel() for each in results + self.sources
        ):
            raise Unfit("it has an empty tensor, or one whose size depends on data")
        if len({value_of(each).device for each in results + self.sources}) > 1:
            raise Unfit("its tensors are on several devices")
        later = [user for each in results for user in each.users.keys() - self.nodes]
        later += (each for each in self.bypassed.values() if each not in self.outputs)
        if later and min(later) < self.place:
            raise Unfit("a result is used before all the inputs are there")
        if not all(
            x in self.nodes or is_pure(x) for x in between(min(self.nodes), max(self.nodes))
        ):
            raise Unfit("a call in its midst may change a tensor")


def problem_of(match: Match, *, fast_math: bool | None = None) -> Problem:
    """Returns its problem at a size of 1. This guards the graph on every other number of it."""
    fields = {k: guard_scalar(v) if isinstance(v, _SYMBOLS) else v for k, v in match.fields.items()}
    if "activation" in fields:
        fields["fast_math"] = fast_math
    return cast(Problem, ops.built_in(match.op).problem.of(**fields, **{match.size: 1}))


def extent_of(size: str, shape: Sequence[Any]) -> Any:
    """Returns the value of a match's size, from the shape of its first input."""
    return math.prod(shape[:-1]) if size == "m" else shape[("batch", "seq").index(size)]
