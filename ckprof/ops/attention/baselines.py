"""Runs PyTorch's `scaled_dot_product_attention` in several ways, as baselines."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ckprof.core.errors import Unsupported
from ckprof.core.op import Baseline, Variant
from ckprof.core.target import Target
from ckprof.ops.attention.problem import Attention
from ckprof.ops.pytorch import torch_variants

_BACKENDS = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION"}


def formula(p: Attention, torch: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    if p.softcap or "mask" in inputs or _needs_mask(p, inputs["q"].shape[1], inputs["k"].shape[1]):
        inputs = {**inputs, **_with_mask(p, torch, inputs)}
    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    mask, attend = inputs.get("mask"), torch.nn.functional.scaled_dot_product_attention
    if p.softcap and mask is not None:
        scores = p.softcap * torch.tanh(q @ k.mT * (p.score_scale / p.softcap))
        is_added = mask.is_floating_point()
        scores = scores + mask if is_added else scores.masked_fill(~mask, -torch.inf)
        o = scores.softmax(-1).to(v.dtype) @ v
    else:
        options = {"scale": p.score_scale, "enable_gqa": q.shape[1] != k.shape[1]}
        mask = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
        o = attend(q, k, v, mask, is_causal=p.causal and mask is None, **options)
    return {"o": o.transpose(1, 2)}


def _needs_mask(p: Attention, rows: int, keys: int) -> bool:
    return p.causal and (rows != keys or p.window is not None)


def _with_mask(p: Attention, torch: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a mask, with a KV head for each query head, as models do when they have one."""
    (_, rows, heads, _), (_, keys, kv_heads, _) = inputs["q"].shape, inputs["k"].shape
    if (mask := inputs.get("mask")) is None:
        mask = inputs["q"].new_ones((rows, keys), dtype=torch.bool)
        if p.causal:
            mask = mask.tril(keys - rows).triu(keys - rows + 1 - (p.window or keys))
    repeated = {x: inputs[x].repeat_interleave(p.group, 2) for x in "kv" if heads != kv_heads}
    return {"mask": mask, **repeated}


def _by(backend: str, p: Attention, torch: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(getattr(SDPBackend, backend)):
        return formula(p, torch, inputs)


def _variants(name: str, p: Attention, target: Target) -> Sequence[Variant]:
    if p.ragged or (name in _BACKENDS and (p.softcap or _needs_mask(p, p.rows, p.keys))):
        raise Unsupported("it takes no ragged batch, window or cap, and aligns a mask to key 0")
    if name in _BACKENDS:
        return torch_variants(partial(_by, _BACKENDS[name]), False, p, target)
    prepare = partial(_with_mask, p) if name == "masked" else None
    return torch_variants(formula, bool(p.softcap), p, target, prepare)


# `torch` leaves the choice of a backend to PyTorch, and `masked` gives it the mask as a tensor.
BASELINES: tuple[Baseline[Attention], ...] = tuple(
    Baseline(name, partial(_variants, name), asked_by="torch", is_timed_if_wrong=True)
    for name in (*_BACKENDS, "torch", "masked")
)
