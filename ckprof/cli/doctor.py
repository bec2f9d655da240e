"""`ckprof doctor`."""

import click

from ckprof.core.errors import MachineError
from ckprof.profiler import doctor
from ckprof.reports.terminal import Terminal


@click.command("doctor", epilog="Example: ckprof doctor")
def command() -> None:
    """Check the GPU, driver, NVRTC, vendor libraries and host compiler; say how to mend each."""
    out, findings = Terminal(), list(doctor.examine())
    for part, works, detail in findings:
        out.paragraph(
            f"{'ok' if works else 'missing':8}{part}: {detail}", None if works else "yellow"
        )
    if not doctor.can_run(findings):
        raise MachineError("no kernel can run here: that takes NVRTC, and a GPU or a host compiler")
