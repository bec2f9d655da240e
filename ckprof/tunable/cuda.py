"""Makes the launches of a user's CUDA file."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckprof.compilers import pytorch
from ckprof.compilers.constants import derived_value
from ckprof.compilers.sources import reach_of
from ckprof.core.errors import InstanceError, UsageError, suggest
from ckprof.core.plan import Argument, Kernel, KernelLaunch, LauncherCall, Step, in_c
from ckprof.core.target import Target
from ckprof.tunable.arguments import In, Scratch, lowered
from ckprof.tunable.functions import takes_tensors
from ckprof.tunable.launches import Launch
from ckprof.tunable.recipes import Recipe
from ckprof.tunable.signature import count_check, signature_check
from ckprof.tunable.structs import outermost

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_COMPILERS = ("auto", "nvrtc", "nvcc")


@dataclass(frozen=True)
class CudaLauncher:
    kernel: Kernel  # the file and how to compile it
    launches: Recipe | Mapping[str, Recipe]  # all of them, or the fields of the only one
    defines: Recipe
    runtime: frozenset[str]
    used: frozenset[str]  # the parameters that the description's functions ask for

    def __call__(
        self, declared: Mapping[str, Any], fields: dict[str, Any], params: dict[str, Any], _: Target
    ) -> list[Step]:
        known, steps = fields | params, []
        launches = self._launches(known, outermost(declared))
        entries = "".join(launch.entry for launch in launches)
        kept_out = self.runtime.union(_PLACEHOLDER.findall(entries))
        macros = {name: value for name, value in params.items() if name not in kept_out}
        kernel = replace(self.kernel, defines=tuple((k, in_c(v)) for k, v in macros.items()))
        _check_parameters(kernel, self.used)
        defines = tuple((k, in_c(v)) for k, v in (macros | dict(self.defines(known))).items())
        for launch in launches:
            entry, named = _filled(launch.entry, known), _named(launch.arguments, declared)
            if kernel.takes_tensors:
                check = count_check(entry, named)
            else:
                check = signature_check(entry, named, declared)
            kernel = replace(self.kernel, entry=entry, defines=defines, suffix=check)
            steps.append(_step(launch, kernel, tuple(lowered(*x, declared) for x in named)))
        return steps

    def _launches(self, known: Mapping[str, Any], names: Sequence[str]) -> Sequence[Launch]:
        launches = self.launches
        if isinstance(launches, Mapping):
            return [Launch(arguments=names, **{k: each(known) for k, each in launches.items()})]
        given = launches(known)
        if not (isinstance(given, list | tuple) and {type(each) for each in given} == {Launch}):
            raise UsageError(f"`launches` gives {given!r:.60}, not a list of ckprof.Launch")
        return given


def _check_parameters(kernel: Kernel, used: Iterable[str]) -> None:
    """`used` are those that the description's functions ask for."""
    try:
        reach = reach_of(kernel)
    except InstanceError:  # compiling will say that the file cannot be read
        return
    words, names = reach.words, [name for name, _ in kernel.defines]
    for name in names:
        if value := derived_value(name, reach.source):
            raise UsageError(
                f"{kernel.source.name} computes the parameter {name}, as `{value}`; "
                "tune the constants that it is computed from, or list it in `runtime`"
            )
    for name in sorted(set(names) - words - set(used)):
        pasted = (
            word for cut in range(len(name)) for word in (f"{name[:cut]}##", f"##{name[cut:]}")
        )
        if words.isdisjoint(pasted):
            raise unused(name, words)


def unused(name: str, known: Iterable[str]) -> UsageError:
    near = "".join(f"; did you mean {x!r}?" for x in difflib.get_close_matches(name, known, 1))
    return UsageError(
        f"nothing uses the parameter {name}: not the source, its headers, `entry`, "
        f"nor a function of the description{near}"
    )


def _step(launch: Launch, kernel: Kernel, arguments: tuple[Argument, ...]) -> Step:
    if kernel.is_launcher:
        return LauncherCall(kernel, arguments)
    grid, block, (shared_bytes, *_), (cluster, *_) = map(
        launch.extents, ("grid", "block", "shared_bytes", "cluster")
    )
    return KernelLaunch(kernel, grid, block, arguments, shared_bytes, cluster)


def _named(arguments: Sequence[Any], declared: Mapping[str, Any]) -> list[tuple[str, Any]]:
    named = []
    for place, given in enumerate(arguments, 1):
        if isinstance(given, In | Scratch) or (isinstance(given, str) and given not in declared):
            hint = suggest(str(given), declared)
            raise UsageError(f"a Launch takes {given!r}, which `arguments` does not name; {hint}")
        is_name = isinstance(given, str)
        named.append((given, declared[given]) if is_name else (f"argument{place}", given))
    return named


def check_placeholders(entry: str, known: Iterable[str]) -> None:
    if name := min(set(_PLACEHOLDER.findall(entry)).difference(known), default=""):
        raise UsageError(f"`entry` asks for {name!r}, which is no field or parameter")


def _filled(entry: str, known: Mapping[str, Any]) -> str:
    check_placeholders(entry, known)
    return _PLACEHOLDER.sub(lambda found: in_c(known[found[1]]), entry)


def file_kernel(
    source: Path, compiler: str, folders: list[Path], options: list[str], host: str | None
) -> Kernel:
    is_launcher = host is not None
    if compiler not in _COMPILERS or (is_launcher and compiler == "nvrtc"):
        raise UsageError(f"`compiler` is auto, nvcc or, without `host`, nvrtc; not {compiler!r}")
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise UsageError(f"`include_dirs` has {missing[0]}, which is no folder")
    if any(word.startswith(("-I", "--include-path", "-isystem")) for word in options):
        raise UsageError("give folders of headers as `include_dirs`, which the cache follows")
    kernel = Kernel(
        source,
        "",
        foreign=True,
        compiler="nvcc" if is_launcher else compiler,
        include_dirs=tuple(folders),
        options=tuple(options),
        is_launcher=is_launcher,
    )
    with suppress(InstanceError):  # compiling will say that the file cannot be read
        if host and pytorch.is_used_by(kernel):
            return replace(kernel, compiler="extension", takes_tensors=takes_tensors(source, host))
    return kernel
