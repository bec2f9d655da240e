"""A reference for `ckprof check`, in the plain form."""

import torch


def get_inputs():
    return [torch.randn(64, 4096), torch.randn(4096)]


def reference(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * weight
