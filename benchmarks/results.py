"""Stores sweeps' records in results/h100, and prints each tag's means for docs/performance.md.

python -m benchmarks.results gemm.jsonl gated.jsonl
"""

import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import ckprof

FOLDER = Path(__file__).parents[1] / "results" / "h100"
KEPT = 16  # of a problem's fastest instances, which holds the folder under 6 MB
NOTICE = f"this copy keeps the {KEPT} fastest instances that passed, and the best of each family"


def trimmed(record):
    ranked = sorted((x for x in record.instances if x.time_us), key=lambda x: x.time_us)
    best_of_family = {x.params.get("family"): x for x in reversed(ranked)}
    slow = {x.name for x in ranked[KEPT:]} - {x.name for x in best_of_family.values()}
    if not slow:
        return record
    kept = tuple(x for x in record.instances if x.name not in slow)
    return replace(record, instances=kept, notices=(*record.notices, NOTICE))


def ratios(record):
    """Yields the best instance's speed over each baseline, and the mma family's over the rival."""
    for baseline in record.baselines:
        if baseline.time_us:
            yield baseline.name, record.speedup(baseline)
    mma = [x.time_us for x in record.instances if x.time_us and x.params.get("family") == "mma"]
    if mma and record.rival:
        yield f"{record.rival.name}, by mma alone", record.rival.time_us / min(mma)


def print_means(records):
    groups = defaultdict(list)
    for record in records:
        variants = [str(x) for name in ("scale", "routing") if (x := record.problem.get(name))]
        for tag in ("all", *record.case["tags"]) if record.case else ["all"]:
            for name, ratio in ratios(record):
                groups[record.op, tag, *variants, name].append(ratio)
    for group, found in sorted(groups.items()):
        mean = statistics.geometric_mean(found)
        spread = f"mean {mean:.3f}, from {min(found):.3f} to {max(found):.3f}"
        print(f"  {' / '.join(group)}: {len(found)} problems, {spread}")


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        records, stored = [*map(trimmed, ckprof.read_records(path))], FOLDER / path.name
        if stored.exists() and len(records) < len([*ckprof.read_records(stored)]):
            sys.exit(f"{path} has fewer problems than {stored}; delete that first to replace it")
        stored.write_text("".join(f"{x.to_json()}\n" for x in records))
        print(path.stem)
        print_means(records)
