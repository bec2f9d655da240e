"""All that ckprof uses of Triton's private parts. It works with releases 3.6 to 3.9."""

import copy
import io
import itertools
import json
import linecache
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import cloudpickle
import numpy as np
import triton
import triton.language as tl
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner as Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import (
    JITCallable,
    JITFunction,
    compute_cache_key,
    create_function_from_signature,
)
from triton.tools.tensor_descriptor import TensorDescriptor as TensorDescriptor

from ckprof.compilers.base import Binary
from ckprof.compilers.triton.accesses import accesses
from ckprof.core.dtypes import Array, DType
from ckprof.core.errors import InstanceError, Status, Untested, UsageError
from ckprof.core.plan import Argument, Pointer, TensorMap

# What Triton's own autotuner passes over.
OUT_OF_RESOURCES = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

_TENSOR_MEMORY_COLUMNS = 512
_TMA_TYPES, _TMA_TF32 = {8: 10, 9: 8, 10: 9}, 11  # from the device's codes to the driver's
_FLOATS = {"fp16": DType.FP16, "bf16": DType.BF16, "fp32": DType.FP32, "fp64": DType.FP64}
_FLOATS |= {"fp8e4nv": DType.FP8_E4M3, "fp8e5": DType.FP8_E5M2}
_JIT_OPTIONS = "do_not_specialize do_not_specialize_on_alignment debug noinline".split()  # noqa: SIM905
_INTERPRETING = threading.RLock()  # its patches are the process's


def version() -> str:
    return str(triton.__version__)


def environment() -> str:
    return str(sorted(get_cache_invalidating_env_vars().items()))


# ---- Functions and arguments that can go to another process


@dataclass(frozen=True)
class StandIn:
    """As much of a tensor as Triton looks at."""

    tensor: str | None
    dtype: Any
    offset: int = 0  # bytes
    start: int = 0  # the tensor's address, or as much of it as shows its alignment

    def data_ptr(self) -> int:
        return self.start + self.offset


def with_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of arguments, with each tensor changed."""
    if isinstance(value, dict):
        return {name: with_tensors(each, change) for name, each in value.items()}
    if isinstance(value, tuple):
        items = [with_tensors(each, change) for each in value]
        return getattr(value, "_make", tuple)(items)
    if isinstance(value, TensorDescriptor):
        value = copy.copy(value)
        value.base, value.block_shape = change(value.base), list(value.block_shape)
        return value
    return change(value) if hasattr(value, "data_ptr") else value


@dataclass(frozen=True)
class Function:
    """A `@triton.jit` function, under any `@triton.heuristics`."""

    name: str
    file: Path
    digest: str
    parameters: tuple[str, ...]
    constexprs: frozenset[str]
    heuristics: tuple[tuple[str, Callable[..., Any]], ...] = field(compare=False)
    content: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, decorated: Any) -> "Function":
        heuristics: list[Any] = []
        while not isinstance(decorated, JITFunction | interpreter.InterpretedFunction):
            if not hasattr(decorated, "fn"):
                raise UsageError(f"expected a @triton.jit function, not {decorated!r:.60}")
            heuristics += getattr(decorated, "values", {}).items()
            decorated = decorated.fn
        jit = _loaded(content := pickled(decorated))
        if jit.is_gluon():
            raise UsageError(f"{jit.__name__} is written in Gluon, which ckprof cannot compile")
        return cls(
            jit.__name__,
            Path(jit.fn.__code__.co_filename),
            str((jit.cache_key, [getattr(jit, name) for name in _JIT_OPTIONS])),
            tuple(jit.arg_names),
            frozenset(each.name for each in jit.params if each.is_constexpr),
            tuple(heuristics),
            content,
        )

    def completed(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        whole = dict(keywords)
        for name, heuristic in self.heuristics:
            whole[name] = heuristic(dict(whole))
        return self.default_values() | whole

    def default_values(self) -> dict[str, Any]:
        return {
            each.name: each.default for each in _loaded(self.content).params if each.has_default
        }


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Triton compiles a function from its source, which a notebook has in memory alone."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, JITCallable | interpreter.InterpretedFunction):
            return super().reducer_override(value)
        function = value.fn
        if function.__module__.startswith("triton.language"):
            return getattr, (sys.modules[function.__module__], function.__name__)
        kind = type(value) if isinstance(value, JITCallable) else JITFunction
        facts = getattr(value, "kwargs", vars(value))
        options = {name: facts[name] for name in _JIT_OPTIONS if name in facts}
        return _rebuilt, (
            kind,
            function,
            options,
            linecache.getlines(function.__code__.co_filename),
        )


def _rebuilt(kind: type, function: Any, options: dict[str, Any], lines: list[str]) -> Any:
    file = function.__code__.co_filename
    if linecache.getlines(file) != lines:
        linecache.cache[file] = 0, None, lines, file
    return kind(function, **options)


def pickled(value: object) -> bytes:
    try:
        _Pickler(content := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(f"the kernel uses what cannot go to a worker: {error}") from None
    return content.getvalue()


_loaded = cache(pickle.loads)


# ---- Compiling


@cache
def _backend(arch: str) -> Any:
    return make_backend(GPUTarget("cuda", int(re.findall(r"\d+", arch)[0]), 32))


@cache
def _binder(function: Function, arch: str) -> Any:
    jit = _loaded(function.content)
    return create_function_from_signature(jit.signature, jit.params, _backend(arch))


def is_option(name: str) -> bool:
    return hasattr(CUDAOptions, name)


def specialised(
    function: Function, keywords: Mapping[str, Any], arch: str
) -> tuple[str, tuple[tuple[str, Any], ...]]:
    """The launcher's own key for this call; and the type and value of all that it would pass."""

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
    return compute_cache_key({}, specialisation, sorted(options.items())), tuple(passed)


