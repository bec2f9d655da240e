"""Keeps what the backend has done to each graph, for `records` and `report`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ckprof.core.record import Record
from ckprof.graphs.find import ATTENTION, GEMM, NORM, Found
from ckprof.graphs.nodes import value_of
from ckprof.reports.terminal import Column, Terminal, figure, print_table
from ckprof.torch.choice import Choice, Contest, Layer
from ckprof.torch.selection import Decision

_COLUMNS = (
    Column("layers", right=True),
    Column("problem"),
    Column("kernel", spare=2),
    Column("time us", right=True, spare=1),
    Column("PyTorch us", right=True, spare=1),
    Column("gain", right=True),
    Column("verdict"),
)


class _Tuned(NamedTuple):
    layer: Layer
    choice: Choice
    why_left: str | None

    def verdicts(self) -> Iterator[tuple[Contest, str | None]]:
        """Yields each contest that bears on the layer, and why PyTorch's kernel runs there."""
        for contest in self.choice.contests(self.layer):
            runs = self.choice.runs(self.layer, contest.value)
            yield contest, self.why_left or (None if runs else "kept PyTorch's")


@dataclass
class OfGraph:
    """Holds no node, so that the graph can be freed."""

    kinds: Counter[str] = field(default_factory=Counter)
    replaced: Counter[str] = field(default_factory=Counter)
    tuned: Counter[_Tuned] = field(default_factory=Counter)
    untuned: Counter[tuple[str, str]] = field(default_factory=Counter)  # what, and why
    notes: list[str] = field(default_factory=list)

    def add(self, found: Found, decisions: Sequence[Decision]) -> None:
        self.kinds.update(found.kinds.values())
        reasons = dict(found.unfit)
        inputs = {anchor: anchor.all_input_nodes[:2] for anchor in found.kinds}
        for each in decisions:
            if not each.why_left:
                self.replaced.update(found.kinds[anchor] for anchor in each.match.anchors)
            if each.layer and each.choice and each.choice.contests(each.layer):
                self.tuned[_Tuned(each.layer, each.choice, each.why_left)] += 1
            elif each.why_left:
                reasons |= dict.fromkeys(each.match.anchors, each.why_left)
                if each.match.op == "layernorm":  # whose anchor takes only the variance
                    inputs[each.match.anchors[0]] = each.match.sources[:1]
        for anchor, reason in reasons.items():
            given = map(value_of, inputs[anchor])
            shapes = ("x".join(map(str, x.shape)) for x in given if torch.is_tensor(x))
            self.untuned[f"{found.kinds[anchor]} of {' and '.join(shapes)}", reason] += 1


graphs: list[OfGraph] = []


def records() -> list[Record]:
    verdicts = (verdict for graph in graphs for each in graph.tuned for verdict in each.verdicts())
    used = (contest.record for contest, why_left in verdicts if not why_left)
    return list({id(record): record for record in used}.values())


def print_report() -> None:
    out, whole = Terminal(), OfGraph()
    for graph in graphs:
        for name, part in vars(graph).items():
            vars(whole)[name] += part
    rows = [
        _row(x.layer, count, *each) for x, count in whole.tuned.items() for each in x.verdicts()
    ]
    if rows:
        print_table(out, _COLUMNS, sorted(rows, key=lambda row: row["problem"].split()[0]))
    for (what, reason), count in whole.untuned.items():
        out.paragraph(f"left {count} x {what}: {reason}")
    for note in dict.fromkeys(whole.notes):
        out.paragraph(note)
    shares = (f"{whole.replaced[x]} of {whole.kinds[x]} {x}s" for x in (GEMM, NORM, ATTENTION))
    out.line("replaced {}, {} and {}".format(*shares))


def _row(layer: Layer, count: int, contest: Contest, why_left: str | None) -> dict[str, str]:
    return {
        "layers": str(count),
        "problem": layer._replace(value=contest.value).label,
        "kernel": contest.ours.name,
        "time us": figure(contest.total_us or None),
        "PyTorch us": figure(contest.compiled.time_us if contest.compiled else None),
        "gain": f"{contest.gain:.2f}x" if contest.gain else "-",
        "verdict": why_left or "replaced",
    }
