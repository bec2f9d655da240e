"""Adapts the arrays that a tuned kernel takes. Only libraries that the caller imported count."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ckprof.core.errors import UsageError
from ckprof.core.tensor import Role, Tensor, View

HOST = -1  # as a device's number


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[float, ...]  # in elements
    dtype: str
    device: int


class Form(NamedTuple):
    """Says how a tensor lies in memory. It is quicker to make than a `Tensor`."""

    name: str
    view: View
    nbytes: int  # from its first element to its last
    is_scratch: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tensor.name, tensor.view, tensor.span_bytes, tensor.role is Role.SCRATCH)


class Framework(ABC):
    address: Callable[[Any], int]

    @abstractmethod
    def key(self, array: Any) -> Hashable:
        """Returns a cheap key that is equal only for arrays of the same layout."""

    @abstractmethod
    def layout(self, array: Any) -> Layout: ...

    @abstractmethod
    def allocator(self, form: Form, device: int) -> Callable[[], Any]:
        """Returns a function that allocates with the caller's library, on the current stream."""

    @abstractmethod
    def stream(self, device: int) -> int: ...

    def version(self, array: Any) -> Hashable:
        """Returns a value that changes with the array, where its library counts changes."""
        return None

    def is_capturing(self) -> bool:
        """Says whether work is being recorded in a graph. It matters only where `version` does."""
        return False

    @abstractmethod
    def mark_changed(self, array: Any) -> None:
        """Tells autograd that a kernel has overwritten the array."""


class _Torch(Framework):
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self.address = self._torch.Tensor.data_ptr

    def key(self, array: Any) -> Hashable:
        return array.shape, array.stride(), array.dtype, array.get_device()

    def layout(self, array: Any) -> Layout:
        device = array.get_device() if array.is_cuda else HOST
        return Layout(tuple(array.shape), array.stride(), _name_of(array.dtype), device)

    def allocator(self, form: Form, device: int) -> Callable[[], Any]:
        torch, (dtype, shape, strides) = self._torch, form.view
        kind = getattr(torch, dtype.numpy_name)
        if device != HOST and self._has_one_gpu:  # as Inductor allocates, in half the time
            return partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, kind)
        where = torch.device("cpu" if device == HOST else device)
        return partial(torch.empty_strided, shape, strides, dtype=kind, device=where)

    @cached_property
    def _has_one_gpu(self) -> bool:
        return bool(self._torch.cuda.device_count() == 1)

    def stream(self, device: int) -> int:
        """Asks as Triton does, because torch.cuda.current_stream takes as long as the launch."""
        return 0 if device == HOST else int(self._torch._C._cuda_getCurrentRawStream(device))

    def version(self, array: Any) -> Hashable:
        return array.data_ptr(), None if array.is_inference() else array._version

    def is_capturing(self) -> bool:
        cuda = self._torch.cuda
        return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())

    def mark_changed(self, array: Any) -> None:
        self._torch.autograd.graph.increment_version(array)


@cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class _NumPy(Framework):
    address = attrgetter("ctypes.data")

    def key(self, array: Any) -> Hashable:
        return array.shape, array.strides, array.dtype, self._device(array)

    def layout(self, array: Any) -> Layout:
        strides = tuple(stride / array.itemsize for stride in array.strides)
        dtype = array.dtype.name if array.dtype.isnative else array.dtype.str
        return Layout(array.shape, strides, dtype, self._device(array))

    def _device(self, array: Any) -> int:
        return HOST

    def allocator(self, form: Form, device: int) -> Callable[[], Any]:
        dtype, shape, strides = form.view
        in_bytes = [dtype.nbytes(stride) for stride in strides]
        layout = {"shape": shape, "dtype": dtype.numpy, "strides": in_bytes}
        return partial(self._empty, form, layout, device)

    def _empty(self, form: Form, layout: dict[str, Any], device: int) -> Any:
        return np.ndarray(buffer=np.empty(form.nbytes, np.uint8), **layout)

    def stream(self, device: int) -> int:
        return 0

    def mark_changed(self, array: Any) -> None:
        """These arrays have no version counter, so there is nothing to do."""


class _CuPy(_NumPy):
    address = attrgetter("data.ptr")

    def __init__(self) -> None:
        from ckprof.backends.cuda.driver import OnGpu

        self._cupy, self._on_gpu = sys.modules["cupy"], OnGpu
        self._captured: list[Any] = []

    def _device(self, array: Any) -> int:
        return int(array.data.device_id)

    def _empty(self, form: Form, layout: dict[str, Any], device: int) -> Any:
        with self._on_gpu(device):
            storage = self._cupy.cuda.alloc(form.nbytes)
            # CuPy's pool, unlike PyTorch's, would hand out memory that a graph still uses.
            if form.is_scratch and self._cupy.cuda.get_current_stream().is_capturing():
                self._captured.append(storage)
            return self._cupy.ndarray(memptr=storage, **layout)

    def stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)


_KNOWN = (("torch", "Tensor", _Torch), ("cupy", "ndarray", _CuPy), ("numpy", "ndarray", _NumPy))
_opened: dict[str, Framework] = {}


def needs_dispatcher(arrays: Sequence[Any]) -> bool:
    """Says whether PyTorch has to see a call, to trace it or for a gradient. That is slow."""
    # Dynamo traces this, and would trip over sys.modules, which changes as it works.
    if not arrays or not hasattr(arrays[0], "requires_grad"):
        return False
    import torch

    if torch.compiler.is_compiling():
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    if torch.autograd.forward_ad._current_level >= 0:
        return True
    plain, has_autograd = (torch.Tensor, torch.nn.Parameter), torch.is_grad_enabled()
    for array in arrays:  # noqa: SIM110 (a generator would take twice as long)
        if type(array) not in plain or (has_autograd and array.requires_grad):
            return True
    return False


def framework_of(array: object) -> Framework:
    return _for_type(array.__class__)  # type: ignore[arg-type]


@cache
def _for_type(kind: type) -> Framework:
    for module, name, framework in _KNOWN:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return _opened.get(module) or _opened.setdefault(module, framework())
    raise UsageError(f"expected a CuPy array or a PyTorch tensor, not a {kind.__name__}")
