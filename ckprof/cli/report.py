"""`ckprof report`."""

import importlib.util
from pathlib import Path

import click

from ckprof.cli.flags import FILE
from ckprof.core.errors import MachineError, UsageError
from ckprof.reports.exports import refuse_to_replace
from ckprof.reports.terminal import Terminal
from ckprof.store.record_file import read_records


@click.command("report", epilog="Example: ckprof report results/h100/gemm.jsonl -o report.html")
@click.argument("files", metavar="FILE.jsonl...", nargs=-1, required=True, type=FILE)
@click.option(
    "--out",
    "-o",
    default="report.html",
    show_default=True,
    metavar="FILE",
    type=FILE,
    help="The page; or, as FILE.svg, its chart of ratios alone.",
)
def command(files: tuple[Path, ...], out: Path) -> None:
    """Draw rooflines, ratios to the baseline, rankings and the effect of each parameter."""
    if importlib.util.find_spec("matplotlib") is None:
        raise MachineError("a report needs matplotlib; pip install 'ckprof[report]'")
    from ckprof.reports import page

    err = Terminal(stderr=True)
    records = [record for path in files for record in read_records(path, err.paragraph)]
    if not records:
        raise UsageError("there is no record to report on; --out writes them")
    refuse_to_replace(out, "page", files)
    text = page.ratio_chart(records) if out.suffix == ".svg" else page.render(records)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(text, "utf-8")
    except OSError as error:
        raise UsageError(f"--out: cannot write {out}: {error.strerror}") from None
    err.line(f"wrote {out}")
