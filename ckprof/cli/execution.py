"""Shows and stores each outcome of a problem list as it comes, and gives the exit status."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ckprof.cli.flags import FILE
from ckprof.core.errors import UsageError
from ckprof.core.outcome import Outcome
from ckprof.core.target import Target
from ckprof.core.task import Omissions, Task
from ckprof.disk import refuse_to_replace
from ckprof.profiler.selection import survey
from ckprof.reports import tables
from ckprof.reports.explanation import print_explanation
from ckprof.reports.exports import CsvFile, JunitFile
from ckprof.reports.progress import ProgressLine
from ckprof.reports.ranking import print_record
from ckprof.reports.summary import UNTESTED, print_counts, print_warnings
from ckprof.reports.terminal import Terminal, plural
from ckprof.store.record_file import RecordWriter
from ckprof.sweep.local import Outcomes

OUTPUT_FLAGS = (
    click.Option(["--json"], is_flag=True, help="Records alone on stdout, one a line."),
    click.Option(["--out"], metavar="FILE.jsonl", type=FILE, help="Append the records to a file."),
    click.Option(["--junit"], metavar="FILE", type=FILE, help="Write JUnit XML: a test a problem."),
    click.Option(["--csv"], metavar="FILE", type=FILE, help="Write CSV, with a row an instance."),
    click.Option(["--verbose", "-v"], is_flag=True, help="Say why instances are unsupported."),
)
_FILES: dict[str, Any] = {"out": RecordWriter, "junit": JunitFile, "csv": CsvFile}


class Run:
    def __init__(
        self, tasks: Sequence[Task], flags: Mapping[str, Any], omissions: Omissions | None = None
    ) -> None:
        self._omissions = omissions or Omissions()
        self.tasks = [_with_own_folders(task) for task in tasks] if len(tasks) > 1 else tasks
        self.err = Terminal(stderr=True)
        self.progress = ProgressLine(self.err)
        self._json, self._verbose = flags["json"], flags["verbose"]
        self._paths = {flag: Path(flags[flag]).expanduser() for flag in _FILES if flags[flag]}
        if len({path.resolve() for path in self._paths.values()}) < len(self._paths):
            raise UsageError("--out, --junit and --csv each need a file of their own")
        inputs = [*flags.get("files", ()), *(Path(p) for t in tasks for _, p in t.settings.load)]
        for flag, path in self._paths.items():
            if flag != "out":  # which is only ever added to, and only if it holds records
                refuse_to_replace(path, f"--{flag}", flag, (each.expanduser() for each in inputs))
        self._out = self.err if self._json else Terminal()
        self._table: tables.ProblemTable | None = None
        self._counts: Counter[str] = Counter()
        self._resumed = self._unjudged = self._tested = self._not_shortlisted = 0
        self._troubled: list[Outcome] = []
        self._explained: list[Outcome] = []
        self._warned: list[tuple[Task, str]] = []
        self._notices: dict[str, None] = {}
        self._target: Target | None = None

    def follow(self, outcomes: Outcomes) -> int:
        with ExitStack() as stack:
            files = [stack.enter_context(_FILES[flag](path)) for flag, path in self._paths.items()]
            stack.enter_context(closing(outcomes))
            for number in range(1, len(self.tasks) + 1):
                if len(self.tasks) > 1:
                    self.progress.prefix = f"problem {number}/{len(self.tasks)}: "
                with self.progress.showing():
                    outcome = next(outcomes)
                for file in files:
                    file.add(outcome)
                self._show(outcome)
                if outcome.verdict == "failed" and outcome.task.settings.fail_fast:
                    break
            return self._conclude()

    def _show(self, outcome: Outcome) -> None:
        task, record = outcome.task, outcome.record
        if not self._target and record.backend == "emulator" and task.settings.backend == "auto":
            self.err.paragraph("No NVIDIA GPU found: kernels are emulated, to check but not time.")
        self._target = Target.recorded(record.device)
        is_untested = outcome.verdict == "skipped" and record.untested
        self._counts[UNTESTED if is_untested else outcome.verdict] += 1
        if outcome.resumed:
            self._resumed += 1
        if not all(each.applies_to(record) for each in task.requirements):
            self._unjudged += 1
        for printout in outcome.printouts:
            self._out.line(printout)
        if self._json and record.instances and not outcome.resumed:
            click.echo(record.to_json())
        if len(self.tasks) == 1 and record.instances and not self._json:
            print_record(self._out, record, outcome, verbose=self._verbose)
            return
        self._tested += len(record.tested)
        self._not_shortlisted += record.not_shortlisted
        self._notices |= dict.fromkeys(tables.notices(record))
        self._warned += ((task, warning) for warning in outcome.warnings)
        if outcome.verdict == "skipped" and not is_untested:
            return
        if record.faulty or outcome.unmet or record.untested or not record.tested:
            self._troubled.append(outcome)
        if record.explained and not self._json:
            self._explained.append(outcome)
        if not self._json:
            self._table = self._table or tables.ProblemTable(self._out, self.tasks, record)
            self._table.add(outcome)
            if self._verbose:
                tables.print_unsupported(self._out, record, verbose=True)

    def _conclude(self) -> int:
        out, counts = self._out, self._counts
        if counts["skipped"] == counts.total():
            self._explain_empty_selection()
            return 1
        if self._table:
            out.line()
        for notice in self._notices:
            out.paragraph(notice)
        if self._not_shortlisted:
            out.paragraph(tables.shortlist_notice(self._tested, self._not_shortlisted))
        for outcome in self._troubled:
            label, supported = outcome.task.title, outcome.record.tested or outcome.record.untested
            out.paragraph(label if supported else f"no instance supports {label}", "bold")
            tables.print_failures(out, outcome.record, outcome, verbose=self._verbose)
        for outcome in self._explained:
            out.line()
            out.paragraph(outcome.task.title, "bold")
            print_explanation(out, outcome.record)
        if self._unjudged:
            why = "it is for another GPU, or timing is off"
            out.paragraph(f"a `require` was left out on {plural(self._unjudged, 'problem')}: {why}")
        if self._resumed:
            out.paragraph(f"resumed: {plural(self._resumed, 'problem')} already on record")
        print_warnings(out, self._warned)
        if len(self.tasks) > 1 or self._omissions.cases:
            print_counts(out, counts, self._omissions)
        return 1 if counts["failed"] else 0

    def _explain_empty_selection(self) -> None:
        assert self._target
        most = max(
            sum(not entry.reason for entry in survey(task.op, task.problem, self._target))
            for task in self.tasks
        )
        index = min(task.settings.instance_index for task in self.tasks)
        if index >= most > 0:
            raise UsageError(f"--instance-index {index} is outside the range 0..{most - 1}")
        self.err.paragraph("error: nothing was tested: no supporting instance passes the filters")


def _with_own_folders(task: Task) -> Task:
    folders: dict[str, Any] = {
        flag: str(Path(folder, re.sub(r"[^\w.=-]+", "_", f"{task.bit}-{task.label}")[:120]))
        for flag in ("save", "dump")
        if (folder := getattr(task.settings, flag))
    }
    return replace(task, settings=replace(task.settings, **folders)) if folders else task
