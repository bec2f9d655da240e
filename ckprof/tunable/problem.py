"""Defines the problem of a user's kernel: its fields, its tensors and its reference."""

import math
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, make_dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from ckprof.core.dtypes import Array, DType
from ckprof.core.errors import UsageError
from ckprof.core.options import option
from ckprof.core.problem import Chunk, Problem, Sample
from ckprof.core.tensor import Tensor
from ckprof.core.tracebacks import located_at
from ckprof.core.values import Integer, Real, Switch, Text
from ckprof.disk import noting_reads
from ckprof.tunable.arguments import DTYPES, In
from ckprof.tunable.recipes import Recipe
from ckprof.tunable.structs import flattened
from ckprof.tunable.views import as_seen, as_stored
from ckprof.verify.bounds import Bound, sum_roundoff
from ckprof.verify.draws import terms_in_a_sum
from ckprof.verify.fills import has_edges
from ckprof.verify.reference import OutOfRange

_EMULATED_ELEMENTS, _EDGE_ELEMENTS = 1 << 18, 1 << 22
_KEPT_SIZE = 256  # a size up to this is never reduced
_KEPT_FACTORS = 9 * 5 * 7 * 11 * 13  # beside 2, which a kernel may need a size to be a multiple of
_SERIAL_ERROR = 4  # roundoffs, times the root of its terms, by which a serial sum may be off
_MOST_ROUNDING = 1000  # times its bound. No larger error is put down to rounding.
_NUDGE = 16  # roundoffs of the type that a kernel computes in
_SUM_NUDGE = 8  # the same, times the root of a sum's length
# Flags and sweep keys that are not settings.
TAKEN = ["json", "out", "junit", "csv", "verbose", "help", "output", "from", "results", "op"]
TAKEN += ["name", "tags", "sizes", "require", "solution_index"]


@dataclass(frozen=True)
class Description:
    """Holds what a `Tunable` says of its problems."""

    arguments: Recipe
    flops: Recipe
    bytes: Recipe
    reference: Recipe
    tolerance: float | None
    some_params: Mapping[str, Any]  # for `arguments`, whose tensors are the same under any
    # Whether every instance that supports the first problem supports the second.
    keeps_instances: Callable[["UserProblem", "UserProblem"], bool]
    scalars: Callable[[Mapping[str, Any]], dict[str, Any]]  # among the arguments
    where: str  # the file and the line of the Tunable

    def located(self) -> AbstractContextManager[None]:
        return located_at(self.where)


