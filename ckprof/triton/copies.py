"""Copies a caller's tensors. Views of one storage stay views of one copy."""

import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ckprof.compilers.triton.internals.function import (
    FLOATS,
    TensorStub,
    TensorWrapper,
    with_tensors,
)
from ckprof.core.dtypes import Array, DType
from ckprof.core.tensor import Role, Tensor
from ckprof.verify.draws import distinct_elements, is_constant, near
from ckprof.verify.partial_sums import Region

_ALIGNMENT = 16
_SPARE_BYTES = 256 << 20  # of a storage beside its views: a kernel may reach past its argument
_TYPES = {dtype.numpy_name: dtype for dtype in DType if dtype is not DType.TF32}


class Uncopyable(Exception):
    """The call cannot be made in another process."""


@dataclass
class Span:
    """A span is a range of one storage. It is named after the first argument that lies in it."""

    name: str
    views: dict[str, Any] = field(default_factory=dict)  # by argument
    first: int = 0  # bytes into the storage
    original: Any = None  # as bytes
    copy: Any = None

    def take(self) -> None:
        import torch

        views = list(self.views.values())
        storage = views[0].untyped_storage()
        first = min(_start(view) for view in views) // _ALIGNMENT * _ALIGNMENT
        end = max(_start(view) + _reach(view) for view in views)
        if storage.nbytes() - (end - first) <= _SPARE_BYTES:
            first, end = 0, storage.nbytes()
        end -= (end - first) % self.dtype.nbytes(1)
        whole = torch.empty(0, dtype=torch.uint8, device=views[0].device).set_(storage)
        self.first, self.original = first, whole[first:end]
        self.copy = self.original.clone()

    @property
    def dtype(self) -> DType:
        names = {_type_name(view) for view in self.views.values()}
        return _TYPES.get(names.pop(), DType.UINT8) if len(names) == 1 else DType.UINT8

    def tensor(self, role: Role, **more: Any) -> Tensor:
        dtype, view = self.dtype, self.views[self.name]
        count = dtype.count_in(len(self.copy))
        is_whole = view.is_contiguous() and view.numel() == count and view.dim()
        offset = dtype.count_in(self.original.data_ptr() % _ALIGNMENT)
        shape = tuple(view.shape) if is_whole else (count,)
        return Tensor(self.name, dtype, shape, role, offset=offset, **more)

    def view_of(self, content: Any, view: Any) -> Any:
        """Returns the view of `content`, which is laid out as the copy is, that matches `view`."""
        size = view.element_size()
        typed = content[: len(content) // size * size].view(view.dtype)
        return typed.as_strided(view.shape, view.stride(), (_start(view) - self.first) // size)

    def regions(self) -> list[Region]:
        """Says where each argument lies in the span, unless they differ in type."""
        if any(_type_name(view) != self.dtype.numpy_name for view in self.views.values()):
            return []
        return [
            Region(
                name,
                self.name,
                self.dtype.count_in(_start(x) - self.first),
                (*x.shape,),
                x.stride(),
            )
            for name, x in self.views.items()
        ]

    def vary(self, keep: Collection[str]) -> bool:
        """Makes each constant float argument random in the copy, and says if there was one."""
        import torch

        generator = torch.Generator(self.copy.device).manual_seed(zlib.crc32(self.name.encode()))
        views = {k: distinct_elements(self.view_of(self.copy, x)) for k, x in self.views.items()}
        floats = {k: x for k, x in views.items() if x.is_floating_point()}
        constant = [x for k, x in floats.items() if k.rstrip("'") not in keep and is_constant(x)]
        for view, value in [(view, view[(0,) * view.ndim].item()) for view in constant]:
            uniform = torch.rand(view.shape, generator=generator, device=view.device)
            most = torch.finfo(view.dtype).max
            view.copy_(near(value, uniform.double()).clamp_(-most, most))
        return bool(constant)

    def as_array(self, content: Any) -> Array:
        values: Array = content.cpu().numpy().view(self.dtype.numpy)
        return values.reshape(self.tensor(Role.INPUT).shape)


class Copies:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        import torch

        self._by_storage: dict[int, Span] = {}
        devices = set()

        def enter(name: str, view: Any) -> None:
            if not torch.is_tensor(view) or view.is_complex():
                raise Uncopyable(f"{name} is no PyTorch tensor of real numbers")
            if view.numel():
                devices.add(view.device)
                while any(name in span.views for span in self._by_storage.values()):
                    name += "'"  # in a tuple
                key = view.untyped_storage().data_ptr()
                self._by_storage.setdefault(key, Span(name)).views[name] = view.detach()

        for name, value in arguments.items():
            with_tensors(value, lambda view, name=name: enter(name, view))  # type: ignore[misc]
        if len(devices) > 1:
            raise Uncopyable("its tensors are on several devices")
        self.spans = {span.name: span for span in self._by_storage.values()}
        for span in self.spans.values():
            span.take()
        self._by_copy = {span.copy.data_ptr(): span for span in self.spans.values()}

    def copied(self, view: Any) -> Any:
        span = self._by_storage.get(view.untyped_storage().data_ptr())
        return span.view_of(span.copy, view) if span and view.numel() else view

    def span_of(self, copied: Any) -> Span:
        if span := self._by_copy.get(copied.untyped_storage().data_ptr()):
            return span
        raise Uncopyable("a hook or a heuristic gives it a tensor of its own")

    def stub(self, copied: Any) -> TensorStub:
        if not copied.numel():
            return TensorStub(None, _type_of(copied))
        span = self.span_of(copied)
        skew = span.original.data_ptr() % _ALIGNMENT
        return TensorStub(span.name, _type_of(copied), _start(copied), skew)


def tensors_in(value: Any) -> list[Any]:
    tensors: list[Any] = []
    with_tensors(value, lambda each: tensors.append(getattr(each, "base", each)))
    return tensors


def unwrapped(value: Any) -> Any:
    """Returns what `triton.reinterpret` made as a plain tensor of that type, if PyTorch has it."""
    import torch

    if not isinstance(value, TensorWrapper):
        return value
    name = getattr(value.dtype, "name", str(value.dtype).removeprefix("torch."))
    dtype = getattr(torch, FLOATS[name].numpy_name if name in FLOATS else name, None)
    with suppress(RuntimeError, TypeError):
        return value.base.view(dtype) if isinstance(dtype, torch.dtype) else value
    return value


def _start(view: Any) -> int:
    return int(view.storage_offset() * view.element_size())


def _reach(view: Any) -> int:
    steps = zip(view.shape, view.stride(), strict=True)
    return int((1 + sum((extent - 1) * stride for extent, stride in steps)) * view.element_size())


def _type_name(view: Any) -> str:
    return str(view.dtype).removeprefix("torch.")


def _type_of(view: Any) -> Any:
    """Returns the type as NumPy's, so that the worker needs no PyTorch."""
    if _type_name(view) not in _TYPES:
        raise Uncopyable(f"ckprof does not know {view.dtype}")
    return _TYPES[_type_name(view)].numpy