def compiled(function: Function, keywords: dict[str, Any], arch: str) -> Binary:
    """As `JITFunction.run` does it, so the caller's Triton finds the result in its own cache."""
    jit, backend = _loaded(function.content), _backend(arch)
    keywords["debug"] = keywords.get("debug", jit.debug) or triton.knobs.runtime.debug
    try:
        bound = _binder(function, arch)(**keywords)
        options, signature, constexprs, attributes = jit._pack_args(backend, keywords, *bound)
        source = ASTSource(jit, signature, constexprs, attributes)
        kernel = triton.compile(source, backend.target, vars(options))
    except Exception as error:
        causes: list[BaseException] = [error]
        while cause := causes[-1].__cause__:
            causes.append(cause)
        if isinstance(causes[-1], OUT_OF_RESOURCES):
            raise InstanceError(Status.UNSUPPORTED, _last_line(causes[-1])) from None
        log = "\n".join(filter(None, map(str, causes)))
        reason = f"{function.file.name}, in {function.name}: {_last_line(causes[-1])}\n{log}"
        raise InstanceError(Status.COMPILE_ERROR, reason) from None
    metadata, cubin = kernel.metadata, kernel.asm["cubin"]
    if (getattr(metadata, "tmem_size", 0) or 0) > _TENSOR_MEMORY_COLUMNS:
        raise InstanceError(Status.UNSUPPORTED, "it needs more tensor memory than there is")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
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


def loads(decorated: Any, keywords: Mapping[str, Any]) -> bool:
    """Has the caller's Triton compile and load it, which raises if it is out of resources."""
    return bool(decorated.run(**{**keywords, "warmup": True}).run)


def _last_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    return lines[-1] if lines else type(error).__name__


def lowered(
    passed: Sequence[tuple[str, Any]], facts: Mapping[str, Any], scratch: Pointer
) -> tuple[Argument, ...]:
    """The cubin's parameters. The last two are Triton's own: scratch, and its profiler's."""
    arguments: list[Argument] = []
    tensor_maps = iter(facts["tensor_maps"])
    for kind, value in passed:
        if isinstance(value, TensorDescriptor):
            arguments += _descriptor(value, next(tensor_maps, None))
            arguments += (*map(np.int32, value.shape), *map(np.int64, value.strides))
        elif isinstance(value, StandIn):
            arguments.append(Pointer(value.tensor, value.offset))
        elif kind in _FLOATS:
            arguments.append(_FLOATS[kind].numpy.type(value))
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


# ---- Interpreting


def interpret(
    function: Function,
    keywords: Mapping[str, Any],
    grid: Sequence[int],
    regions: Sequence[tuple[int, int]] | None = None,
) -> None:
    """On host memory. With `regions`, starts and sizes, an access outside them is a crash."""
    builder, (x, y, z) = interpreter.interpreter_builder, (*grid, 1, 1)[:3]
    with _INTERPRETING, ExitStack() as stack, np.errstate(all="ignore"):
        _patch_for_interpreter(stack, regions)
        try:
            run = _rewritten(_loaded(function.content).fn)
            arguments = {
                name: value if name in function.constexprs else _converted(value)
                for name, value in keywords.items()
                if name in function.parameters
            }
            builder.set_grid_dim(x, y, z)
            for program in itertools.product(range(x), range(y), range(z)):
                builder.set_grid_idx(*program)
                run(**arguments)
        except (InstanceError, MemoryError):
            raise
        except Exception as error:  # it has compiled, so the fault is the interpreter's
            raise Untested(f"Triton's interpreter cannot run it: {error!r}") from None


