"""Says what a replacement costs beside its own time: Inductor's lost fusions, and copies."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from ckprof.graphs.match import Match
from ckprof.graphs.nodes import PRODUCTS, between, name_of, readers_of, source_of, value_of

LOST_FUSION = "a lost fusion"

_LIBRARY_CALLS = PRODUCTS | {"sdpa", "sort", "topk", "histc"}  # which Inductor fuses nothing into


class Cost(NamedTuple):
    """Stands for one more launch, which passes over a tensor so many times."""

    what: str
    value: Any
    passes: int


def costs(match: Match) -> Iterator[Cost]:
    for name, operand in match.inputs.items():
        value = operand.value
        if not (value.is_contiguous() or match.takes_as_it_is(name)):
            yield Cost("a copy", value, 2)
        elif len(operand.nodes) > 1:
            yield Cost("joining the biases", value, 2)
        elif _is_only_fused(operand.nodes[0], match) and (match.op == "layernorm" or name == "c"):
            yield Cost(LOST_FUSION, value, 2)
    for result, instead in match.bypassed.items():
        if name_of(instead) == "masked_fill":
            yield Cost(LOST_FUSION, value_of(result), 2)
    # Unless it ends in a GEMM or in attention, what follows may have shared its last kernel.
    last = max(match.results)
    if match.op == "layernorm" or "activation" in match.fields or "c" in match.inputs:
        readers = readers_of(last)
        if readers and all(_is_fused(x) or _is_autocast(x, last) for x in readers):
            yield Cost(LOST_FUSION, value_of(last), 1 if _is_kept(last, readers) else 2)


def _is_fused(node: Node) -> bool:
    """Says whether Inductor writes the node's kernel itself, and may join others with it."""
    return name_of(node) not in (None, *_LIBRARY_CALLS)


def _is_autocast(reader: Node, node: Node) -> bool:
    return name_of(reader) in PRODUCTS and value_of(reader).dtype != value_of(node).dtype


def _is_kept(node: Node, readers: list[Node]) -> bool:
    """Says whether a GEMM comes between the node's readers, so that it is stored in any case."""
    return any(name_of(each) in PRODUCTS for each in between(node, max(readers)))


def _is_only_fused(node: Node, match: Match) -> bool:
    """Says whether Inductor would compute the node in the match's kernel, and never store it."""
    source = source_of(node)
    return _is_fused(source) and match.nodes.issuperset(readers_of(source))
