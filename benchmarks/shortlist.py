"""What the shortlist loses against --all. On a GPU: python -m benchmarks.shortlist [FILE.jsonl]"""

import statistics
import sys
from pathlib import Path

from ckprof import ops
from ckprof.core.settings import Settings
from ckprof.profiler.profiler import Profiler
from ckprof.profiler.selection import shortlist, survey

SHAPES = [
    (5, 6144, 4096),
    (60, 5120, 4096),
    (128, 4096, 4096),
    (230, 6144, 5120),
    (470, 4096, 4096),
]
SHAPES += [
    (1000, 4096, 4096),
    (1024, 768, 3072),
    (512, 1280, 5120),
    (1536, 1024, 4096),
    (2048,) * 3,
]


def main():
    op, losses, records = ops.find("gemm"), [], []
    with Profiler(Settings(backend="cuda")) as profiler:
        target = profiler.machine.target
        for m, n, k in SHAPES:
            problem = op.problem.of(m=m, n=n, k=k, dtype="bf16", layout="NT")
            record = profiler.profile(op, problem, Settings(all=True, edge_draws=False))
            entries = shortlist(survey(op, problem, target), problem, target, Settings())
            names = {entry.instance.name for entry in entries}
            # Both bests come from the same rounds, so drift plays no part.
            best = min(r.time_us for r in record.tested if r.name in names and r.time_us)
            losses.append(best / record.best.time_us - 1)
            records.append(record.to_json() + "\n")
            counts = f"{len(record.tested)} ran, {len(record.failures)} failed"
            print(f"{problem.label}: {counts}; the shortlist loses {losses[-1]:.1%}", flush=True)
            if sys.argv[1:]:
                Path(sys.argv[1]).write_text("".join(records))
    print(f"mean {statistics.mean(losses):.2%}")


if __name__ == "__main__":
    main()
