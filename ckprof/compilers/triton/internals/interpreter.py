"""Adapts Triton's interpreter, so that it rounds as a GPU does and checks addresses."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ckprof.compilers.triton.internals.function import FLOATS, Function, extents_of, loaded
from ckprof.core.dtypes import Array, DType
from ckprof.core.errors import InstanceError, Status, Untested

_INTERPRETING = threading.RLock()  # its patches are the process's


def interpret(
    function: Function,
    keywords: Mapping[str, Any],
    grid: Sequence[int],
    regions: Sequence[tuple[int, int]] | None = None,
) -> None:
    """Runs a kernel on host memory. An access outside the (start, size) `regions` is a crash."""
    builder, (x, y, z) = interpreter.interpreter_builder, (*grid, 1, 1)[:3]
    with _INTERPRETING, ExitStack() as stack, np.errstate(all="ignore"):
        _patch_for_interpreter(stack, regions)
        try:
            run = _rewritten(loaded(function.content).fn)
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


def warm_up() -> None:
    """Release 3.6 imports PyTorch at its first argument, which must not count as a hang."""
    _converted(0)


def interpret_every_launch() -> None:
    """Makes a process without a GPU interpret all of the user's own Triton launches."""

    def run(jit: Any, *ordered: Any, grid: Any, warmup: bool, **named: Any) -> None:
        function = Function.of(jit)
        keywords = function.completed(dict(zip(jit.arg_names, ordered, strict=False), **named))
        interpret(function, keywords, extents_of(grid, keywords))

    JITFunction.run = run
    Autotuner._bench = lambda *_, **__: [0.0]


def _converted(value: Any) -> Any:
    if isinstance(value, float):
        return interpreter.interpreter_semantic.to_tensor(value)
    return value if isinstance(value, str) else interpreter._implicit_cvt(value)


@cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _patch_for_interpreter(stack: ExitStack, regions: Sequence[tuple[int, int]] | None) -> None:
    """Does the work of TRITON_INTERPRET, whose own bf16 is an integer and truncates."""
    numpy_type = interpreter._get_np_dtype

    def true_type(kind: Any) -> Any:
        name = getattr(getattr(kind, "scalar", kind), "name", "")
        return FLOATS[name].numpy if name in FLOATS else numpy_type(kind)

    def converted(values: Array, source: Any, target: Any, rounding: Any) -> Array:
        dtype, wide = FLOATS[target.name], values.view(true_type(source)).astype(np.float64)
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
    """Wraps the interpreter's C++ half, which knows only NumPy's types, to check and move bits."""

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
