"""Axes of values to a problem list, and the mask that thins it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ckprof.core.errors import UsageError
from ckprof.core.op import Op, P
from ckprof.core.values import MAX_PROBLEMS

T = TypeVar("T")


def expand(op: Op[P], axes: Mapping[str, Sequence[Any]]) -> Iterator[P]:
    """The axes' product in field order, last fastest; with no size, over the built-in list."""
    options = op.problem.options()
    names = [name for name in options if name in axes]
    entries = ({},) if any(options[name].size for name in names) else op.builtin
    count = len(entries) * math.prod(len(axes[name]) for name in names)
    if count > MAX_PROBLEMS:
        raise UsageError(f"that makes {count:,} problems, past the limit of {MAX_PROBLEMS:,}")
    for entry, *values in itertools.product(entries, *(axes[name] for name in names)):
        yield op.problem(**{**entry, **dict(zip(names, values, strict=True))})


def masked(items: Sequence[T], mask: int | None) -> list[tuple[int, T]]:
    """The items whose bit is set, each with its bit's number."""
    bits = "1" * len(items) if mask is None else bin(mask)[:1:-1]
    kept = [(i, item) for i, (item, bit) in enumerate(zip(items, bits, strict=False)) if bit == "1"]
    if not kept:
        raise UsageError(
            f"--param-mask keeps no problem: the list has {len(items)}, on bits 0..{len(items) - 1}"
        )
    return kept
