"""The last lines of a problem list."""

from collections import Counter
from collections.abc import Iterable

from ckprof.core.task import REFUSED, SKIPPED, Omissions, Task
from ckprof.reports.terminal import Terminal, plural


def print_warnings(out: Terminal, tasks: Iterable[Task]) -> None:
    warned: dict[str, list[Task]] = {}
    for task in tasks:
        if warning := task.problem.warning:
            warned.setdefault(warning, []).append(task)
    for warning, (first, *others) in warned.items():
        where = f"{plural(1 + len(others), 'problem')}, from bit {first.bit}"
        out.paragraph(f"warning: in {where}, {warning}", "yellow")


def print_counts(out: Terminal, verdicts: Counter[str], omissions: Omissions) -> None:
    """Of `verdicts`, the skipped are problems that lack a chosen instance."""
    counts = verdicts + Counter(case.verdict for case in omissions.cases)
    reasons = Counter(case.reason for case in omissions.cases if case.verdict == SKIPPED)
    why = " for lack of a chosen instance" if verdicts[SKIPPED] and not reasons else ""
    if reasons:
        for reason, count in (reasons + Counter({"no chosen instance": verdicts[SKIPPED]})).items():
            out.paragraph(f"{count:,} skipped: {reason}")
    names = ("to run", "passed", "failed", REFUSED, SKIPPED)
    shown = (name for name in names if counts[name] or (name == REFUSED and omissions.cases))
    parts = ", ".join(f"{counts[name]:,} {name}" for name in shown)
    out.paragraph(f"{plural(counts.total(), 'problem')}: {parts}{why}", "bold")
