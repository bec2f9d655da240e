"""Calls a function of a PyTorch extension, which takes tensors and may return its outputs."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from cupy.cuda import runtime

from ckprof.backends.cuda import launchers
from ckprof.compilers.base import Binary
from ckprof.core.errors import InstanceError, Status
from ckprof.core.plan import LauncherCall, Pointer
from ckprof.core.tensor import Role, Tensor

_PER_THREAD_STREAM = 2  # CUDA's handle for it. The library's default stream is this one.
_KEPT_VIEWS = 1024
_CALL = "call"  # the launcher's one argument, which is the address of a Python dict
_TURN = threading.Lock()
_last_user: list[tuple[int, int]] = []  # the thread and the stream of the last call


class Extension:
    """`call` keeps what the function returns, and `collect` copies that into the outputs."""

    def __init__(self, step: LauncherCall, binary: Binary, tensors: Mapping[str, Tensor]) -> None:
        if not torch.cuda.is_available():
            raise InstanceError(Status.COMPILE_ERROR, "this PyTorch was built without CUDA")
        self._step = step
        self._launch = launchers.bind(replace(step, arguments=(Pointer(_CALL),)), binary)
        self._names = [x.tensor for x in step.arguments if isinstance(x, Pointer) and x.tensor]
        self._outputs = [name for name in self._names if tensors[name].role is Role.OUTPUT]
        self._returned: dict[int, tuple[list[str], Any]] = {}  # by the set of buffers
        self._view = lru_cache(_KEPT_VIEWS)(lambda name, at: tensors[name].in_torch(torch, at))

    def call(self, addresses: Mapping[str, int], stream: int) -> None:
        key, count = addresses[self._names[0]], len(self._step.arguments)
        call: dict[Any, Any] = {
            count - returned: tuple(self._arguments(addresses, returned))
            for returned in range(len(self._outputs) + 1)
        }
        with _turn(stream), torch.cuda.stream(torch.cuda.ExternalStream(_PER_THREAD_STREAM)):
            self._returned.pop(key, None)  # so that its memory is used again
            self._launch({_CALL: id(call)}, stream)
        self._returned[key] = self._last_outputs(count - call["count"]), call["result"]

    def collect(self, addresses: Mapping[str, int], stream: int) -> None:
        names, result = self._returned.pop(addresses[self._names[0]])
        results = result if isinstance(result, list | tuple) else [result]
        results = [each for each in results if torch.is_tensor(each)] if names else []
        if len(results) != len(names):
            wanted = f"the {len(names)} Out that it does not take ({', '.join(names)})"
            raise InstanceError(Status.WRONG, f"it returns {len(results)} tensors for {wanted}")
        own = torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
        with _turn(stream), torch.cuda.stream(own):
            for name, given in zip(names, results, strict=True):
                output = self._view(name, addresses[name])
                got, right = (f"{x.dtype} {tuple(x.shape or [1])}" for x in (given, output))
                if got != right:
                    raise InstanceError(Status.WRONG, f"it returns {name} as {got}, not {right}")
                output.copy_(given.detach())

    def _last_outputs(self, count: int) -> list[str]:
        return self._outputs[len(self._outputs) - count :]

    def _arguments(self, addresses: Mapping[str, int], returned: int) -> Iterator[Any]:
        """Yields the arguments of a function that returns so many of the outputs."""
        for each in self._step.arguments:
            if not isinstance(each, Pointer):
                yield np.asarray(each).tolist()
            elif each.tensor not in self._last_outputs(returned):
                yield each.tensor and self._view(each.tensor, addresses[each.tensor])


@contextmanager
def _turn(stream: int) -> Iterator[None]:
    """Waits for any other thread or stream, since PyTorch would hand out its memory again."""
    with _TURN:
        user = threading.get_ident(), stream
        if _last_user != [user] and not (stream and runtime.streamIsCapturing(stream)):
            torch.cuda.synchronize()
            _last_user[:] = [user]
        yield
