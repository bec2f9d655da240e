"""Leaves one size open, by running ordinary Python on a symbol that stands for it.

A symbol has an example's value, and records the arithmetic that is done with it. Where code
branches on one, the outcome becomes a guard. What the code returned then holds, as formulas, at
every size that passes the guards. Any other use, such as printing it, fixes the symbol's value.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, TypeVar, cast

import numpy as np

T = TypeVar("T")

# By operation: what it computes, and how Python writes it.
_OPERATIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "+": (operator.add, "{} + {}"),
    "-": (operator.sub, "{} - {}"),
    "*": (operator.mul, "{} * {}"),
    "/": (operator.truediv, "{} / {}"),
    "//": (operator.floordiv, "{} // {}"),
    "%": (operator.mod, "{} % {}"),
    "<<": (operator.lshift, "{} << {}"),
    "<": (operator.lt, "{} < {}"),
    ">=": (operator.ge, "{} >= {}"),
    "==": (operator.eq, "{} == {}"),
    "!=": (operator.ne, "{} != {}"),
    "min": (min, "{0} if {0} < {1} else {1}"),
    "max": (max, "{0} if {0} > {1} else {1}"),
    "round": (round, "round({})"),
    "bit_length": (int.bit_length, "{}.bit_length()"),
}
IN_PYTHON = {name: text for name, (_, text) in _OPERATIONS.items()}
_OPPOSITES = {"<": ">=", "==": "!="}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}  # as the right operand


class Trace:
    def __init__(self, example: int) -> None:
        self.size = Symbol(self, "size", example, "", ())
        self.guards: dict[str, Symbol] = {}  # comparisons that were true, in order
        self.is_fixed = False  # the guards leave the example's size alone
        self._is_closed = False
        self._symbols: dict[tuple[str, ...], Symbol] = {}

    def apply(self, operation: str, *operands: Any) -> Any:
        if not all(isinstance(x, Symbol | int | float) for x in operands):
            return NotImplemented
        if type(last := operands[-1]) is int and last == _NEUTRAL.get(operation):
            return operands[0]
        if (key := (operation, *map(text_of, operands))) not in self._symbols:
            value = _OPERATIONS[operation][0](*map(example, operands))
            self._symbols[key] = Symbol(self, f"v{len(self._symbols)}", value, operation, operands)
        return self._symbols[key]

    def decide(self, operation: str, left: Any, right: Any) -> bool:
        """Compares the examples, and makes the outcome a guard."""
        if not all(isinstance(x, Symbol | int | float) for x in (left, right)):
            return False
        outcome = bool(_OPERATIONS[operation][0](example(left), example(right)))
        if left is not right:
            guard = self.apply(operation if outcome else _OPPOSITES[operation], left, right)
            assert not self._is_closed or guard.name in self.guards
            self.guards[guard.name] = guard
        return outcome

    def close(self) -> Callable[[int], bool]:
        """Returns a function that says whether a size passes the guards. No more may be added."""
        self._is_closed, done, lines = True, set[str](), list[str]()
        for guard in self.guards.values():
            lines += (f"{name} = {text}" for name, text in steps([guard], IN_PYTHON, done))
            lines.append(f"if not {guard.name}: return False")
        return _function([*lines, "return True"], {})


def _arithmetic(operation: str) -> tuple[Any, Any]:
    """Returns the method for an operator, and the one for the symbol on its right."""

    def forward(self: "Symbol", other: Any) -> Any:
        return self.trace.apply(operation, self, other)

    def reflected(self: "Symbol", other: Any) -> Any:
        return self.trace.apply(operation, other, self)

    return forward, forward if operation in "+*" else reflected


@dataclass(frozen=True, eq=False, repr=False)
class Symbol:
    trace: Trace
    name: str
    example: Any
    operation: str
    operands: tuple[Any, ...]

    __add__, __radd__ = _arithmetic("+")
    __sub__, __rsub__ = _arithmetic("-")
    __mul__, __rmul__ = _arithmetic("*")
    __truediv__, __rtruediv__ = _arithmetic("/")
    __floordiv__, __rfloordiv__ = _arithmetic("//")
    __mod__, __rmod__ = _arithmetic("%")
    __lshift__, __rlshift__ = _arithmetic("<<")
    __array_ufunc__ = None  # NumPy then refuses it

    def __neg__(self) -> Any:
        return 0 - self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self) -> Any:
        return self.trace.apply("round", self)

    def bit_length(self) -> Any:
        return self.trace.apply("bit_length", self)

    def __lt__(self, other: Any) -> bool:
        return self.trace.decide("<", self, other)

    def __gt__(self, other: Any) -> bool:
        return self.trace.decide("<", other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        return self.trace.decide("==", self, other)

    def __bool__(self) -> bool:
        return self != 0

    def fixed(self) -> Any:
        """Returns the example's value, under a guard that it stays the same."""
        self.trace.is_fixed |= self is self.trace.size
        self.trace.decide("==", self, self.example)
        return self.example

    __index__ = fixed

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __format__(self, form: str) -> str:
        return format(self.fixed(), form)


