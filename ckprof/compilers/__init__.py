"""Compiles kernels. Each compiler is a module here, and all that follows compiling is shared."""

import importlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

from ckprof.compilers import cache
from ckprof.compilers.base import Binary, Compiler
from ckprof.core.errors import InstanceError, Unsupported
from ckprof.core.plan import Kernel, Plan
from ckprof.core.target import Target
from ckprof.disk import require_temporary_space

_MOST_TOGETHER = 32  # instances in one unit
_refusals: dict[tuple[str, ...], str] = {}  # why a unit found an instance unsupported, by its key


def named(name: str) -> Compiler:
    return cast(Compiler, importlib.import_module(f"{__name__}.{name}"))


def build(kernel: Kernel, arch: str, *, line_info: bool = False) -> Binary:
    """Compiles a kernel, or reads it from the cache. It is thread-safe."""
    return _build(_key(kernel, arch, line_info), kernel, arch, line_info)


def build_together(kernels: Iterable[Kernel], arch: str, *, line_info: bool) -> None:
    """Puts into the cache those kernels that compile sooner together: a PyTorch extension's."""
    files: dict[Kernel, dict[Kernel, tuple[str, ...]]] = {}
    for kernel in (each for each in kernels if each.compiler == "extension"):
        with suppress(InstanceError):  # which `build` will raise
            if (key := _key(kernel, arch, line_info)) not in _refusals and not cache.read(key):
                file = replace(kernel, entry="", defines=(), suffix="")
                files.setdefault(file, {})[kernel] = key
    units = [
        {kernel: keys[kernel] for kernel in [*keys][first : first + _MOST_TOGETHER]}
        for keys in files.values()
        for first in range(0, len(keys), _MOST_TOGETHER)
    ]

    def compile_unit(keys: Mapping[Kernel, tuple[str, ...]]) -> None:
        from ckprof.compilers.extension import compile_together

        for kernel, binary in compile_together([*keys], arch, line_info=line_info).items():
            if isinstance(binary, Unsupported):
                _refusals[keys[kernel]] = str(binary)
            else:
                cache.write(keys[kernel], _files_of(binary))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_unit, units))


def fitted(plan: Plan, binaries: Mapping[Kernel, Binary], target: Target) -> Plan:
    """Returns the plan with the launch details that only compiling gives.

    It checks their limits.
    """
    if all(kernel.compiler != "triton" for kernel in plan.kernels):
        return plan
    fit: Callable[..., Plan] = importlib.import_module(f"{__name__}.triton").fitted
    return fit(plan, binaries, target)


def _key(kernel: Kernel, arch: str, line_info: bool) -> tuple[str, ...]:
    compiler = named(kernel.compiler)
    return kernel.compiler, compiler.version(), arch, str(line_info), *compiler.inputs(kernel)


def _files_of(binary: Binary) -> dict[str, bytes]:
    files = {name: value for name, value in vars(binary).items() if isinstance(value, bytes)}
    facts = {name: value for name, value in vars(binary).items() if name not in files}
    return files | {"facts": json.dumps(facts).encode()}


@lru_cache(1024)
def _build(key: tuple[str, ...], kernel: Kernel, arch: str, line_info: bool) -> Binary:
    def compile_to_files() -> dict[str, bytes]:
        if key in _refusals:
            raise Unsupported(_refusals[key])
        try:
            return _files_of(named(kernel.compiler).compile(kernel, arch, line_info=line_info))
        except (InstanceError, OSError):
            require_temporary_space()  # a compiler that lacks it fails in many ways
            raise

    files: dict[str, Any] = cache.cached(key, compile_to_files)
    return Binary(**json.loads(files.pop("facts")), **files)
