"""PyTorch's eager and compiled forms of an op, as baselines. It is never a dependency."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from ckprof.core.errors import InstanceError, Status, UsageError
from ckprof.core.op import Baseline, Formula, Variant
from ckprof.core.plan import HostCall, Plan
from ckprof.core.problem import P, Problem
from ckprof.core.target import Target
from ckprof.core.tensor import Tensor


@cache
def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise InstanceError(
            Status.UNSUPPORTED, "PyTorch is not installed; pip install torch"
        ) from None
    if not torch.cuda.is_available():
        raise InstanceError(Status.UNSUPPORTED, "this PyTorch was built without CUDA")
    return torch


def torch_variants(
    formula: Formula[P], compiled: bool, problem: P, target: Target
) -> Sequence[Variant]:
    if target.emulated:
        raise InstanceError(Status.UNSUPPORTED, "PyTorch's kernels need a GPU")
    form = _Form(_torch(), partial(formula, problem), problem, compiled=compiled)
    plan = Plan((HostCall(form.run),), collect=(HostCall(form.collect),))
    return [Variant(plan, {"version": str(_torch().__version__)})]


def torch_baselines(
    formula: Formula[P],
    variants: Callable[..., Sequence[Variant]] = torch_variants,
    bounds: Callable[[P], Sequence[str]] | None = None,
) -> tuple[Baseline[P], ...]:
    """Eager and compiled. `variants` takes the arguments of `torch_variants`."""
    return tuple(
        Baseline(name, partial(variants, formula, compiled), bounds=bounds, asked_by="torch")
        for name, compiled in (("torch", False), ("torch.compile", True))
    )


class _Form:
    """PyTorch allocates its own outputs. Copying them into ours is left out of its time."""

    def __init__(
        self, torch: Any, formula: Callable[..., Any], problem: Problem, *, compiled: bool
    ) -> None:
        self._torch, self._tensors = torch, problem.tensors()
        written = (tensor for tensor in self._tensors if tensor.is_written)
        types = {t.name: getattr(torch, t.view.dtype.numpy_name) for t in written}
        self._outputs: dict[int, Mapping[str, Any]] = {}  # kept for each set, so that they rotate

        def function(inputs: Mapping[str, Any]) -> dict[str, Any]:
            outputs = formula(torch, inputs)
            return {name: outputs[name].to(dtype) for name, dtype in types.items()}

        self._function = function
        torch.cuda.empty_cache()
        if compiled:
            # Past a few shapes it would stop compiling. And it must round where eager rounds.
            torch.compiler.reset()
            options = {"emulate_precision_casts": True}
            self._function = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def run(self, at: Mapping[str, int], stream: int) -> None:
        with self._on(stream):
            inputs = {t.name: self._view(t, at) for t in self._tensors if t.is_read}
            key = at[self._tensors[0].name]
            self._outputs.pop(key, None)  # its memory serves again
            self._outputs[key] = self._function(inputs)

    def collect(self, at: Mapping[str, int], stream: int) -> None:
        outputs = self._outputs[at[self._tensors[0].name]]
        with self._on(stream):
            for tensor in (tensor for tensor in self._tensors if tensor.is_written):
                self._view(tensor, at).copy_(outputs[tensor.name].reshape(tensor.view.shape))

    def _view(self, tensor: Tensor, at: Mapping[str, int]) -> Any:
        interface = {"shape": (tensor.span_bytes,), "typestr": "|u1", "version": 2}
        memory = SimpleNamespace(
            __cuda_array_interface__={**interface, "data": (at[tensor.name], False)}
        )
        dtype, shape, strides = tensor.view
        flat = self._torch.as_tensor(memory).view(getattr(self._torch, dtype.numpy_name))
        return flat.as_strided(shape, strides)

    @contextmanager
    def _on(self, stream: int) -> Iterator[None]:
        try:
            with self._torch.cuda.stream(self._torch.cuda.ExternalStream(stream)):
                yield
        except (RuntimeError, UsageError) as error:
            raise InstanceError(
                Status.UNSUPPORTED, f"PyTorch: {str(error).strip().splitlines()[0]}"
            ) from None
