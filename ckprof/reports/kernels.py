"""Prints what became of the kernels that a program met under `ckprof run`."""

from collections import Counter
from collections.abc import Sequence

from ckprof.reports.terminal import Column, Terminal, print_table
from ckprof.store.program import Entry

_COUNTS = "tuned", "stored", "untimed", "left alone", "checked", "dropped"


def print_kernels(out: Terminal, entries: Sequence[Entry]) -> None:
    if not entries:
        out.paragraph("ckprof: the program ran no kernel that is tuned")
        return
    counts: dict[str, Counter[str]] = {}
    for each in entries:
        fate = "untimed" if each.fate == "checked" else each.fate
        found = {fate: 1, "checked": each.checked, "dropped": each.dropped}
        counts.setdefault(each.kernel, Counter()).update(found)
    rows = [{"kernel": k} | {name: f"{x[name]:,}" for name in _COUNTS} for k, x in counts.items()]
    out.line()
    print_table(out, [Column("kernel"), *(Column(name, right=True) for name in _COUNTS)], rows)
    out.paragraph("Checked and dropped count configurations, and the other columns count keys.")
    for kernel, why in dict.fromkeys((each.kernel, each.why) for each in entries if each.why):
        out.paragraph(f"{kernel}: {why}")
