"""Prints what `explain` has added to a record."""

import math
from collections.abc import Iterator
from typing import Any

from ckprof.core.record import Finding, Record, Result
from ckprof.reports.terminal import Column, Terminal, figure, print_table

_FIELDS = "time_us", "registers", "spill_bytes", "shared_bytes", "occupancy", "waves"
_IN_WORDS = "evidence", "least_us", "emulated_at"
_LONGEST_CELL = 48
_CLEARLY_MORE = 1.25


def print_explanation(out: Terminal, record: Record) -> None:
    results = list(filter(None, map(record.result, record.explained)))
    for result in results:
        out.line()
        out.paragraph(verdict(result), "bold")
        for finding in result.findings:
            out.line(f"  {heading(finding)}", "yellow")
            out.paragraph(finding["text"], indent="    ")
        shape = result.metrics.get("emulated_at")
        reduced = f"; the emulator counted at the reduced shape {shape}" if shape else ""
        sources = f"evidence: {result.metrics.get('evidence')}{reduced}"
        out.paragraph(sources if result.findings else f"no findings; {sources}", indent="  ")
        if len(results) == 1 and not result.findings and (gap := _unexplained(result)):
            out.paragraph(gap, indent="  ")
    if len(results) == 2:
        out.line()
        _print_differences(out, *results)


def verdict(result: Result) -> str:
    """Says what bounds it, and how far its time is from the least that the problem needs."""
    text, least = f"{result.name} is bound by {result.metrics.get('bound')}", _least(result)
    if not least:
        return text
    if result.time_us:
        ratio = f"{result.time_us / least:.2f}x the {figure(least)} us that the peaks allow"
        return f"{text}: it takes {figure(result.time_us)} us, {ratio}"
    state = "timed" if result.is_ok else "tested"
    return f"{text}, by an estimate: it was not {state}, and the peaks allow {figure(least)} us"


def _unexplained(result: Result) -> str | None:
    """Says so where no finding accounts for a time that is far from its bound."""
    least = _least(result)
    if not (least and result.time_us and result.time_us >= _CLEARLY_MORE * least):
        return None
    return (
        f"No finding accounts for {figure(result.time_us - least)} us of its time. --against an "
        "instance that differs in one parameter shows what that parameter costs."
    )


def heading(finding: Finding) -> str:
    place = f" at {finding['file']}:{finding['line']}" if finding["file"] else ""
    return finding["kind"] + place


def _sources(result: Result) -> set[str]:
    return set(str(result.metrics.get("evidence")).split(", "))


def _least(result: Result) -> float | None:
    least = result.metrics.get("least_us")
    return least if isinstance(least, int | float) else None


def _print_differences(out: Terminal, one: Result, other: Result) -> None:
    for result, rival in (one, other), (other, one):
        own, others = ([finding["kind"] for finding in x.findings] for x in (result, rival))
        fixed = dict.fromkeys(kind for kind in others if kind not in own)
        # A finding that is missing for want of evidence has not been avoided.
        if fixed and ("counters" in _sources(result) or _sources(result) >= _sources(rival)):
            out.paragraph(f"{result.name} avoids what slows {rival.name}: {', '.join(fixed)}")
        is_slower = (result.time_us or 0) > (rival.time_us or math.inf)
        if not is_slower and (savings := " and ".join(_savings(result, rival))):
            out.paragraph(f"{result.name} needs {savings} than {rival.name}")
    left, right = _cells(one), _cells(other)
    rows = [
        {"differs in": name, one.name: left[name], other.name: right[name]}
        for name in left
        if name in right and left[name] != right[name]
    ]
    if not rows:
        out.line("no figure that both have differs")
        return
    columns = Column("differs in"), Column(one.name, right=True), Column(other.name, right=True)
    print_table(out, columns, rows)


def _savings(result: Result, rival: Result) -> Iterator[str]:
    """Yields each kind of traffic of which it has clearly less, by counters if both have them."""
    has_counters = "counters" in _sources(result) & _sources(rival)
    for unit, words in ("sectors", "global sectors"), ("wavefronts", "shared wavefronts"):
        prefix = unit if has_counters else f"emulated_{unit}"
        own, others = (
            sum(
                x
                for k, x in each.metrics.items()
                if k.startswith(prefix) and not isinstance(x, str)
            )
            for each in (result, rival)
        )
        if own and others >= _CLEARLY_MORE * own:
            yield f"{others / own:.1f}x fewer {words}"


def _cells(result: Result) -> dict[str, str]:
    values: dict[str, Any] = {name: str(value) for name, value in result.params.items()}
    values |= {name: getattr(result, name) for name in _FIELDS} | dict(result.metrics)
    cells = {}
    for name, value in values.items():
        if value is not None and name not in _IN_WORDS:
            text = figure(value) if isinstance(value, float) else value
            text = f"{text:,}" if isinstance(text, int) else text
            cells[name.replace("_", " ")] = text[:_LONGEST_CELL]
    return cells
