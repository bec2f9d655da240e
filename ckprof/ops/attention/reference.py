"""Computes attention in float64 with its error bound, and plants the keys of the exact pass."""

import math
from typing import NamedTuple

import numpy as np

from ckprof.core.dtypes import Array, U
from ckprof.core.problem import STANDARD, Expected
from ckprof.ops.attention.heads import HeadsProblem

_BLOCK = 16  # keys: no kernel takes fewer at a time
_DOMINANCE = 20  # the score of a planted key, beside 0 for the others


class Seen(NamedTuple):
    """Holds, for each of some queries, the first key that it sees and the key after its last."""

    first: Array
    end: Array

    @classmethod
    def causally(cls, own_keys: Array, window: int | None) -> "Seen":
        end = np.maximum(own_keys + 1, 0)
        return cls(np.maximum(end - window, 0) if window else 0 * end, end)


class Terms(NamedTuple):
    """Holds the bound's constants, which `gpu_reference.cu` takes too."""

    drift_by_reach: float
    least_drift: float
    roundoff: float
    rounding_by_key: float
    underflow: float

    @classmethod
    def of(cls, p: HeadsProblem, width: int) -> "Terms":
        drifts = (width + 48) * U / 2, 8 * U * (1 + (p.softcap or 0))
        return cls(
            *drifts, p.dtype.roundoff + 64 * U, U, max(p.dtype.smallest_subnormal, 2.0**-126)
        )


class OneSequence(NamedTuple):
    start: int  # the number of its first query, among those of all sequences
    q: Array
    k: Array
    v: Array
    firsts: tuple[int, ...]  # the elements of the whole tensors at which those three begin
    is_causal: bool

    def expected(self, p: HeadsProblem, top: int, height: int) -> list[Expected]:
        """Returns the outputs of `height` queries from the `top` one."""
        q, k, v = self.q, self.k, self.v
        rows = np.arange(top, min(top + height, len(q)))
        seen = Seen(0 * rows, 0 * rows + len(k))
        if self.is_causal:
            seen = Seen.causally(rows + len(k) - len(q), p.window)
        values, errors = attended(p, q[top : top + height], k, v, seen)
        return [Expected("o", (self.start + top) * q[0].size, values, {STANDARD: errors})]


def attended(p: HeadsProblem, q: Array, k: Array, v: Array, seen: Seen) -> tuple[Array, Array]:
    """Returns the outputs of a sequence's queries, and their errors. Heads are axis 1."""
    (rows, heads, width), kv_heads = q.shape, k.shape[1]
    outputs, errors = np.zeros((2, rows, kv_heads, heads // kv_heads, width))
    keys = np.arange(seen.first.min(), seen.end.max())
    if keys.size:
        is_hidden = (keys < seen.first[:, None]) | (keys >= seen.end[:, None])
        for head, queries in enumerate(q.reshape(outputs.shape).swapaxes(0, 1)):
            parts = queries, k[keys[0] : keys[-1] + 1, head], v[keys[0] : keys[-1] + 1, head]
            wide = (part.astype(np.float64) for part in parts)
            outputs[:, head], errors[:, head] = _of_one_kv_head(p, is_hidden, *wide)
    return outputs.reshape(q.shape), errors.reshape(q.shape)


def _of_one_kv_head(p: HeadsProblem, is_hidden: Array, *qkv: Array) -> tuple[Array, Array]:
    q, k, v = qkv
    (keys, width), rows = k.shape, q.shape[:2]
    x = (p.score_scale * q.reshape(-1, width) @ k.T).reshape(*rows, keys)
    if p.softcap:
        x = p.softcap * np.tanh(x / p.softcap)
    if is_hidden.any():
        np.copyto(x, -np.inf, where=is_hidden[:, None])
    x -= np.maximum(x.max(-1, keepdims=True), np.finfo(np.float64).min)
    total = np.maximum(np.exp(x, out=x).sum(-1, keepdims=True), 1)  # is 0 where no key is seen
    sums = (x.reshape(-1, keys) @ np.hstack([v, np.abs(v)])).reshape(*rows, 2 * width) / total
    outputs, magnitudes = np.split(sums, 2, axis=-1)

    # No score is off by more than `drift`, so no weight by a factor of more than exp(2 drift).
    reach = p.score_scale * np.linalg.norm(q, axis=-1, keepdims=True)
    reach *= np.linalg.norm(k, axis=-1).max()
    terms = Terms.of(p, width)
    drift = terms.drift_by_reach * reach + terms.least_drift
    growth = np.exp(np.minimum(2 * drift, 100))
    share = growth * (1 + terms.roundoff + keys * terms.rounding_by_key) - 1
    underflow = growth * terms.underflow * np.abs(v).sum(0) / total
    sees_any = np.logical_not(is_hidden.all(-1)).reshape(-1, 1, 1)
    return outputs, sees_any * np.minimum(share * magnitudes + underflow, 2 * np.abs(v).max(0))


def plant_keys(p: HeadsProblem, q: Array, k: Array, edges: tuple[int, ...] = ()) -> None:
    """Makes each query of a sequence depend on a few keys, of which every block has one.

    Queries that share a KV head fall into classes, and the blocks serve those in turn. The keys at
    the `edges` serve them all.
    """
    (rows, heads, width), (keys, kv_heads, _) = q.shape, k.shape
    group = heads // kv_heads
    classes = max(1, min(width, rows * group))
    height = 2.0 ** min(math.ceil(math.log2(_DOMINANCE / p.score_scale) / 2), 15)
    row, head = np.indices((rows, heads))
    q[...], k[..., :classes] = 0, 0
    q[row, head, (row * group + head % group) % classes] = height
    blocks = np.arange(-(-keys // _BLOCK))
    k[np.minimum(blocks * _BLOCK + blocks // classes % _BLOCK, keys - 1), :, blocks % classes] = (
        height
    )
    k[list(edges), :, :classes] = height