@dataclass(frozen=True)
class Scalar:
    """Stands for a NumPy scalar whose value is a symbol."""

    dtype: np.dtype[Any]
    symbol: Symbol


def example(value: T) -> T:
    """Returns a symbol's example with no guard, for what decides nothing in a plan."""
    return cast(T, value.example) if isinstance(value, Symbol) else value


def int64(value: Any) -> Any:
    return Scalar(np.dtype("i8"), value) if isinstance(value, Symbol) else np.int64(value)


def uint32(value: Any) -> Any:
    return Scalar(np.dtype("u4"), value) if isinstance(value, Symbol) else np.uint32(value)


def smaller(one: Any, other: Any) -> int:
    """Works as `min` does, but needs no guard."""
    return _either("min", one, other)


def larger(one: Any, other: Any) -> int:
    return _either("max", one, other)


def _either(operation: str, *pair: Any) -> int:
    for each in pair:
        if isinstance(each, Symbol):
            return cast(int, each.trace.apply(operation, *pair))
    return cast(int, _OPERATIONS[operation][0](*pair))


def text_of(value: Any) -> str:
    return value.name if isinstance(value, Symbol) else repr(+value)  # a bool becomes an int


def steps(
    values: Iterable[Any], language: Mapping[str, str], done: set[str]
) -> Iterator[tuple[str, str]]:
    """Yields the name and the formula of each symbol that the values need, unless it is `done`."""
    for each in values:
        if isinstance(each, Symbol) and each.operation and each.name not in done:
            done.add(each.name)
            yield from steps(each.operands, language, done)
            yield each.name, language[each.operation].format(*map(text_of, each.operands))


def _parts(value: Any) -> dict[Any, Any]:
    """Returns the items of a tuple by their places, or the fields of a dataclass by their names."""
    if isinstance(value, tuple):
        return dict(enumerate(value))
    return {x.name: getattr(value, x.name) for x in fields(value)} if is_dataclass(value) else {}


def found_in(template: Any) -> list[Symbol]:
    if isinstance(template, Symbol):
        return [template]
    return [symbol for part in _parts(template).values() for symbol in found_in(part)]


def filler(template: T) -> Callable[[int], T]:
    """Returns a quick function of the size, which gives the template with its symbols worked out.

    The template may be made of tuples and dataclasses.
    """
    constants: dict[str, Any] = {}

    def constant(value: Any) -> str:
        if type(value) is int:
            return repr(value)
        constants[name := f"c{len(constants)}"] = value
        return name

    def source(value: Any) -> str | None:
        """Returns None for a value with no symbol in it."""
        if isinstance(value, Symbol):
            return value.name
        if isinstance(value, Scalar):
            return f"{constant(value.dtype.type)}({source(value.symbol)})"
        parts = _parts(value)
        if not any((texts := {key: source(part) for key, part in parts.items()}).values()):
            return None
        texts = {key: text or constant(parts[key]) for key, text in texts.items()}
        if not isinstance(value, tuple):
            return f"{constant(type(value))}({', '.join(f'{k}={x}' for k, x in texts.items())})"
        plain = f"({''.join(f'{text}, ' for text in texts.values())})"
        return plain if type(value) is tuple else f"new({constant(type(value))}, {plain})"

    if not (result := source(template)):
        return lambda _: template
    lines = [f"{name} = {text}" for name, text in steps(found_in(template), IN_PYTHON, set())]
    return _function([*lines, f"return {result}"], constants | {"new": tuple.__new__})


def _function(lines: Iterable[str], scope: dict[str, Any]) -> Callable[[int], Any]:
    exec("\n ".join(["def function(size):", *lines]), scope)
    return cast(Callable[[int], Any], scope["function"])
