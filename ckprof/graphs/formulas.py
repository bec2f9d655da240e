"""Tells what some nodes compute, however that is written, by running them on probes in float64.

Only smooth functions take part, so nodes that agree with a formula on the probes agree everywhere.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ckprof.core.dtypes import Array
from ckprof.graphs.nodes import (
    are_equal,
    example,
    is_plain_tensor,
    is_vector,
    name_of,
    value_of,
    works_in_place,
)
from ckprof.ops.matmul.activations import SMOOTH, Activation

_TOLERANCE = 2e-6  # of |x|, which allows for constants that are written with six digits
PROBE = np.sinh(np.linspace(-12, 12, 1000))


def _activation(name: str, x: Array) -> Array:
    return Activation(name).apply(np.array(x), np.zeros_like(x))


def _whole_power(x: Array, exponent: float) -> Array:
    if not isinstance(exponent, int | float) or (exponent % 1 and np.min(x) <= 0):
        raise ValueError
    return np.asarray(x**exponent)


def _along_rows(reduce: Callable[..., Any], x: Array, dim: Any, keepdim: bool, **more: Any) -> Any:
    if np.ravel(dim).tolist() not in ([-1], [x.ndim - 1]) or not keepdim:
        raise ValueError
    return reduce(x, -1, keepdims=True, **more)


def normalized(x: Array, epsilon: float, *, rms: bool) -> Array:
    x = x if rms else x - x.mean(-1, keepdims=True)
    return np.asarray(x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon))


def _norm(x: Array, shape: Any, weight: Any, bias: Any, eps: float, *, rms: bool) -> Array:
    if len(shape) != 1:
        raise ValueError
    scaled = normalized(x, eps, rms=rms) * (1 if weight is None else weight)
    return scaled if bias is None else scaled + bias


# Each takes PyTorch's arguments. A call with others, such as `alpha`, is not understood.
ELEMENTWISE: Mapping[str, Callable[..., Any]] = {
    "add": lambda input, other: input + other,
    "sub": lambda input, other: input - other,
    "mul": lambda input, other: input * other,
    "div": lambda input, other: input / other,
    "neg": lambda input: -input,
    "pow": _whole_power,
    "square": lambda input: input * input,
    "exp": lambda input: np.exp(input),
    "tanh": lambda input: np.tanh(input),
    "erf": lambda input: np.vectorize(math.erf)(input),
    "sigmoid": lambda input: _activation("sigmoid", input),
    "silu": lambda input, inplace=False: _activation("silu", input),
    "gelu": lambda input, approximate="none": _activation(
        "gelu" if approximate == "tanh" else "gelu-erf", input
    ),
    "cast": lambda input, *_, **__: input,
}
DEFAULT_EPSILONS = 1e-5, float(np.finfo(np.float32).eps)  # of layer_norm, and of rms_norm
ROW_WISE: Mapping[str, Callable[..., Any]] = {
    **ELEMENTWISE,
    "sqrt": lambda input: np.sqrt(input),
    "rsqrt": lambda input: 1 / np.sqrt(input),
    "reciprocal": lambda input: 1 / input,
    "mean": lambda input, dim, keepdim=False: _along_rows(np.mean, input, dim, keepdim),
    "sum": lambda input, dim, keepdim=False: _along_rows(np.sum, input, dim, keepdim),
    "var": lambda input, dim, unbiased=True, keepdim=False, *, correction=None: _along_rows(
        np.var, input, dim, keepdim, ddof=int(unbiased if correction is None else correction)
    ),
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: _norm(
        input, normalized_shape, weight, bias, eps, rms=False
    ),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: _norm(
        input, normalized_shape, weight, None, DEFAULT_EPSILONS[1] if eps is None else eps, rms=True
    ),
}


class Run:
    """Runs all that follows from one node through `functions`, with `probe` as its value."""

    def __init__(
        self, start: Node, probe: Array, functions: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._start, self._functions = start, functions
        self.values = {start: probe}
        self.vectors: dict[Node, Array] = {}  # that row-wise functions take, with random values
        self.numbers: set[float] = set()  # that they take
        waiting = set(start.users)
        while waiting:
            waiting.remove(node := min(waiting))
            if self._runs(node):
                waiting |= node.users.keys()

    def _runs(self, node: Node) -> bool:
        function = self._functions.get(name_of(node) or "")
        like, value = value_of(self._start), value_of(node)
        if not function or not is_plain_tensor(node) or value.device != like.device:
            return False
        # Nothing may be rounded more coarsely than the start, or be overwritten before it is read.
        if (
            value.dtype not in (like.dtype, torch.float32, torch.float64)
            or value.dim() != like.dim()
        ):
            return False
        if works_in_place(node) and len(node.all_input_nodes[0].users) > 1:
            return False
        given = node.args[:1] if name_of(node) == "cast" else node.args
        named = {} if name_of(node) == "cast" else node.kwargs
        try:
            args, kwargs = torch.fx.node.map_aggregate((given, named), self._argument)
            with np.errstate(all="ignore"):
                self.values[node] = function(*args, **kwargs)
        except (TypeError, ValueError):
            return False
        return True

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Node) and argument in self.values:
            return self.values[argument]
        value, width = value_of(argument), value_of(self._start).shape[-1]
        if self._functions is ROW_WISE and is_vector(argument, width):
            drawn = np.random.default_rng(len(self.vectors)).normal(size=example(width))
            return self.vectors.setdefault(argument, drawn)
        if isinstance(value, torch.SymFloat) or (
            isinstance(value, torch.SymInt) and are_equal([value], [width])
        ):
            value = guard_scalar(value)
        if isinstance(value, torch.Tensor | torch.SymInt):
            raise TypeError
        if isinstance(value, float):
            self.numbers.add(value)
        return value

    def results(self) -> Iterator[tuple[Node, Array]]:
        """Yields the nodes that have the start's shape, the last one first."""
        shape = self.values[self._start].shape
        later = sorted(self.values, reverse=True)[:-1]
        return ((node, self.values[node]) for node in later if np.shape(self.values[node]) == shape)

    def leading_to(self, result: Node) -> frozenset[Node]:
        """Returns the nodes from the start, which is not among them, to that result."""
        found, waiting = set[Node](), [result]
        while waiting:
            if (node := waiting.pop()) in self.values and node not in (self._start, *found):
                found.add(node)
                waiting += node.all_input_nodes
        return frozenset(found)


def agree(found: Array, expected: Array, scale: Array | float) -> bool:
    return bool((np.abs(found - expected) <= _TOLERANCE * np.abs(scale)).all())


def activation_after(x: Node) -> tuple[str, Node, frozenset[Node]] | None:
    """Returns the name of an activation of x, the node of its result, and all of its nodes."""
    run = Run(x, PROBE, ELEMENTWISE)
    for node, found in run.results():
        for name in SMOOTH:
            is_same = agree(found, _activation(name, PROBE), PROBE)
            if is_same and value_of(node).dtype == value_of(x).dtype:
                return name, node, run.leading_to(node)
    relu = next((user for user in x.users if name_of(user) == "relu"), None)
    return ("relu", relu, frozenset([relu])) if relu else None
