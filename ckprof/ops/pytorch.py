"""Runs PyTorch's eager and compiled forms of an op as baselines. PyTorch is never a dependency."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

from ckprof.core.errors import Unsupported, UsageError
from ckprof.core.op import Baseline, Formula, Variant
from ckprof.core.plan import HostCall, Plan
from ckprof.core.problem import P
from ckprof.core.target import Target
from ckprof.core.tensor import Tensor


@cache
def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise Unsupported("PyTorch is not installed; pip install torch") from None
    if not torch.cuda.is_available():
        raise Unsupported("this PyTorch was built without CUDA")
    return torch


def torch_variants(
    formula: Formula[P],
    compiled: bool,
    problem: P,
    target: Target,
    prepare: Callable[[Any, Mapping[str, Any]], Mapping[str, Any]] | None = None,
) -> Sequence[Variant]:
    """`prepare` takes PyTorch and the inputs, and gives further inputs. It is not timed."""
    if target.emulated:
        raise Unsupported("PyTorch's kernels need a GPU")
    torch, tensors = _torch(), problem.tensors()
    types = {t.name: getattr(torch, t.view.dtype.numpy_name) for t in tensors if t.is_written}

    def function(inputs: Mapping[str, Any]) -> dict[str, Any]:
        outputs = formula(problem, torch, inputs)
        return {
            name: outputs[name] if isinstance(outputs[name], list) else outputs[name].to(dtype)
            for name, dtype in types.items()
        }

    torch.cuda.empty_cache()
    if compiled:
        # Past a few shapes it would stop compiling. And it must round where eager rounds.
        torch.compiler.reset()
        options = {"emulate_precision_casts": True}
        function = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    plan = library_plan(function, tensors, _view, _on, prepare and partial(prepare, torch))
    return [Variant(plan, {"version": str(torch.__version__)})]


def torch_baselines(
    formula: Formula[P],
    variants: Callable[..., Sequence[Variant]] = torch_variants,
    bounds: Callable[[P], Sequence[str]] | None = None,
) -> tuple[Baseline[P], ...]:
    """Returns the eager and compiled baselines.

    `variants` has the signature of `torch_variants`.
    """
    traits: dict[str, Any] = {"bounds": bounds, "asked_by": "torch", "is_timed_if_wrong": True}
    return tuple(
        Baseline(name, partial(variants, formula, compiled), **traits)
        for name, compiled in (("torch", False), ("torch.compile", True))
    )


def _view(tensor: Tensor, address: int) -> Any:
    return tensor.in_torch(_torch(), address)


@contextmanager
def _on(stream: int) -> Iterator[None]:
    try:
        with _torch().cuda.stream(_torch().cuda.ExternalStream(stream)):
            yield
    except (RuntimeError, UsageError) as error:
        raise Unsupported(f"PyTorch: {str(error).strip().splitlines()[0]}") from None


def library_plan(
    function: Callable[[Mapping[str, Any]], Mapping[str, Any]],
    tensors: Sequence[Tensor],
    view: Callable[[Tensor, int], Any],
    on_stream: Callable[[int], AbstractContextManager[None]],
    prepare: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None,
) -> Plan:
    """Returns the plan of a function of an array library, which allocates its own outputs.

    `view` makes that library's array at an address. Copying the outputs back is not timed. An
    output may be a list of matrices, which hold its columns in turn.
    """
    outputs: dict[int, Mapping[str, Any]] = {}  # each set of buffers has its own, so they rotate
    prepared: dict[int, Mapping[str, Any]] = {}

    def inputs(at: Mapping[str, int]) -> dict[str, Any]:
        return {t.name: view(t, at[t.name]) for t in tensors if t.is_read}

    def set_up(at: Mapping[str, int], stream: int) -> None:
        assert prepare
        with on_stream(stream):
            fresh = prepare(inputs(at))
            # A graph that has been captured goes on reading the arrays of the first time.
            for name, array in prepared.setdefault(at[tensors[0].name], fresh).items():
                if array is not fresh[name]:
                    array[...] = fresh[name]

    def run(at: Mapping[str, int], stream: int) -> None:
        with on_stream(stream):
            outputs.pop(key := at[tensors[0].name], None)  # so that its memory is used again
            outputs[key] = function({**inputs(at), **prepared.get(key, {})})

    def collect(at: Mapping[str, int], stream: int) -> None:
        given = outputs[at[tensors[0].name]]
        with on_stream(stream):
            for tensor in (tensor for tensor in tensors if tensor.is_written):
                whole, found, first = view(tensor, at[tensor.name]), given[tensor.name], 0
                if not isinstance(found, list):
                    whole[...] = found.reshape(tensor.view.shape)
                    continue
                for part in found:
                    whole[:, first : (first := first + part.shape[1])] = part

    setup = (HostCall(set_up),) if prepare else ()
    return Plan((HostCall(run),), setup, collect=(HostCall(collect),))
