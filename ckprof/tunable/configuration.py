"""One combination of a user's parameters, and its plan."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckprof.core.errors import UsageError, suggest
from ckprof.core.instance import Instance
from ckprof.core.plan import Argument, Kernel, KernelLaunch, LauncherCall, Memset, Plan, Step
from ckprof.core.space import name_of
from ckprof.core.target import Target
from ckprof.tunable.arguments import In, Scratch, lowered
from ckprof.tunable.launches import Launch
from ckprof.tunable.problem import UserProblem
from ckprof.tunable.recipes import Recipe
from ckprof.tunable.signature import signature_check

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Program:
    """What a `Tunable` says of its instances."""

    kernel: Kernel  # the file and how to compile it
    launches: Recipe | Mapping[str, Recipe]  # all of them, or the fields of the only one
    defines: Recipe
    runtime: frozenset[str]
    legality: Sequence[Recipe]  # rules on parameters alone, which shape the space
    support: Sequence[Recipe]  # the others


@dataclass(frozen=True)
class Configuration(Instance[UserProblem]):
    family = "user"
    values: tuple[tuple[str, Any], ...]
    program: Program = field(compare=False)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.values)

    @property
    def name(self) -> str:
        return name_of(self.params)

    @property
    def is_legal(self) -> bool:
        return all(rule(self.params) for rule in self.program.legality)

    def unsupported(self, problem: UserProblem, target: Target) -> str | None:
        rule = self.failed_rule(problem)
        return f"{rule.what} fails" if rule else None

    def failed_rule(self, problem: UserProblem) -> Recipe | None:
        known = problem.values() | self.params
        return next((rule for rule in self.program.support if not rule(known)), None)

    def plan(self, problem: UserProblem, target: Target) -> Plan:
        program, known = self.program, problem.values() | self.params
        declared = problem.declared(self.params)
        tensors = [x.tensor(name) for name, x in declared.items() if isinstance(x, In)]
        if tensors != problem.tensors():
            raise UsageError("in `arguments`, only scalars and Scratch may depend on parameters")
        scratch = {name: x for name, x in declared.items() if isinstance(x, Scratch)}
        own = tuple(x.tensor(name) for name, x in scratch.items())
        steps: list[Step] = [Memset(name) for name, x in scratch.items() if x.zeroed]
        launches = self._launches(known, list(declared))
        entries = "".join(launch.entry for launch in launches)
        kept_out = program.runtime.union(_PLACEHOLDER.findall(entries))
        macros = {name: value for name, value in self.values if name not in kept_out}
        defines = tuple((k, _in_c(v)) for k, v in (macros | dict(program.defines(known))).items())
        for launch in launches:
            entry, named = _filled(launch.entry, known), _named(launch.arguments, declared)
            check = signature_check(entry, named, [*tensors, *own])
            kernel = replace(program.kernel, entry=entry, defines=defines, suffix=check)
            steps.append(_step(launch, kernel, tuple(value for _, value in named)))
        return Plan(tuple(steps), scratch=own)

    def _launches(self, known: Mapping[str, Any], names: Sequence[str]) -> Sequence[Launch]:
        launches = self.program.launches
        if isinstance(launches, Mapping):
            return [Launch(arguments=names, **{k: each(known) for k, each in launches.items()})]
        given = launches(known)
        if not (isinstance(given, list | tuple) and {type(each) for each in given} == {Launch}):
            raise UsageError(f"`launches` gives {given!r:.60}, not a list of ckprof.Launch")
        return given


def _step(launch: Launch, kernel: Kernel, arguments: tuple[Argument, ...]) -> Step:
    if kernel.is_launcher:
        return LauncherCall(kernel, arguments)
    grid, block, (shared_bytes, *_), (cluster, *_) = map(
        launch.extents, ("grid", "block", "shared_bytes", "cluster")
    )
    return KernelLaunch(kernel, grid, block, arguments, shared_bytes, cluster)


def _named(arguments: Sequence[Any], declared: Mapping[str, Any]) -> list[tuple[str, Argument]]:
    named = []
    for place, given in enumerate(arguments, 1):
        if isinstance(given, In | Scratch) or (isinstance(given, str) and given not in declared):
            hint = suggest(str(given), declared)
            raise UsageError(f"a Launch takes {given!r}, which `arguments` does not name; {hint}")
        is_name = isinstance(given, str)
        name, value = (given, declared[given]) if is_name else (f"argument{place}", given)
        named.append((name, lowered(name, value)))
    return named


def check_placeholders(entry: str, known: Iterable[str]) -> None:
    if name := min(set(_PLACEHOLDER.findall(entry)).difference(known), default=""):
        raise UsageError(f"`entry` asks for {name!r}, which is no field or parameter")


def _filled(entry: str, known: Mapping[str, Any]) -> str:
    check_placeholders(entry, known)
    return _PLACEHOLDER.sub(lambda found: _in_c(known[found[1]]), entry)


def _in_c(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)
