"""Compiles a call as Triton would, and makes the cubin's parameters for it."""

import atexit
import itertools
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner as Autotuner
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import KernelInterface as KernelInterface
from triton.runtime.jit import compute_cache_key, create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from ckprof.compilers.base import Binary
from ckprof.compilers.cache import folder as cache_folder
from ckprof.compilers.triton.accesses import accesses
from ckprof.compilers.triton.internals.function import FLOATS, Function, TensorStub, loaded
from ckprof.core.errors import InstanceError, Status, Unsupported, UsageError
from ckprof.core.plan import Argument, Pointer, TensorMap
from ckprof.disk import temporary_file

# What Triton's own autotuner passes over.
OUT_OF_RESOURCES = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

_TENSOR_MEMORY_COLUMNS = 512
_TMA_TYPES, _TMA_TF32 = {8: 10, 9: 8, 10: 9}, 11  # from the device's codes to the driver's


def version() -> str:
    return str(triton.__version__)


def find_writable_cache() -> None:
    """Moves Triton's cache if it cannot be written, for this process and its children."""
    for folder in Path(triton.knobs.cache.dir), cache_folder() / "triton":
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            break
    else:
        folder = Path(tempfile.mkdtemp(prefix="ckprof-triton-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if folder != Path(triton.knobs.cache.dir):
        triton.knobs.cache.dir = os.environ["TRITON_CACHE_DIR"] = str(folder)


def environment() -> str:
    return str(sorted(get_cache_invalidating_env_vars().items()))


@cache
def _backend(arch: str) -> Any:
    return make_backend(GPUTarget("cuda", int(re.findall(r"\d+", arch)[0]), 32))


@cache
def _binder(function: Function, arch: str) -> Any:
    jit = loaded(function.content)
    return create_function_from_signature(jit.signature, jit.params, _backend(arch))


def is_option(name: str) -> bool:
    return hasattr(CUDAOptions, name)


def specialised(
    function: Function, keywords: Mapping[str, Any], arch: str
) -> tuple[str, tuple[tuple[str, Any], ...], tuple[Any, ...]]:
    """Returns Triton's key for the call, each parameter's type and value, and the bound call.

    Binding makes Triton import PyTorch, which the processes that compile are spared.
    """

    def flattened(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(kind, tuple):
            yield from itertools.chain(*map(flattened, kind, value))
        elif kind != "constexpr":
            yield kind, value

    try:
        bound, specialisation, options = _binder(function, arch)(**keywords)
    except (TypeError, OverflowError, KeyError) as error:
        raise UsageError(str(error).replace("dynamic_func", function.name)) from None
    passed = flattened(tuple(kind for kind, _ in specialisation), bound.values())
    key = compute_cache_key({}, specialisation, sorted(options.items()))
    return key, tuple(passed), (dict(keywords), bound, specialisation, options)


def compiled(function: Function, bound_call: tuple[Any, ...], arch: str) -> Binary:
    """Compiles as `JITFunction.run` does, so the caller's Triton finds the result in its cache."""
    jit, backend = loaded(function.content), _backend(arch)
    keywords, *bound = bound_call
    keywords["debug"] = keywords.get("debug", jit.debug) or triton.knobs.runtime.debug
    try:
        options, signature, constexprs, attributes = jit._pack_args(backend, keywords, *bound)
        source = ASTSource(jit, signature, constexprs, attributes)
        kernel = triton.compile(source, backend.target, vars(options))
    except Exception as error:
        causes: list[BaseException] = [error]
        while cause := causes[-1].__cause__:
            causes.append(cause)
        if isinstance(causes[-1], OUT_OF_RESOURCES):
            raise Unsupported(_last_line(causes[-1])) from None
        log = "\n".join(filter(None, map(str, causes)))
        reason = f"{function.file.name}, in {function.name}: {_last_line(causes[-1])}\n{log}"
        raise InstanceError(Status.COMPILE_ERROR, reason) from None
    metadata, cubin = kernel.metadata, kernel.asm["cubin"]
    if (getattr(metadata, "tmem_size", 0) or 0) > _TENSOR_MEMORY_COLUMNS:
        raise Unsupported("it needs more tensor memory than there is")
    with temporary_file(cubin) as path:
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    facts = {
        "threads": 32 * metadata.num_warps,
        "shared_bytes": metadata.shared,
        "cluster": metadata.num_ctas,
        "cooperative": metadata.launch_cooperative_grid,
        "scratch_bytes": metadata.global_scratch_size,
        "tensor_maps": getattr(metadata, "tensordesc_meta", None) or [],
        "tf32": ".tf32" in kernel.asm["ptx"],
        **accesses(kernel.asm["ttir"]),
    }
    return Binary(
        symbol=metadata.name,
        cubin=cubin,
        ptx=kernel.asm["ptx"].encode(),
        registers=int(usage["REG"]),
        spill_bytes=int(usage["STACK"]),
        metadata=json.dumps(facts),
    )


def start_driver() -> None:
    """Does the seconds of work that Triton leaves for a process's first launch."""
    triton_key()
    triton.runtime.driver.active.get_current_target()


def loads(decorated: Any, keywords: Mapping[str, Any]) -> bool:
    """Has the caller's Triton compile and load it, which raises if it is out of resources."""
    return bool(decorated.run(**{**keywords, "warmup": True}).run)


def _last_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    return lines[-1] if lines else type(error).__name__


def lowered(
    passed: Sequence[tuple[str, Any]], facts: Mapping[str, Any], scratch: Pointer
) -> tuple[Argument, ...]:
    """Returns the cubin's parameters. The last two are Triton's scratch and its profiler's."""
    arguments: list[Argument] = []
    tensor_maps = iter(facts["tensor_maps"])
    for kind, value in passed:
        if isinstance(value, TensorDescriptor):
            arguments += _descriptor(value, next(tensor_maps, None))
            arguments += (*map(np.int32, value.shape), *map(np.int64, value.strides))
        elif isinstance(value, TensorStub):
            arguments.append(Pointer(value.tensor, value.offset))
        elif kind in FLOATS:
            arguments.append(FLOATS[kind].numpy.type(value))
        else:
            arguments.append(np.dtype(f"{kind[0]}{max(1, int(kind[1:]) // 8)}").type(value))
    return *arguments, scratch, Pointer(None)


def _descriptor(given: Any, facts: Mapping[str, Any] | None) -> list[Argument]:
    base, pads_nan = given.base, given.padding == "nan"
    rounds = [given.round_f32_to_tf32] if hasattr(given, "round_f32_to_tf32") else []
    if facts is None:  # the GPU has no TMA
        sizes = map(np.int64, (*given.shape, *given.strides))
        return [Pointer(base.tensor, base.offset), *sizes, *map(np.bool_, [pads_nan, *rounds])]
    extents, size = list(given.shape)[::-1], facts["elem_size"]
    extents[0] *= 2 if facts["fp4_padded"] else 1
    strides = tuple(stride * size for stride in given.strides[-2::-1])
    kind = _TMA_TF32 if any(rounds) else _TMA_TYPES.get(facts["elem_type"], facts["elem_type"])
    form = tuple(extents), strides, tuple(facts["block_size"][::-1])
    return [TensorMap(base.tensor, size, *form, base.offset, kind, facts["swizzle"], pads_nan)]