def interpret_every_launch() -> None:
    """For a process with no GPU, that runs a user's own calls of Triton."""

    def run(jit: Any, *ordered: Any, grid: Any, warmup: bool, **named: Any) -> None:
        function = Function.of(jit)
        keywords = function.completed(dict(zip(jit.arg_names, ordered, strict=False), **named))
        interpret(function, keywords, extents_of(grid, keywords))

    JITFunction.run = run
    Autotuner._bench = lambda *_, **__: [0.0]


def extents_of(grid: Any, keywords: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(map(int, grid(dict(keywords)) if callable(grid) else grid))


def _converted(value: Any) -> Any:
    if isinstance(value, float):
        return interpreter.interpreter_semantic.to_tensor(value)
    return interpreter._implicit_cvt(value)


@cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _patch_for_interpreter(stack: ExitStack, regions: Sequence[tuple[int, int]] | None) -> None:
    """Stands in for TRITON_INTERPRET. Left alone, it takes bf16 for integers, and truncates."""
    numpy_type = interpreter._get_np_dtype

    def true_type(kind: Any) -> Any:
        name = getattr(getattr(kind, "scalar", kind), "name", "")
        return _FLOATS[name].numpy if name in _FLOATS else numpy_type(kind)

    def converted(values: Array, source: Any, target: Any, rounding: Any) -> Array:
        dtype, wide = _FLOATS[target.name], values.view(true_type(source)).astype(np.float64)
        most = dtype.largest if dtype.is_fp8 else np.inf
        return np.asarray(np.clip(wide, -most, most).astype(dtype.numpy))

    def call(jit: Any, *arguments: Any, **named: Any) -> Any:
        return _rewritten(jit.fn)(*arguments, **named)

    def as_method(jit: Any, owner: Any, kind: Any = None) -> Any:
        return jit if owner is None else partial(jit, owner)

    def bf16(value: float) -> Any:
        return interpreter.TensorHandle(np.array([value], DType.BF16.numpy), tl.bfloat16)

    for owner, name, value in (
        (JITFunction, "__call__", call),
        (JITFunction, "__get__", as_method),
        (interpreter, "_get_np_dtype", true_type),
        (interpreter, "_convert_float", converted),
        (interpreter.interpreter_builder, "get_bf16", bf16),
        (interpreter, "_interpreter", _watched(interpreter._interpreter, regions)),
    ):
        stack.enter_context(patch.object(owner, name, value, create=True))
    for language in tl, tl.core:
        stack.callback(interpreter._patch_lang(SimpleNamespace(__globals__={0: language})).restore)
    # Release 3.6 takes int() of an array with one axis, which NumPy 2.4 refuses.
    stack.enter_context(patch.object(tl.tensor, "__index__", lambda x: int(x.handle.data.item())))


def _watched(memory: Any, regions: Sequence[tuple[int, int]] | None) -> Any:
    """Its C++ half. That knows NumPy's own types alone, so loads and stores move plain bits."""

    def check(addresses: Array, mask: Any = True) -> None:
        inside = ~np.asarray(mask, bool)
        for start, size in regions or ():
            inside = inside | (start <= addresses) & (addresses < start + size)
        if regions is not None and not inside.all():
            raise InstanceError(Status.CRASH, "an unmasked access is outside every tensor")

    def bits(values: Array) -> Array:
        return values.view(f"u{values.itemsize}")

    def load(addresses: Array, mask: Array, other: Array, dtype: Any) -> Any:
        check(addresses, mask)
        return memory.load(addresses, mask, bits(other), np.dtype(f"u{dtype.itemsize}")).view(dtype)

    def store(addresses: Array, values: Array, mask: Array) -> None:
        check(addresses, mask)
        memory.store(addresses, bits(values), mask)

    def atomic_rmw(operation: Any, addresses: Array, values: Array, mask: Array, order: Any) -> Any:
        check(addresses, mask)
        return memory.atomic_rmw(operation, addresses, values, mask, order)

    def atomic_cas(addresses: Array, *more: Any) -> Any:
        check(addresses)
        return memory.atomic_cas(addresses, *more)

    own = load, store, atomic_rmw, atomic_cas
    return SimpleNamespace(**vars(memory) | {each.__name__: each for each in own})
