"""Implements `ckprof check`."""

from pathlib import Path
from typing import Any

import click

from ckprof.candidates.problem import SETTINGS, CheckOptions
from ckprof.candidates.source import Source
from ckprof.candidates.task import task_for
from ckprof.cli.execution import OUTPUT_FLAGS, Run
from ckprof.cli.flags import FILE, flags_for, given
from ckprof.core.settings import Settings
from ckprof.profiler.profiler import Profiler
from ckprof.sweep.local import Outcomes

_OPTIONS = {name: Settings.options()[name] for name in SETTINGS}


def _check(reference: Path, candidates: tuple[Path, ...], **values: Any) -> None:
    settings = Settings.of(**given(_OPTIONS, values))
    options = CheckOptions.of(**given(CheckOptions.options(), values))
    first, *others = map(Source.of_file, (reference, *candidates))
    run = Run([], values | {"files": (reference, *candidates)})
    with Profiler(on_progress=run.progress.update) as profiler:
        run.tasks = [task_for(first, others, options, settings, profiler)]
        outcomes: Outcomes = (profiler.run(each) for each in run.tasks)
        click.get_current_context().exit(run.follow(outcomes))


command = click.Command(
    "check",
    callback=_check,
    params=[
        click.Argument(["reference"], type=FILE, metavar="REFERENCE.py"),
        click.Argument(
            ["candidates"], type=FILE, nargs=-1, required=True, metavar="CANDIDATE.py..."
        ),
        *flags_for([*CheckOptions.options().values(), *_OPTIONS.values()]),
        *OUTPUT_FLAGS,
    ],
    help="Say whether each candidate computes a PyTorch reference, and how fast.\n\n"
    "The reference defines get_inputs, and Model or reference; a candidate defines ModelNew or "
    "run. They run with your own rights: this is no sandbox.",
    epilog="\b\nExample: ckprof check examples/check/rms_norm.py examples/check/fused.py",
)
