"""Defines `Tunable`, which holds all that ckprof has to know of a user's kernel."""

import inspect
import keyword
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np

from ckprof import ops
from ckprof.core.errors import UsageError
from ckprof.core.op import Op
from ckprof.core.space import MAX_LISTED, Space
from ckprof.core.tracebacks import located_at
from ckprof.core.values import check_source_size
from ckprof.disk import origin_of
from ckprof.ops.copy import COPY
from ckprof.tunable.arguments import c_scalars, check_tolerance
from ckprof.tunable.baselines import baseline
from ckprof.tunable.configuration import Configuration, Launcher, Program
from ckprof.tunable.cuda import CudaLauncher, check_placeholders, file_kernel, unused
from ckprof.tunable.functions import only_kernel
from ckprof.tunable.launches import Launch
from ckprof.tunable.problem import Description, UserProblem, problem_type
from ckprof.tunable.recipes import Recipe

_Path: TypeAlias = str | os.PathLike[str]

_VALUE = re.compile(r"[\w .:<>+-]+")
_MAX_VALUES = 100_000  # of one parameter


class Tunable:
    """Describes a CUDA or Triton kernel, its parameter space, and which result is right.

    Each function takes, by name, whichever of the problem's fields and the parameters it needs.
    `reference` and `baselines` take the inputs too. Parameters are macros, except those of
    `runtime`, and those that an entry names in braces, as in "sum<{THREADS}>". What runs is one
    kernel (`grid` and `block`), several (`launches`), or a launcher (`host`). A `@triton.jit`
    function takes `grid` alone, and its parameters are constexprs and options.
    """

    def __init__(
        self,
        source: Any,
        *,
        arguments: Callable[..., Mapping[str, Any]] | Mapping[str, Any],
        grid: Any = None,
        block: Any = None,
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
        cluster: Callable[..., int] | int = 1,
        launches: Callable[..., Sequence[Launch]] | Sequence[Launch] | None = None,
        host: str | None = None,
        runtime: str | Iterable[str] = (),
        compiler: str = "auto",
        include_dirs: _Path | Iterable[_Path] = (),
        options: str | Iterable[str] = (),
        baselines: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        description = {name: value for name, value in locals().items() if name != "self"}
        # A relative path starts from the file that names it; in a notebook, from where that runs.
        frame = inspect.stack(0)[1]
        caller = Path(frame.frame.f_globals.get("__file__", "notebook"))
        self._where = f"{frame.filename}:{frame.lineno}"
        folders = [_beside(caller, path) for path in _listed(include_dirs)]
        if isinstance(source, str | os.PathLike):
            function, self.source = None, _beside(caller, source)
        else:
            function = _triton_function(source)
            self.source = function.file
        self.name = ops.normalized(name or (function.name if function else self.source.stem))
        self._defaults = dict(problem or {})
        self._axes = {key: _axis(key, values) for key, values in (params or {}).items()}
        runtime, constraints = _listed(runtime), _listed(constraints)
        options = options.split() if isinstance(options, str) else [*map(str, options)]
        # Paths are now absolute, and whatever could be read only once is a list.
        self._description = description | {
            "source": function or self.source,
            "params": self._axes,
            "runtime": runtime,
            "constraints": constraints,
            "include_dirs": folders,
            "options": options,
        }
        self._check_names(runtime)
        check_tolerance(tolerance)
        self.tolerance, names = tolerance, [*self._defaults, *self._axes]
        self.arguments = _recipe("arguments", arguments, names)
        self.flops = _recipe("flops", flops, self._defaults)
        self.bytes = _recipe("bytes", bytes, self._defaults)
        self.reference = Recipe("`reference`", reference)
        self._baselines = tuple(baseline(*each) for each in (baselines or {}).items())
        macros, kept_out = _recipe("defines", defines or {}, names), frozenset(runtime)
        functions = arguments, grid, block, shared_bytes, cluster, launches, defines, *constraints
        used = frozenset(
            name for x in filter(callable, functions) for name in Recipe("", x).takes(self._axes)
        )
        if idle := [
            name for name in runtime if name not in used and f"{{{name}}}" not in str(entry or host)
        ]:
            raise unused(idle[0], ())
        launcher: Launcher
        if function:
            from ckprof.compilers import triton as triton_compiler
            from ckprof.tunable import triton

            of_cuda = block, entry, launches, host, shared_bytes, folders, options
            if grid is None or any(of_cuda) or (cluster, compiler) != (1, "auto"):
                raise UsageError("a Triton kernel takes `grid`, and no other word on its launch")
            launcher = triton.TritonLauncher(
                function, _recipe("grid", grid, names), macros, kept_out
            )
            launcher.check_parameters(self._axes)
            self.entry, self._scalars = function.name, triton.scalars
            self._versions = {"triton": triton_compiler.version()}
        else:
            check_source_size(self.source)
            is_single = grid is not None or block is not None or entry is not None
            ways = is_single, launches is not None, host is not None
            if ways.count(True) != 1 or (is_single and (grid is None or block is None)):
                raise UsageError("give `grid` and `block`, or else `launches`, or else `host`")
            self.entry = (entry or only_kernel(self.source)) if is_single else host or ""
            check_placeholders(self.entry, names)
            fields = {"entry": self.entry, "grid": grid, "block": block}
            fields |= {"shared_bytes": shared_bytes, "cluster": cluster}
            single = {key: _recipe(key, given, names) for key, given in fields.items()}
            kernel = file_kernel(self.source, compiler, folders, options, host)
            several = launches is not None and _recipe("launches", launches, names)
            launcher = CudaLauncher(kernel, several or single, macros, kept_out, used)
            self._scalars, self._versions = c_scalars, {}
        rules = [Recipe(f"constraint {i}", rule) for i, rule in enumerate(constraints, 1)]
        legality = [rule for rule in rules if set(rule.needs(names)) <= self._axes.keys()]
        self._program = Program(launcher, legality, [r for r in rules if r not in legality])

    def _check_names(self, runtime: Iterable[str]) -> None:
        names = [*self._defaults, *self._axes]
        for name in names:
            is_word = re.fullmatch(r"[A-Za-z]\w*", str(name), re.ASCII)
            if not is_word or keyword.iskeyword(name) or names.count(name) > 1:
                raise UsageError(f"{name!r} cannot name a field or a parameter, or names both")
        if unknown := [name for name in runtime if name not in self._axes]:
            raise UsageError(f"`runtime` has {unknown[0]!r}, which is no parameter")

    @cached_property
    def op(self) -> Op[UserProblem]:
        with located_at(self._where):
            return self._op()

    def _op(self) -> Op[UserProblem]:
        space = Space(self._axes, lambda each: Configuration(tuple(each.items()), self._program))
        instances = space.instances() if space.size <= MAX_LISTED else ()
        if space.size <= MAX_LISTED and not instances:
            raise UsageError("the constraints leave no combination of the parameters")
        first = instances[0].params if instances else {k: v[0] for k, v in self._axes.items()}
        recipes = self.arguments, self.flops, self.bytes, self.reference
        description = Description(
            *recipes, self.tolerance, first, self.keeps_instances, self._scalars, self._where
        )
        problem = problem_type(description, self._defaults)
        baselines = self._baselines + (() if problem().flops else (COPY,))
        example = " ".join(problem().flags())
        op = Op(self.name, example, problem, instances, ({},), baselines, space)
        op = replace(op, versions=self._versions, description=self._description)
        return replace(op, origin=origin_of(self.source))

    def keeps_instances(self, problem: UserProblem, smaller: UserProblem) -> bool:
        if self._program.support and not self.op.instances:
            return False
        instances = cast(tuple[Configuration, ...], self.op.instances)
        supporters = (i for i in instances if not i.failed_rule(problem))
        return not any(instance.failed_rule(smaller) for instance in supporters)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the list of instances, which a worker does not need."""
        return {name: value for name, value in vars(self).items() if name != "op"}


def _beside(caller: Path, path: _Path) -> Path:
    return (caller.parent / Path(path).expanduser()).resolve()


def _triton_function(source: object) -> Any:
    if "triton" not in sys.modules:
        raise UsageError(f"expected a CUDA file or a @triton.jit function, not {source!r:.60}")
    from ckprof.compilers.triton.internals.function import Function

    return Function.of(source)


def _listed(given: Any) -> list[Any]:
    return [given] if callable(given) or isinstance(given, str | os.PathLike) else list(given)


def _recipe(argument: str, given: Any, available: Iterable[str]) -> Recipe:
    recipe = Recipe(f"`{argument}`", given)
    recipe.needs(list(available))
    return recipe


def _axis(name: str, values: Iterable[Any]) -> list[Any]:
    given = [values] if isinstance(values, str | int | float) else values
    axis = [v.item() if isinstance(v, np.generic) else v for v in islice(given, _MAX_VALUES + 1)]
    if not 1 <= len(axis) <= _MAX_VALUES:
        raise UsageError(f"the parameter {name} takes from 1 to {_MAX_VALUES:,} values")
    for value in axis:
        if not (isinstance(value, int | float | str) and _VALUE.fullmatch(str(value))):
            raise UsageError(f"the parameter {name} cannot be {value!r}: use numbers or C names")
    return list({str(value): value for value in axis}.values())
