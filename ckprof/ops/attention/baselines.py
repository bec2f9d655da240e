"""Runs two backends of PyTorch's `scaled_dot_product_attention` as baselines."""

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
    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    options = {"is_causal": p.causal, "scale": p.score_scale, "enable_gqa": p.group > 1}
    o = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
    return {"o": o.transpose(1, 2)}


def _by(backend: str, p: Attention, torch: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(getattr(SDPBackend, backend)):
        return formula(p, torch, inputs)


def _variants(backend: str, p: Attention, target: Target) -> Sequence[Variant]:
    if p.ragged or p.window or p.softcap:
        raise Unsupported("PyTorch's attention takes no ragged batch, window or cap")
    if p.causal and p.rows != p.keys:
        raise Unsupported("PyTorch aligns its causal mask to the first key")
    return torch_variants(partial(_by, backend), False, p, target)


BASELINES: tuple[Baseline[Attention], ...] = tuple(
    Baseline(name, partial(_variants, backend), asked_by="torch", is_timed_if_wrong=True)
    for name, backend in _BACKENDS.items()
)
