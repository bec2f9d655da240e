"""`Tunable`: all that ckprof has to know of a user's kernel."""

import inspect
import keyword
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from ckprof import ops
from ckprof.core.errors import UsageError
from ckprof.core.instance import Instance
from ckprof.core.op import Op
from ckprof.core.plan import Kernel, KernelLaunch, Plan
from ckprof.core.space import MAX_LISTED, Space, name_of
from ckprof.core.target import Target
from ckprof.ops.copy import COPY
from ckprof.tunable.arguments import check_tolerance
from ckprof.tunable.problem import Description, UserProblem, problem_type
from ckprof.tunable.recipes import Recipe
from ckprof.tunable.signature import signature_check

_MAX_VALUES = 100_000  # of one parameter
_ENTRY = re.compile(r"__global__(?:__launch_bounds__\s*\([^{;]*?\)\s|[^({;])*?\b(?!__)(\w+)\s*\(")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class Tunable:
    """A CUDA kernel, its parameter space, and the NumPy function that says what is right.

    Each function takes, by name, whichever of the problem's fields and the parameters it needs.
    `arguments` takes fields alone, and `reference` takes the inputs too, as float64 or int64.
    Parameters are macros, except those that `entry` names in braces, as in "sum<{THREADS}>".
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        arguments: Callable[..., Mapping[str, Any]] | Mapping[str, Any],
        grid: Any,
        block: Any,
        reference: Callable[..., Any],
        problem: Mapping[str, int | float | bool | str] | None = None,
        params: Mapping[str, Iterable[int | float | bool | str]] | None = None,
        constraints: Callable[..., bool] | Iterable[Callable[..., bool]] = (),
        entry: str | None = None,
        defines: Callable[..., Mapping[str, object]] | Mapping[str, object] | None = None,
        shared_bytes: Callable[..., int] | int = 0,
        flops: Callable[..., int] | int = 0,
        bytes: Callable[..., int] | int | None = None,
        tolerance: float | None = None,
        name: str | None = None,
    ) -> None:
        # A relative path starts from the file that names it; in a notebook, from where that runs.
        caller = Path(inspect.stack(0)[1].frame.f_globals.get("__file__", "notebook"))
        self.source = (caller.parent / Path(source).expanduser()).resolve()
        self.name = ops.spelt(name or self.source.stem)
        self._defaults = dict(problem or {})
        self._axes = {key: _axis(key, values) for key, values in (params or {}).items()}
        self.entry = entry or self._only_entry()
        self.tolerance = tolerance
        self.arguments, self.flops = Recipe("`arguments`", arguments), Recipe("`flops`", flops)
        self.grid, self.block = Recipe("`grid`", grid), Recipe("`block`", block)
        self.reference, self.bytes = Recipe("`reference`", reference), Recipe("`bytes`", bytes)
        self.defines = Recipe("`defines`", defines or {})
        self.shared_bytes = Recipe("`shared_bytes`", shared_bytes)
        rules = [constraints] if callable(constraints) else constraints
        self._constraints = [Recipe(f"constraint {i}", rule) for i, rule in enumerate(rules, 1)]
        self._check()

    def _only_entry(self) -> str:
        try:
            text = self.source.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise UsageError(f"cannot read {self.source}: {error.strerror}") from None
        found = set(_ENTRY.findall(re.sub(r"(?s)//[^\n]*|/\*.*?\*/", "", text)))
        if len(found) != 1:
            raise UsageError(
                f"{self.source.name} has {len(found)} __global__ functions as UTF-8 text; "
                "name the one to tune as `entry`"
            )
        return str(found.pop())

    def _check(self) -> None:
        names = [*self._defaults, *self._axes]
        for name in names:
            is_word = re.fullmatch(r"[A-Za-z]\w*", str(name), re.ASCII)
            if not is_word or keyword.iskeyword(name) or names.count(name) > 1:
                raise UsageError(f"{name!r} cannot name a field or a parameter, or names both")
        if name := min(set(_PLACEHOLDER.findall(self.entry)).difference(names), default=""):
            raise UsageError(f"`entry` asks for {name!r}, which is no field or parameter")
        if self.name in ops.RESERVED:
            raise UsageError(f"ckprof has an op called {self.name!r}; give this one a `name`")
        check_tolerance(self.tolerance)
        self.arguments.needs(self._defaults)
        self.flops.needs(self._defaults)
        self.bytes.needs(self._defaults)
        for recipe in self.grid, self.block, self.defines, self.shared_bytes:
            recipe.needs(names)
        # A rule on parameters alone shapes the space; others decide what supports a problem.
        self.legality = [r for r in self._constraints if set(r.needs(names)) <= self._axes.keys()]
        self.support = [rule for rule in self._constraints if rule not in self.legality]

    @cached_property
    def op(self) -> Op[UserProblem]:
        space = Space(self._axes, lambda params: Configuration(tuple(params.items()), self))
        instances = space.instances() if space.size <= MAX_LISTED else ()
        if space.size <= MAX_LISTED and not instances:
            raise UsageError("the constraints leave no combination of the parameters")
        recipes = self.arguments, self.flops, self.bytes, self.reference
        description = Description(*recipes, self.tolerance, self.keeps_instances)
        problem = problem_type(description, self._defaults)
        baselines = () if problem().flops else (COPY,)
        example = " ".join(problem().flags())
        return Op(self.name, example, problem, instances, ({},), baselines, space)

    def keeps_instances(self, problem: UserProblem, smaller: UserProblem) -> bool:
        if self.support and not self.op.instances:
            return False
        instances = cast(tuple[Configuration, ...], self.op.instances)
        supporters = (i for i in instances if not i.failed_rule(problem))
        return not any(instance.failed_rule(smaller) for instance in supporters)

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs no list of instances."""
        return {name: value for name, value in vars(self).items() if name != "op"}


