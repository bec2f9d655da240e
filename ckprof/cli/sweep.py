"""Implements `ckprof sweep`."""

import gc
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ckprof import ops
from ckprof.cli.execution import OUTPUT_FLAGS, Run
from ckprof.cli.flags import FILE, flags_for, given
from ckprof.core.dtypes import DType
from ckprof.core.errors import CkprofError, UsageError, about, suggest
from ckprof.core.problem_list import masked
from ckprof.core.record import Record
from ckprof.core.settings import Settings
from ckprof.core.task import Omissions, OmittedCase, Task
from ckprof.core.values import Integer, quoted, token_counts, types
from ckprof.reports.summary import print_counts, print_warnings
from ckprof.reports.terminal import Column, Terminal, plural, print_table
from ckprof.store.record_file import read_records
from ckprof.sweep import cluster, local
from ckprof.sweep.cases import read_sweeps
from ckprof.sweep.models.tasks import Serving
from ckprof.tunable.files import load

_FLAGS = (
    click.Argument(["files"], metavar="FILE...", nargs=-1, required=True, type=FILE),
    click.Option(
        ["--plugin"], metavar="FILE.py", multiple=True, type=FILE, help="Add the op of this file."
    ),
    click.Option(["--dry-run"], is_flag=True, help="List the problems and their mask bits."),
    click.Option(
        ["--tag", "--category"],
        metavar="TAG",
        multiple=True,
        help="Only cases with one of these tags, or hipSPARSELt categories.",
    ),
    click.Option(
        ["--tokens"], metavar="N,...", help="For a config.json.  [default: 1,16,512,4096]"
    ),
    click.Option(["--tp"], metavar="N", help="For a config.json: one GPU's share, of so many."),
    click.Option(["--dtype"], metavar="bf16|fp16", help="For a config.json: sweep it unquantised."),
    click.Option(["--attention"], is_flag=True, help="For a config.json: add its attention."),
    click.Option(["--resume"], is_flag=True, help="Skip problems that --out already holds."),
    click.Option(["--shard"], metavar="I/N", help="Only every N-th problem; I counts from 1."),
    click.Option(["--devices"], metavar="all|0,1", help="Use these GPUs, with one worker each."),
    click.Option(["--scheduler"], metavar="ADDRESS", help="Run on a Dask cluster."),
)


@click.command(
    "sweep",
    params=[*_FLAGS, *OUTPUT_FLAGS, *flags_for(Settings.options().values())],
    # No op's field is a flag here, but the longer spelling of a setting works too.
    context_settings={"token_normalize_func": lambda x: re.sub("ckprof-", "", x.replace("_", "-"))},
    epilog="\b\nExample: ckprof sweep configs/bert.yaml --out nightly.jsonl --junit nightly.xml",
)
def command(**flags: Any) -> None:
    """Run YAML sweeps, a model's config.json, or the files of hipSPARSELt or TunableOp.

    A flag overrides the key of its name.
    """
    if flags["resume"] and not flags["out"]:
        raise UsageError("--resume needs --out, the file of records to go on with")
    if sum(flags[name] is not None for name in ("device", "devices", "scheduler")) > 1:
        raise UsageError("give only one of --device, --devices and --scheduler")
    click.get_current_context().with_resource(ops.plugged_in(map(load, flags["plugin"])))
    omissions = Omissions()
    tasks = _chosen_tasks(flags, omissions)
    for notice in omissions.notices:
        Terminal(stderr=True).paragraph(notice)
    if not tasks:
        print_counts(Terminal(stderr=True), Counter(), omissions)
        raise CkprofError("nothing was tested: none of the chosen cases can run")
    if flags["dry_run"]:
        _list(tasks, omissions)
        return
    run = Run(tasks, flags, omissions)
    stored = _stored(Path(flags["out"]).expanduser(), run.err) if flags["resume"] else {}
    work = ((task, stored.get(task.key, ())) for task in run.tasks)
    if flags["scheduler"]:
        outcomes = cluster.on_cluster(work, flags["scheduler"], run.err.paragraph)
    elif flags["devices"]:
        if any(task.settings.debug for task in tasks):
            raise UsageError("--debug runs in this process, on one GPU; leave out --devices")
        outcomes = local.on_devices(work, _devices(flags["devices"], flags["backend"]))
    else:
        outcomes = local.on_one_device(work, run.progress.update)
    click.get_current_context().exit(run.follow(outcomes))


