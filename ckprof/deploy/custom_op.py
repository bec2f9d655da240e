"""Registers tuned functions as PyTorch operators.

Each takes a function's handle, the names of some arrays joined by commas, and those arrays.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ckprof.core.errors import CkprofError, InstanceError, UsageError
from ckprof.deploy import symbolic
from ckprof.deploy.caller import Caller
from ckprof.deploy.frameworks import framework_of
from ckprof.deploy.signature import Signature


def call(
    handle: str, signature: Signature, ordered: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    """Calls a tuned function through its operators. Dynamo traces this."""
    arrays = signature.by_name(ordered, named, {})
    for array in arrays.values():
        if not isinstance(array, torch.Tensor):
            raise UsageError(f"expected PyTorch tensors alone, not a {type(array).__name__}")
        if torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
            raise CkprofError("a tuned function has no forward-mode gradient")  # PyTorch drops it
    given = handle, ",".join(arrays), list(arrays.values())
    missing = [name for name in signature.changed if name not in arrays]
    wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in arrays.values())
    if wants_gradient or len(missing) == len(signature.changed):
        for name, result in zip(signature.changed, torch.ops.ckprof.call(*given), strict=True):
            if name in missing:
                arrays[name] = result
            elif arrays[name].is_leaf and arrays[name].requires_grad:  # as in an optimizer's step
                arrays[name].detach().copy_(result.detach())
            else:
                arrays[name].copy_(result)
    else:
        if missing:
            arrays.update(zip(missing, torch.ops.ckprof.empty(*given), strict=True))
        read = [name for name in signature.inputs if name not in signature.changed]
        tensors = [arrays[name] for name in read], [arrays[name] for name in signature.changed]
        torch.ops.ckprof.call_(handle, ",".join([*read, *signature.changed]), *tensors)
    outputs = tuple(arrays[name] for name in signature.outputs)
    return outputs if len(outputs) > 1 else outputs[0]


def _named(names: str, tensors: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names.split(","), tensors, strict=True))


def _like(tensor: Any) -> Any:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _missing_outputs(handle: str, names: str, tensors: Sequence[Any]) -> dict[str, Any]:
    """Allocates the outputs that were not given, as a call would, for real tensors or fake ones."""
    signature, arrays = Caller.of(handle).signature, _named(names, tensors)
    reading = signature.read({name: framework_of(x).layout(x) for name, x in arrays.items()})
    problem_at = partial(signature.problem_at, strides=reading.strides)
    made = {}
    for name, view in symbolic.outputs_at(reading.size, problem_at).items():
        if name not in arrays:
            dtype, shape, strides = signature.view_of(name, view, reading.batch_axes)
            kind = getattr(torch, dtype.numpy_name)
            made[name] = tensors[0].new_empty_strided(shape, strides, dtype=kind)
    return made


def _call(handle: str, names: str, tensors: Sequence[Any]) -> list[Any]:
    """Returns every array that the function changes. It changes copies of those that were given."""
    caller, arrays = Caller.of(handle), _named(names, tensors)
    signature = caller.signature
    arrays |= {k: _like(arrays[k]).copy_(arrays[k]) for k in signature.changed if k in arrays}
    outputs = caller.call((), arrays)
    arrays.update(
        zip(signature.outputs, outputs if len(signature.outputs) > 1 else [outputs], strict=True)
    )
    return [arrays[name] for name in signature.changed]


def _fake_call(handle: str, names: str, tensors: Sequence[Any]) -> list[Any]:
    arrays, made = _named(names, tensors), _missing_outputs(handle, names, tensors)
    changed = Caller.of(handle).signature.changed
    return [made[name] if name in made else _like(arrays[name]) for name in changed]


def _call_in_place(handle: str, names: str, read: Sequence[Any], changed: Sequence[Any]) -> None:
    Caller.of(handle).call((), _named(names, [*read, *changed]))


def _empty(handle: str, names: str, tensors: Sequence[Any]) -> list[Any]:
    return list(_missing_outputs(handle, names, tensors).values())


def _refuse_gradient(op: str, gradient: Any, shape: Sequence[int], dtype: Any) -> Any:
    """This is an operator, so that a backward pass compiles, and fails only when it runs."""
    raise CkprofError(f"a tuned {op} has no gradient; call it under torch.no_grad(), or detach")


def _save(ctx: Any, inputs: tuple[str, str, Sequence[Any]], output: Any) -> None:
    handle, names, tensors = inputs
    ctx.caller, arrays = Caller.of(handle), _named(names, tensors)
    ctx.forms = {name: (x.shape, x.dtype) for name, x in arrays.items()}
    if ctx.caller.op.formula and ctx.caller.op.has_gradient:
        ctx.save_for_backward(*(arrays[name] for name in ctx.caller.signature.inputs))


def _backward(ctx: Any, gradients: Sequence[Any]) -> tuple[None, None, list[Any]]:
    op, needs = ctx.caller.op, ctx.needs_input_grad[2]
    wanted = [name for name, is_needed in zip(ctx.forms, needs, strict=True) if is_needed]
    found = None
    if op.formula and op.has_gradient:
        with suppress(InstanceError):  # for some types it has none
            found = _by_formula(ctx.caller, ctx.saved_tensors, wanted, gradients)
    if found is None:
        some = next(each for each in gradients if each is not None)
        found = {k: torch.ops.ckprof.no_gradient(op.name, some, *ctx.forms[k]) for k in wanted}
    return None, None, [found.get(name) for name in ctx.forms]


def _by_formula(
    caller: Caller, saved: Sequence[Any], wanted: Sequence[str], gradients: Sequence[Any]
) -> dict[str, Any]:
    """Computes the op again with PyTorch's operators, and differentiates those."""
    signature, formula = caller.signature, caller.op.formula
    assert formula
    inputs = dict(zip(signature.inputs, saved, strict=True))

    def outputs(varied: Mapping[str, Any]) -> list[Any]:
        joined = {
            k: x.flatten(0, x.dim() - signature.ranks[k]) for k, x in {**inputs, **varied}.items()
        }
        results = formula(signature.problem, torch, joined)
        pairs = zip(signature.outputs, gradients, strict=True)
        return [results[name].reshape(like.shape).to(like.dtype) for name, like in pairs]

    _, pull_back = torch.func.vjp(outputs, {k: inputs[k] for k in wanted if k in inputs})
    return dict(pull_back(list(gradients))[0])


def _define(name: str, schema: str, real: Any, fake: Any, mutated: Sequence[str] = ()) -> Any:
    operator = torch.library.custom_op(f"ckprof::{name}", real, mutates_args=mutated, schema=schema)
    operator.register_fake(fake)
    return operator


_FUNCTIONAL = "(str handle, str names, Tensor[] tensors) -> Tensor[]"
_MUTATING = "(str handle, str names, Tensor[] read, Tensor(a!)[] changed) -> ()"
_REFUSING = "(str op, Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor"
_define("call", _FUNCTIONAL, _call, _fake_call).register_autograd(_backward, setup_context=_save)
_define("call_", _MUTATING, _call_in_place, lambda *_: None, ["changed"])
_define("empty", _FUNCTIONAL, _empty, _empty)
_define(
    "no_gradient",
    _REFUSING,
    _refuse_gradient,
    lambda _, x, shape, dtype: x.new_empty(shape, dtype=dtype),
)