def _axis(name: str, values: Iterable[Any]) -> list[Any]:
    given = [values] if isinstance(values, str | int | float) else values
    axis = [v.item() if isinstance(v, np.generic) else v for v in islice(given, _MAX_VALUES + 1)]
    if not 1 <= len(axis) <= _MAX_VALUES:
        raise UsageError(f"the parameter {name} takes from 1 to {_MAX_VALUES:,} values")
    for value in axis:
        if not isinstance(value, int | float | str) or not re.fullmatch(
            r"[\w .:<>+-]+", str(value)
        ):
            raise UsageError(f"the parameter {name} cannot be {value!r}: use numbers or C names")
    return list({str(value): value for value in axis}.values())


@dataclass(frozen=True)
class Configuration(Instance[UserProblem]):
    family = "user"
    values: tuple[tuple[str, Any], ...]
    kernel: Tunable = field(compare=False)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.values)

    @property
    def name(self) -> str:
        return name_of(self.params)

    @property
    def is_legal(self) -> bool:
        return all(rule(self.params) for rule in self.kernel.legality)

    def unsupported(self, problem: UserProblem, target: Target) -> str | None:
        rule = self.failed_rule(problem)
        return f"{rule.what} fails" if rule else None

    def failed_rule(self, problem: UserProblem) -> Recipe | None:
        known = problem.values() | self.params
        return next((rule for rule in self.kernel.support if not rule(known)), None)

    def plan(self, problem: UserProblem, target: Target) -> Plan:
        spec, known = self.kernel, problem.values() | self.params
        entry = _PLACEHOLDER.sub(lambda found: _in_c(known[found[1]]), spec.entry)
        macros = {name: value for name, value in self.values if f"{{{name}}}" not in spec.entry}
        defines = tuple((k, _in_c(v)) for k, v in (macros | dict(spec.defines(known))).items())
        check = signature_check(entry, problem.arguments, problem.tensors())
        kernel = Kernel(spec.source, entry, defines, foreign=True, suffix=check)
        grid, block = _extents(spec.grid, known), _extents(spec.block, known)
        shared_bytes, *_ = _extents(spec.shared_bytes, known)
        arguments = tuple(problem.arguments.values())
        return Plan((KernelLaunch(kernel, grid, block, arguments, shared_bytes),))


def _in_c(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _extents(recipe: Recipe, known: Mapping[str, Any]) -> tuple[int, ...]:
    given = recipe(known)
    try:
        extents = tuple(map(operator.index, given if isinstance(given, list | tuple) else [given]))
    except TypeError:
        extents = ()
    if not 1 <= len(extents) <= 3 or min(extents) < 0:
        raise UsageError(f"{recipe.what} gives {given!r}, not whole numbers; see ckprof.ceil_div")
    return extents