def _chosen_tasks(flags: Mapping[str, Any], omissions: Omissions) -> list[Task]:
    """Returns the tasks that the flags select. Omitted cases count in the first shard."""
    options = Settings.options()
    overrides = {name: options[name].parse(v) for name, v in given(options, flags).items()}
    mask = overrides.pop("param_mask", None)
    gc.disable()  # a long sweep is millions of objects, and the collector would visit them often
    try:
        tasks = read_sweeps(flags["files"], overrides, omissions, _serving(flags))
    finally:
        gc.freeze()
        gc.enable()
    if mask is not None:
        tasks = [task for _, task in masked(tasks, mask)]
        omissions.cases.clear()
    if wanted := {tag.strip() for text in flags["tag"] for tag in text.split(",")}:
        known = _tags(tasks, omissions)
        if unknown := wanted - known.keys():
            tag = min(unknown)
            raise UsageError(f"--tag: no case has {quoted(tag)}; {suggest(tag, known or ['none'])}")
        tasks = [task for task in tasks if wanted.intersection(task.tags)]
        omissions.cases[:] = [case for case in omissions.cases if wanted.intersection(case.tags)]
    if flags["shard"] is None:
        return tasks
    shard = re.fullmatch(r"(\d{1,9})/(\d{1,9})", flags["shard"].strip())
    if not shard or not 1 <= int(shard[1]) <= int(shard[2]):
        raise UsageError(f"--shard: expected I/N with I from 1 to N, not {quoted(flags['shard'])}")
    if int(shard[1]) > len(tasks):
        raise CkprofError(f"nothing was tested: {plural(len(tasks), 'problem')} fill fewer shards")
    if int(shard[1]) > 1:
        omissions.cases.clear()
    return tasks[int(shard[1]) - 1 :: int(shard[2])]


def _serving(flags: Mapping[str, Any]) -> Serving | None:
    given: dict[str, Any] = {"attention": True} if flags["attention"] else {}
    if flags["tokens"] is not None:
        given["tokens"] = token_counts(flags["tokens"], "--tokens")
    if flags["tp"] is not None:
        with about("--tp"):
            given["tp"] = Integer(1, 1024).parse(flags["tp"])
    if flags["dtype"] is not None:
        with about("--dtype"):
            given["dtype"] = types(DType.BF16, DType.FP16).parse(flags["dtype"])
    return Serving(**given) if given else None


def _tags(tasks: Sequence[Task], omissions: Omissions) -> Counter[str]:
    every: list[Task | OmittedCase] = [*tasks, *omissions.cases]
    return Counter(tag for case in every for tag in case.tags)


def _list(tasks: Sequence[Task], omissions: Omissions) -> None:
    rows = [
        {
            "bit": str(task.bit),
            "mask": hex(1 << task.bit) if task.bit < 32 else "",
            "in case": str(task.case_bit),
            "problem": task.title,
            "tags": ",".join(task.tags),
        }
        for task in tasks
    ]
    out = Terminal()
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    print_table(out, [Column(t, right=t not in ("problem", "tags")) for t in titles], rows)
    print_warnings(out, ((task, text) for task in tasks if (text := task.problem.warning)))
    if omissions.cases:
        out.paragraph(", ".join(f"{n:,} {tag}" for tag, n in _tags(tasks, omissions).items()))
        print_counts(out, Counter({"to run": len(tasks)}), omissions)
    else:
        out.line(plural(len(tasks), "problem"), "bold")


def _stored(path: Path, err: Terminal) -> dict[str, list[Record]]:
    stored: dict[str, list[Record]] = {}
    if path.exists():
        for record in read_records(path, err.paragraph):
            stored.setdefault(record.key, []).append(record)
    return stored


def _devices(text: str, backend: str | None) -> list[int]:
    if text.strip().lower() == "all":
        from ckprof.backends.cuda import driver

        return list(range(1 if backend == "emulator" else max(1, driver.count_gpus())))
    with about("--devices takes `all` or numbers like 0,1"):
        return list(dict.fromkeys(Integer(0, 1023).axis(text)))
