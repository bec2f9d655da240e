"""Lists a model's attention, as one of `tp` GPUs has it."""

import itertools
from collections.abc import Iterator, Sequence

from ckprof import ops
from ckprof.core.problem import Problem
from ckprof.core.values import Integer
from ckprof.sweep.models.layers import Model
from ckprof.sweep.models.traced import TracedModel

_PARTLY_WINDOWED = "gemma2", "gemma3", "gemma3_text", "gpt_oss", "qwen2", "qwen2_moe", "qwen3"
_MOST_DECODED = 256  # sequences at once. A larger count of tokens is a prompt alone.
_CACHED_KEYS = 2048


def problems(
    model: Model | TracedModel, tokens: Sequence[int], dtype: str
) -> Iterator[tuple[str, Problem]]:
    """Yields each with its op's name. A count of tokens is one prompt, and a batch to decode."""
    for flags, window in itertools.product(model.attentions(), _windows(model)):
        fields = {**flags, "dtype": dtype}
        is_causal = fields.pop("causal")
        window = window if is_causal else None
        for count in tokens:
            if count > 1 or not is_causal:
                own = {"batch": 1, "seq": count, "causal": is_causal, "window": _of(window, count)}
                yield "attention", ops.built_in("attention").problem.of(**fields, **own)
            if count <= _MOST_DECODED and is_causal:
                own = {"batch": count, "kv_seq": _CACHED_KEYS, "window": _of(window, _CACHED_KEYS)}
                op = ops.built_in("attention-decode")
                yield op.name, op.problem.of(**fields, **own)


def _windows(model: Model | TracedModel) -> list[int | None]:
    """Returns the windows that its blocks have. Qwen's files name one even where it is off."""
    config = model.config
    is_off = model.type.startswith("qwen") and not config.has("use_sliding_window")
    window = None if is_off else config.get(Integer(), "sliding_window")
    if kinds := config.names("layer_types"):
        return [window if kind == "sliding_attention" else None for kind in sorted({*kinds})]
    return [None, window] if model.type in _PARTLY_WINDOWED else [window]


def _of(window: int | None, keys: int) -> int | None:
    """A window that holds all the keys is none."""
    return window if window and window < keys else None
