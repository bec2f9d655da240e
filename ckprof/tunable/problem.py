"""The problem of a user's kernel: its fields, its tensors, and its reference with a tolerance."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, make_dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from ckprof.core.dtypes import Array
from ckprof.core.errors import UsageError
from ckprof.core.options import option
from ckprof.core.plan import Argument
from ckprof.core.problem import STANDARD, Chunk, Expected, Problem, Sample
from ckprof.core.tensor import Tensor
from ckprof.core.values import Integer, Real, Switch, Text
from ckprof.tunable.arguments import DTYPES, In, lowered
from ckprof.tunable.recipes import Recipe

_CHUNK = 1 << 19
_SAMPLES = 1 << 16  # from which an output's typical size is taken
_EMULATED_ELEMENTS = 1 << 18
_KEPT_SIZE = 256  # a size up to this is never reduced
_SUM_ROUNDINGS = 256  # the default tolerance of fp32 and fp64 outputs, in roundoffs
# Flags and sweep keys that are not settings.
_TAKEN = (
    "json out junit csv verbose help output from results op name tags sizes require solution_index"
)


@dataclass(frozen=True)
class Description:
    """What a `Tunable` says of its problems."""

    arguments: Recipe
    flops: Recipe
    reference: Recipe
    tolerance: float | None
    # Whether every instance that supports the first problem supports the second.
    keeps_instances: Callable[["UserProblem", "UserProblem"], bool]


@dataclass(frozen=True)
class UserProblem(Problem):
    _attribute_prefix = "field_"  # so that no field can hide a method
    description: ClassVar[Description]

    def __post_init__(self) -> None:
        if not any(tensor.is_written for tensor in self.tensors()):
            raise UsageError("`arguments` has no Out or InOut, so there is nothing to check")

    @cached_property
    def _declared(self) -> Mapping[str, Any]:
        declared = self.description.arguments(self.values())
        if not isinstance(declared, Mapping):
            raise UsageError(
                "`arguments` must give a dict, in the order of the kernel's parameters"
            )
        return declared

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        return {name: lowered(name, value) for name, value in self._declared.items()}

    def tensors(self) -> Sequence[Tensor]:
        declared = ((name, self._declared[name]) for name in self.arguments)
        return [value.tensor(name) for name, value in declared if isinstance(value, In)]

    def adapted(self, name: str, drawn: Array) -> Array:
        if (adapt := self._declared[name].adapt) is None:
            return drawn
        fit = Recipe(f"`adapt` of {name}", lambda: adapt(drawn))({})
        return np.ascontiguousarray(_shaped(fit, f"`adapt` of {name}", drawn.shape), drawn.dtype)

    @property
    def criteria(self) -> object:
        tensors = [value for value in self._declared.values() if isinstance(value, In)]
        return UserProblem, self.description.reference, self.description.tolerance, tensors

    @property
    def flops(self) -> int:
        return int(self.description.flops(self.values()))

    @property
    def reference_bytes(self) -> int:
        return 8 * sum(t.count * (t.is_read + t.is_written) for t in self.tensors())

    def reference(self, sample: Sample) -> Iterator[Chunk]:
        scalars = {
            name: x.item() for name, x in self.arguments.items() if isinstance(x, np.generic)
        }
        inputs = {
            name: values.astype(np.int64 if values.dtype.kind in "iu" else np.float64)
            for name, values in sample.inputs.items()
        }
        given = self.description.reference({**self.values(), **scalars, **inputs})
        outputs = {tensor.name: tensor for tensor in self.tensors() if tensor.is_written}
        if not isinstance(given, Mapping):
            several = len(outputs) > 1 and isinstance(given, tuple) and len(given) == len(outputs)
            given = dict(zip(outputs, given if several else [given], strict=False))
        if given.keys() != outputs.keys():
            raise UsageError(f"`reference` must give {', '.join(outputs)}, as a tuple or a dict")
        for name, tensor in outputs.items():
            yield from self._chunks(tensor, _shaped(given[name], "`reference`", tensor.shape))

    def _chunks(self, tensor: Tensor, values: Array) -> Iterator[Chunk]:
        """The error allowed is a share of the element's size plus the typical one's, since a sum
        that cancels keeps the errors of its terms."""
        share = self.description.tolerance
        if share is None:
            share = tensor.dtype.roundoff * (_SUM_ROUNDINGS if tensor.dtype.size > 2 else 1)
        places = np.random.default_rng(0).integers(max(values.size, 1), size=_SAMPLES)
        sizes = np.abs(values.flat[places].astype(np.float64)) if values.size else np.zeros(0)
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        typical = np.median(sizes) if sizes.size else 0.0
        row = values.size // max(len(values), 1)
        height = max(1, _CHUNK // max(row, 1))

        def chunk(top: int) -> list[Expected]:
            part = np.ascontiguousarray(values[top : top + height])
            errors = {} if tensor.exact else {STANDARD: share * (np.abs(part) + typical)}
            return [Expected(tensor.name, top * row, part, errors)]

        return (partial(chunk, top) for top in range(0, len(values), height))

    def reduced(self) -> Self:
        """Halves the largest size, and keeps it modulo a power of two, while constraints agree."""
        small, sizes = self, [name for name, each in self.options().items() if each.size]
        while sizes and sum(tensor.count for tensor in small.tensors()) > _EMULATED_ELEMENTS:
            name = max(sizes, key=small.values().__getitem__)
            size = small.values()[name]
            half = 1 << max(size.bit_length() - 2, 0)
            try:
                smaller = small.replaced(**{name: half + size % half})
                fits = size > _KEPT_SIZE and self.description.keeps_instances(self, smaller)
            except UsageError:
                fits = False
            if fits and smaller.bytes < small.bytes:
                small = smaller
            else:
                sizes.remove(name)
        return small


def _shaped(given: Any, what: str, shape: tuple[int, ...]) -> Array:
    values = np.atleast_1d(given)
    if values.shape != shape or values.dtype.kind not in "biufV":
        raise UsageError(f"{what} gives {values.dtype} of the shape {values.shape}, not {shape}")
    return values


def problem_type(description: Description, defaults: Mapping[str, Any]) -> type[UserProblem]:
    for name in defaults:
        if name in _TAKEN.split():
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
