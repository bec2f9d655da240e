"""Compiles the launchers of a file that uses PyTorch, many instances at a time.

PyTorch's headers take most of a minute, and nvcc cannot precompile them. So one unit includes them
once, and then holds the file once for each instance, in a namespace of its own.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ckprof.compilers import nvcc
from ckprof.compilers.base import Binary
from ckprof.compilers.declarations import declarations, without_comments
from ckprof.compilers.reports import failure
from ckprof.compilers.sources import INCLUDE, flatten, reach_of, unit_text
from ckprof.core.errors import InstanceError, Unsupported
from ckprof.core.plan import Kernel

_ADAPTER = Path(__file__).with_suffix(".cu")
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#[ \t]*(?:include|define|undef|if|el|endif)(?:.*\\\n)*.*")
_DEFINED = re.compile(r"(?m)^[ \t]*#[ \t]*(?:define|undef)[ \t]+(\w+)")
_NAMESPACE = "ckprof_instance"

version = nvcc.version


def inputs(kernel: Kernel) -> list[str]:
    return [version(), _start(), _export(kernel, "ckprof_call"), *nvcc.inputs(kernel)]


def compile(kernel: Kernel, arch: str, *, line_info: bool) -> Binary:
    text = _start() + unit_text(kernel) + _export(kernel, "ckprof_call")
    return nvcc.compile_unit(kernel, text, arch, line_info=line_info)


def compile_together(
    kernels: Sequence[Kernel], arch: str, *, line_info: bool
) -> dict[Kernel, Binary | Unsupported]:
    """Compiles instances of one file. One with an error is left out, to be compiled alone."""
    if len(kernels) < 2:
        return {}
    try:
        unit = nvcc.compile_unit(kernels[0], _unit_of(kernels), arch, line_info=line_info)
    except InstanceError as error:
        faults = dict(_faults(kernels, "".join(getattr(error, "__notes__", ()))))
        others = [kernel for kernel in kernels if faults and kernel not in faults]
        refusals = {kernel: x for kernel, x in faults.items() if isinstance(x, Unsupported)}
        return {**refusals, **compile_together(others, arch, line_info=line_info)}
    return {each: replace(unit, symbol=f"ckprof_call{i}") for i, each in enumerate(kernels)}


def _faults(kernels: Sequence[Kernel], log: str) -> Iterator[tuple[Kernel, InstanceError]]:
    """Yields the instances that a unit's log names, each with its own messages."""
    messages = re.split(r"(?m)^(?=\S)", log)
    for number, kernel in enumerate(kernels):
        if own := [each for each in messages if f"{_NAMESPACE}{number}_" in each]:
            yield kernel, failure(kernel, "".join(own))


def _start() -> str:
    """Returns what comes first, so that no parameter's macro is in force in it."""
    return _ADAPTER.read_text("utf-8") + nvcc.LAUNCHER.read_text("utf-8")


def _export(kernel: Kernel, symbol: str) -> str:
    entry = f"&{kernel.entry}"
    return nvcc.export(symbol, f"ckprof::with_tensors<{entry}>" if kernel.takes_tensors else entry)


def _unit_of(kernels: Sequence[Kernel]) -> str:
    first, reach = kernels[0], reach_of(kernels[0])
    parameters = {name for kernel in kernels for name, _ in kernel.defines}
    # A header that a parameter may change is part of each instance. The others are shared.
    changing = parameters.union(_DEFINED.findall(reach.source))
    flat = not changing.isdisjoint(re.findall(r"\w+", without_comments("\n".join(reach.headers))))
    text = flatten((first.source,), INCLUDE, first.include_dirs) if flat else reach.source
    macros = parameters.union(_DEFINED.findall(text))
    # The file's directives alone include each header, which then adds nothing inside a namespace.
    directives = _DIRECTIVE.findall(re.sub(r"(?ms)^\s*/\*.*?\*/", "", text))
    directives = [re.sub(r"/\*(?!.*\*/).*", "", line) for line in directives]
    parts = [_start(), _with_macros_undone("\n".join(directives), macros)]
    # A function in a namespace would hide CUDA's overloads of the same name.
    overloads = sorted(_device_functions(text))
    parts += ["struct ckprof_none;", *(f"void {name}(ckprof_none);" for name in overloads)]
    for number, kernel in enumerate(kernels):
        name = f"{_NAMESPACE}{number}_"
        body = re.sub(r'(?m)^(#line \d+ ")', rf"\1{name}/", unit_text(kernel, flat=flat))
        usings = "".join(f"using ::{each};\n" for each in overloads)
        body += _export(kernel, f"ckprof_call{number}")
        parts.append(_with_macros_undone(f"namespace {name} {{\n{usings}{body}\n}}", macros))
    return "\n".join(parts)


def _with_macros_undone(text: str, macros: Iterable[str]) -> str:
    saved, restored = (
        "".join(f'#pragma {verb}_macro("{name}")\n' for name in sorted(macros))
        for verb in ("push", "pop")
    )
    return f"{saved}{text}\n{restored}"


def _device_functions(text: str) -> set[str]:
    functions = (x for x in declarations(without_comments(text)) if x.is_function)
    return {
        name
        for each in functions
        if "__device__" in each.head and "operator" not in each.head
        for name in each.names
        if name.isidentifier()
    }
