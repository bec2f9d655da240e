"""Implements `ckprof run`."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from ckprof.cli.flags import FILE
from ckprof.core.errors import UsageError, about
from ckprof.disk import temporary_file
from ckprof.reports.kernels import print_kernels
from ckprof.reports.terminal import Terminal
from ckprof.store import program
from ckprof.store.record_file import RecordWriter

_STARTUP = Path(__file__).with_name("startup")


@click.command(
    "run",
    context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True},
    epilog="Example: ckprof run --out winners.jsonl train.py --steps 3",
)
@click.option("--out", metavar="FILE.jsonl", type=FILE, help="Append the winners' records.")
@click.option("--results", metavar="FILE.jsonl", type=FILE, help="Use these, and time nothing.")
@click.option("--strict", is_flag=True, help="Raise where a kernel has no record or no check.")
@click.argument(
    "words",
    metavar="SCRIPT.py|-m MODULE [ARGUMENTS]",
    nargs=-1,
    required=True,
    type=click.UNPROCESSED,
)
def command(out: Path | None, results: Path | None, strict: bool, words: Sequence[str]) -> None:
    """Run a Python program unchanged, with ckprof tuning and checking the kernels that it meets.

    The exit status is the program's own.
    """
    if words[0].startswith("--"):
        raise UsageError(f"ckprof run has no option {words[0]}; the program's own follow its name")
    if not words[0].startswith("-") and not Path(words[0]).exists():
        raise UsageError(f"there is no script {words[0]}; give a Python file, or -m MODULE")
    environment, err = dict(os.environ), Terminal(stderr=True)
    if named := results or environment.get(program.RESULTS):
        with about("--results" if results else program.RESULTS):
            program.as_records(named)
        environment[program.RESULTS] = _absolute(Path(named))
    if out:
        with RecordWriter(out.expanduser()):  # which refuses a file of another kind
            pass
    paths = [str(_STARTUP), *filter(None, [environment.get("PYTHONPATH")])]
    with temporary_file(b"") as log:
        run = program.Run(log, _absolute(out) if out else None, strict, sys.prefix)
        environment |= {
            program.RUN: json.dumps(run._asdict()),
            "PYTHONPATH": os.pathsep.join(paths),
        }
        status = _status_of([sys.executable, *words], environment)
        print_kernels(err, list(program.entries(Path(log))))
    raise click.exceptions.Exit(status if status >= 0 else 128 - status)


def _absolute(path: Path) -> str:
    """The program may change its folder."""
    return str(path.expanduser().absolute())


def _status_of(words: Sequence[str], environment: Mapping[str, str]) -> int:
    """Waits for the program. The terminal sends Ctrl-C to it too, and SIGTERM is passed on."""
    with subprocess.Popen(words, env=environment, close_fds=False) as process:
        before = {
            signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
        }
        try:
            return process.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