@dataclass(frozen=True)
class UserProblem(Problem):
    _attribute_prefix = "field_"  # so that no field can hide a method
    description: ClassVar[Description]

    def __post_init__(self) -> None:
        with self.description.located():
            _ = self._scalars  # which refuses a bad argument
            if not any(tensor.is_written for tensor in self.tensors()):
                raise UsageError("`arguments` has no Out or InOut, so there is nothing to check")

    def declared(self, params: Mapping[str, Any]) -> Mapping[str, Any]:
        declared = self.description.arguments({**self.values(), **params})
        if not isinstance(declared, Mapping):
            raise UsageError(
                "`arguments` must give a dict, in the order of the kernel's parameters"
            )
        declared = flattened(declared)
        if name := next((name for name, value in declared.items() if value is ...), None):
            raise UsageError(f"the argument {name} is still to be filled in")
        return declared

    @cached_property
    def _declared(self) -> Mapping[str, Any]:
        return self.declared(self.description.some_params)

    @cached_property
    def _scalars(self) -> dict[str, Any]:
        return self.description.scalars(self._declared)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        declared = self._declared.items()
        return {name: value.tensor(name) for name, value in declared if isinstance(value, In)}

    def tensors(self) -> Sequence[Tensor]:
        return list(self._tensors.values())

    def adapted(self, name: str, drawn: Array) -> Array:
        if (adapt := self._declared[name].adapt) is None:
            return drawn
        seen = as_seen(self._tensors[name], drawn)
        return self._input(name, Recipe(f"`adapt` of {name}", lambda: adapt(seen)), {})

    def completed(self, inputs: dict[str, Array], kept: Collection[str], seed: int) -> None:
        made = [name for name in inputs if self._declared[name].make and name not in kept]
        for place, name in enumerate(made):
            recipe = Recipe(f"`make` of {name}", self._declared[name].make)
            known = {"rng": np.random.default_rng([seed, place]), **self.values(), **self._scalars}
            earlier = [other for other in inputs if other not in made[place:]]
            wanted = {k: inputs[k] for k in recipe.needs([*known, *earlier]) if k in earlier}
            inputs[name] = self._input(name, recipe, known | self._seen(_widened(wanted)))

    def _input(self, name: str, recipe: Recipe, known: Mapping[str, Any]) -> Array:
        tensor = self._tensors[name]
        with noting_reads(), self.description.located():
            values = as_stored(tensor, recipe(known), recipe.what)
        return np.ascontiguousarray(values, tensor.dtype.numpy)

    def _seen(self, stored: Mapping[str, Array]) -> dict[str, Array]:
        return {name: as_seen(self._tensors[name], values) for name, values in stored.items()}

    @property
    def criteria(self) -> object:
        tensors = [value for value in self._declared.values() if isinstance(value, In)]
        return UserProblem, self.description.reference, self.description.tolerance, tensors

    @property
    def flops(self) -> int:
        return int(self.description.flops(self.values()))

    @property
    def bytes(self) -> int:
        given = self.description.bytes(self.values())
        if given is not None and not (isinstance(given, numbers.Real) and 0 < float(given) < 2**63):
            raise UsageError(f"`bytes` gives {given!r}, not a count above zero")
        return super().bytes if given is None else math.ceil(float(given))

    def notices(self, drawn: Mapping[str, Array]) -> Iterator[str]:
        for tensor in self.tensors():
            name, values = tensor.name, drawn.get(tensor.name, np.zeros(0))
            is_fitted = self._declared[name].adapt or self._declared[name].make or tensor.within
            if values.dtype.kind in "iu" and values.size and not is_fitted:
                yield (
                    f"{name} was drawn from {values.min()} to {values.max()}; "
                    "if it holds lengths or indices, give it `within`, `adapt` or `make`"
                )
            if tensor.is_written and tensor.exact and self.description.tolerance:
                yield (
                    f"`tolerance` does not apply to {name}, as {tensor.dtype} must be exact; "
                    "Out(..., ulps=1) allows one step"
                )

    @property
    def reference_bytes(self) -> int:
        return 8 * sum(t.count * t.transfers for t in self.tensors())

    def reference(self, sample: Sample) -> Iterator[Chunk]:
        outputs = self._outputs(_widened(sample.inputs))
        nudged, terms = dict[str, Array](), dict[str, int]()
        written = [tensor for tensor in self.tensors() if tensor.is_written]
        if sample.at_edge:
            # What follows the overflow of a stored type is the kernel's own choice.
            if not all(np.all(np.abs(outputs[t.name]) <= t.dtype.largest + 1) for t in written):
                raise OutOfRange
            terms = self._terms(sample)
            nudged = self._outputs(self._nudged(sample, max(terms.values(), default=0)))
        for tensor in written:
            name = tensor.name
            before, moved = sample.inputs.get(name), nudged.get(name)
            bound = replace(
                self._bound(name), before=before, nudged=moved, terms=terms.get(name, 0)
            )
            yield from bound.chunks(tensor, outputs[name])

    def _bound(self, name: str) -> Bound:
        declared = self._declared[name]
        tolerance = declared.tolerance if declared.has_own_bound else self.description.tolerance
        return Bound(tolerance, declared.ulps)

    def _terms(self, sample: Sample) -> dict[str, int]:
        """Finds the length of each output's sums, by how far NaNs in the largest input spread."""
        inputs, floats = _widened(sample.inputs), filter(has_edges, self.tensors())
        if not (largest := max(floats, key=lambda tensor: tensor.count, default=None)):
            return {}
        written = [tensor for tensor in self.tensors() if tensor.is_written]
        try:
            inputs[largest.name].flat[[0, -1]] = np.nan
            reached = {k: int((x != x).sum()) for k, x in self._outputs(inputs).items()}
        except (UsageError, IndexError):  # the reference refuses NaN, or the input is empty
            reached = {tensor.name: max(tensor.shape) for tensor in written}
        return {t.name: terms_in_a_sum(reached[t.name], largest.count, t.count) for t in written}

    def advice(self, sample: Sample, error: float) -> str | None:
        floats = [t for t in self.tensors() if has_edges(t) and not self._declared[t.name].make]
        if sample.at_edge and floats:
            declared = self._declared[(name := max(floats, key=lambda t: t.count).name)]
            line = f'"{name}": {type(declared).__name__}(..., within=(low, high))'
            return f"if the kernel has a precondition, state it, as in {line}"
        rounded = [t for t in self.tensors() if t.is_written and not t.exact]
        if not rounded or error > _MOST_ROUNDING:
            return None
        with np.errstate(all="ignore"):
            terms = self._terms(sample)
        needed = error * max(self._bound(t.name).share(t.dtype) for t in rounded)
        usual = max(math.sqrt(terms.get(t.name, 0)) * sum_roundoff(t.dtype) for t in rounded)
        if not 0 < needed <= _SERIAL_ERROR * usual:
            return None
        # Other draws round differently, so it leaves room.
        enough = f"tolerance={4 * max(needed, usual):.1g}"
        return f"the error looks like the rounding of a long sum, and {enough} would pass it"

    def outputs_by(self, recipe: Recipe, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        given = recipe({**self.values(), **self._scalars, **inputs})
        names = [name for name, tensor in self._tensors.items() if tensor.is_written]
        if not isinstance(given, Mapping):
            several = len(names) > 1 and isinstance(given, tuple) and len(given) == len(names)
            given = dict(zip(names, given if several else [given], strict=False))
        if given.keys() != set(names):
            raise UsageError(f"{recipe.what} must give {', '.join(names)}, as a tuple or a dict")
        return dict(given)

    def _outputs(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        with noting_reads(), self.description.located():
            given = self.outputs_by(self.description.reference, self._seen(inputs))
            return {k: as_stored(self._tensors[k], x, "`reference`") for k, x in given.items()}

    def _nudged(self, sample: Sample, terms: int) -> dict[str, Array]:
        """Moves the inputs by a few roundoffs, to show how much the problem magnifies rounding."""
        nudged, random = _widened(sample.inputs), np.random.default_rng(0)
        # A kernel may round what it derives from an input to 16 bits, if a type or a bound is so.
        short = [t.dtype.roundoff for t in self.tensors() if t.dtype in (DType.FP16, DType.BF16)]
        short += (self._bound(t.name).tolerance or 0 for t in self.tensors() if t.is_written)
        for tensor in filter(has_edges, self.tensors()):
            step = max(_NUDGE * sum_roundoff(tensor.dtype), min(max(short), DType.BF16.roundoff))
            values = nudged[tensor.name]
            values *= 1 + step * random.uniform(-1, 1, tensor.shape)
            # Those moves cancel in a sum. Its own rounding is as if all its terms moved together.
            for axis, length in enumerate(tensor.shape):
                step = _SUM_NUDGE * math.sqrt(min(length, terms)) * sum_roundoff(tensor.dtype)
                lines = *tensor.shape[:axis], 1, *tensor.shape[axis + 1 :]
                values *= 1 + step * random.uniform(-1, 1, lines)
        return nudged

    def reduced(self) -> Self:
        return self._within(_EMULATED_ELEMENTS)

    def reduced_for_edges(self) -> Self:
        return self._within(_EDGE_ELEMENTS)

    def _within(self, elements: int) -> Self:
        """Cuts the largest size in turn, while the constraints agree."""

        def count(problem: UserProblem) -> int:
            return sum(tensor.count for tensor in problem.tensors())

        small, sizes = self, [name for name, each in self.options().items() if each.size]
        while sizes and count(small) > elements:
            name = max(sizes, key=small.values().__getitem__)
            size = small.values()[name]
            try:
                smaller = small.replaced(**{name: _halved(size, self.values()[name])})
                fits = size > _KEPT_SIZE and self.description.keeps_instances(self, smaller)
            except UsageError:
                fits = False
            if fits and count(smaller) < count(small):
                small = smaller
            else:
                sizes.remove(name)
        return small


def _halved(size: int, whole: int) -> int:
    """Returns about half, keeping the small odd factors of `whole` and a power of 2's remainder."""
    odd = math.gcd(whole, _KEPT_FACTORS)
    if size < 64 * odd:
        odd = 1
    unit = odd << max((size // odd).bit_length() - 2, 0)
    return unit + size % unit


def _widened(inputs: Mapping[str, Array]) -> dict[str, Array]:
    def wide(dtype: np.dtype[Any]) -> Any:
        if dtype in (np.bool_, np.uint64):
            return dtype
        return np.int64 if dtype.kind in "iu" else np.float64

    return {name: values.astype(wide(values.dtype)) for name, values in inputs.items()}


def problem_type(description: Description, defaults: Mapping[str, Any]) -> type[UserProblem]:
    for name in defaults:
        if name in TAKEN:
            raise UsageError(f"`problem` cannot have {name!r}, a name that ckprof uses itself")
    prefix = UserProblem._attribute_prefix
    fields = [(prefix + name, object, _field(name, value)) for name, value in defaults.items()]
    namespace = {"description": description, "__module__": __name__}
    return make_dataclass("Problem", fields, bases=(UserProblem,), namespace=namespace, frozen=True)


def _field(name: str, default: Any) -> Any:
    if isinstance(default, bool):
        return option(default, Switch(), "A switch.")
    if isinstance(default, int) and default >= 0:
        return option(default, Integer(), "A size.", size=True)
    if isinstance(default, float):
        return option(default, Real(), "A number.")
    if isinstance(default, str) and name.endswith("dtype"):
        return option(DTYPES.parse(default), DTYPES, "An element type.")
    if isinstance(default, str):
        return option(default, Text("TEXT"), "A word.")
    raise UsageError(f"`problem`: {name} must default to a size, a float, a bool or a string")
