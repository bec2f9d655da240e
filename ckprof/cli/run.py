"""Runs a problem list, shows and stores each record as it comes, and gives the exit status."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import click

from ckprof.core.errors import UsageError
from ckprof.core.record import Record
from ckprof.core.settings import Settings
from ckprof.core.task import Task
from ckprof.profiler.events import Printout, Progress
from ckprof.profiler.profiler import Profiler
from ckprof.profiler.selection import survey
from ckprof.reports import tables
from ckprof.reports.progress import ProgressLine
from ckprof.reports.record_file import RecordWriter
from ckprof.reports.terminal import Terminal, plural

OUTPUT_FLAGS = (
    click.Option(["--json"], is_flag=True, help="Records alone on stdout, one a line."),
    click.Option(["--out"], metavar="FILE.jsonl", help="Append the records to a file."),
    click.Option(["--verbose", "-v"], is_flag=True, help="Say why instances are unsupported."),
)


class Run:
    def __init__(self, tasks: Sequence[Task], flags: Mapping[str, Any]) -> None:
        self._tasks = [_with_own_folders(task) for task in tasks] if len(tasks) > 1 else tasks
        self._json, self._verbose = flags["json"], flags["verbose"]
        self._writer = RecordWriter(Path(flags["out"]).expanduser()) if flags["out"] else None
        self._err = Terminal(stderr=True)
        self._out = self._err if self._json else Terminal()
        self._progress = ProgressLine(self._err)
        self._table: tables.ProblemTable | None = None
        self._printouts: list[str] = []
        self._counts: Counter[str] = Counter()
        self._failed: list[tuple[Task, Record]] = []
        self._notices: dict[str, None] = {}
        self._arch = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()

    def locally(self, settings: Settings) -> None:
        with self._progress.showing():
            profiler = Profiler(settings, self._listen)
        with profiler:
            if profiler.machine.device.emulated and settings.backend == "auto":
                self._err.paragraph(
                    "No NVIDIA GPU found: kernels are emulated, to check but not time them."
                )
            for number, task in enumerate(self._tasks, 1):
                if len(self._tasks) > 1:
                    self._progress.prefix = f"problem {number}/{len(self._tasks)}: "
                with self._progress.showing():
                    record = profiler.profile(task.op, task.problem, task.settings)
                self.add(task, record)
                if record.failures and task.settings.fail_fast:
                    break

    def _listen(self, event: Progress | Printout) -> None:
        if isinstance(event, Progress):
            self._progress.update(event)
        else:
            self._printouts.append(event.text)

    def add(self, task: Task, record: Record) -> None:
        self._arch = record.device["arch"]
        skipped = not record.tested and task.settings.filters_instances
        outcome = (
            "skipped"
            if skipped
            else "passed"
            if record.tested and not record.failures
            else "failed"
        )
        self._counts[outcome] += 1
        while self._printouts:
            self._out.line(self._printouts.pop(0))
        if not record.instances:
            return
        if self._writer:
            self._writer.append(record)
        if self._json:
            click.echo(record.to_json())
        if len(self._tasks) == 1 and not self._json:
            tables.print_ranking(self._out, task, record, verbose=self._verbose)
            return
        self._notices |= dict.fromkeys(tables.baseline_notices(record))
        if outcome == "failed":
            self._failed.append((task, record))
        if not self._json and not skipped:
            self._table = self._table or tables.ProblemTable(self._out, self._tasks, record)
            self._table.add(task, record)
            if self._verbose:
                tables.print_unsupported(self._out, record, verbose=True)

    def conclude(self) -> int:
        out, counts = self._out, self._counts
        if counts["skipped"] == counts.total():
            self._explain_empty_selection()
            return 1
        if self._table:
            out.line()
        for notice in self._notices:
            out.paragraph(notice)
        for task, record in self._failed:
            out.paragraph(
                task.label if record.tested else f"no instance supports {task.label}", "bold"
            )
            tables.print_failures(out, task, record, verbose=self._verbose)
        if len(self._tasks) > 1:
            parts = [
                f"{counts[name]:,} {name}"
                for name in ("passed", "failed", "skipped")
                if counts[name]
            ]
            why = " for lack of a chosen instance" if counts["skipped"] else ""
            out.paragraph(f"{plural(counts.total(), 'problem')}: {', '.join(parts)}{why}", "bold")
        return 1 if counts["failed"] else 0

    def _explain_empty_selection(self) -> None:
        most = max(
            sum(entry.position is not None for entry in survey(task.op, task.problem, self._arch))
            for task in self._tasks
        )
        index = min(task.settings.instance_index for task in self._tasks)
        if index >= most > 0:
            raise UsageError(f"--instance-index {index} is outside the range 0..{most - 1}")
        self._err.paragraph("error: nothing was tested: no supporting instance passes the filters")


def _with_own_folders(task: Task) -> Task:
    name = re.sub(r"[^\w.=-]+", "_", f"{task.bit}-{task.label}")[:120]
    folders: dict[str, Any] = {
        flag: str(Path(folder, name))
        for flag in ("save", "dump")
        if (folder := getattr(task.settings, flag))
    }
    return replace(task, settings=replace(task.settings, **folders)) if folders else task
