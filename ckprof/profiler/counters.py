"""Reads hardware counters with Nsight Compute, which watches one launch in a process of its own."""

import csv
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ckprof.child import kill_tree
from ckprof.core.errors import Unsupported
from ckprof.core.op import Op
from ckprof.core.pickling import dumps
from ckprof.core.problem import Problem
from ckprof.core.record import Record
from ckprof.core.settings import Settings
from ckprof.profiler.subject import Subject

_OF_PEAK = "pct_of_peak_sustained_elapsed"
# Those of several kernels are added up.
_TOTALS = {
    "counted_ns": "gpu__time_duration.sum",
    "dram_bytes": "dram__bytes.sum",
    "sectors_loaded": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "sectors_stored": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    "wavefronts_loaded": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
    "wavefronts_stored": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_st.sum",
}
# Those of several kernels are averaged over their durations.
_MEANS = {
    "dram_percent": f"gpu__dram_throughput.avg.{_OF_PEAK}",
    "l2_percent": f"lts__throughput.avg.{_OF_PEAK}",
    "l1_percent": f"l1tex__throughput.avg.{_OF_PEAK}",
    "tensor_percent": f"sm__pipe_tensor_cycles_active.avg.{_OF_PEAK}",
    "fp64_percent": f"sm__pipe_fp64_cycles_active.avg.{_OF_PEAK}",
    "issue_percent": f"sm__issue_active.avg.{_OF_PEAK}",
    "atomic_percent": f"lts__d_atomic_input_cycles_active.max.{_OF_PEAK}",
    "l2_hit_percent": "lts__t_sector_hit_rate.pct",
    "active_warps_percent": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "active_lanes": "smsp__thread_inst_executed_per_inst_executed.ratio",
}
_PATIENCE = 5  # times --timeout, as a kernel runs once for each pass
_HOW_TO_BE_ALLOWED = (
    "the driver refuses them to this user; run as root, or load the nvidia module with "
    "NVreg_RestrictProfilingToAdminUsers=0; a container also needs --cap-add=SYS_ADMIN"
)


class Counted(NamedTuple):
    """Holds the counters of one kernel's launch."""

    symbol: str
    values: Mapping[str, float]  # by the names of `metrics`
    instructions: Sequence[Mapping[str, str]]  # the rows of the source page, if it was asked for


def with_counters(op: Op[Any], problem: Problem, settings: Settings, record: Record) -> Record:
    """Adds the counters to the metrics of the best instance and of each baseline."""
    leader = record.best or next((result for result in record.instances if result.is_ok), None)
    for result in filter(None, [leader, *(each for each in record.baselines if each.is_ok)]):
        try:
            if record.backend == "emulator":
                raise Unsupported("they need a GPU")
            found = merged(count(Subject.of(op, result, problem, settings)))
        except Unsupported as error:
            return replace(record, notices=(*record.notices, f"no hardware counters: {error}"))
        record = record.with_result(result, metrics={**result.metrics, **found})
    return record


def count(subject: Subject, *, by_instruction: bool = False) -> list[Counted]:
    """Returns the counters of each kernel that it launches, or raises Unsupported."""
    ncu = program()
    with tempfile.TemporaryDirectory() as folder:
        request, report = Path(folder, "subject.pickle"), Path(folder, "report.ncu-rep")
        request.write_bytes(dumps(subject))
        command = [ncu, "--profile-from-start", "off", "--clock-control", "none"]
        command += ["--cache-control", "all" if subject.settings.cache == "cold" else "none"]
        command += ["--export", str(report), "--metrics", ",".join((_TOTALS | _MEANS).values())]
        command += ["--section", "SourceCounters"] if by_instruction else []
        command += [sys.executable, "-P", "-m", __name__, str(request)]
        _output(command, _PATIENCE * subject.settings.timeout)
        if not report.exists():  # it launched no kernel, as the driver's copy does
            return []
        return read_report(ncu, report, by_instruction=by_instruction)


def read_report(ncu: str, report: Path, *, by_instruction: bool) -> list[Counted]:
    command = [ncu, "--import", str(report), "--csv", "--print-kernel-base", "mangled"]
    raw = _output([*command, "--page", "raw", "--print-units", "base"], None)
    _, *launches = csv.DictReader(raw[raw.find('"ID"') :].splitlines())  # the first has units
    source = [*command, "--page", "source", "--print-source", "sass"]
    pages = re.split(r'(?m)^"Kernel Name".*\n', _output(source, None)) if by_instruction else []
    listings = [list(csv.DictReader(page.splitlines())) for page in pages[1:]]
    if len(listings) != len(launches):
        listings = [[] for _ in launches]
    return [
        Counted(row["Kernel Name"], _values(row), listing)
        for row, listing in zip(launches, listings, strict=True)
    ]


def number(text: str | None) -> float | None:
    """Reads a cell of Nsight Compute's tables, which is "n/a" for a counter that a GPU lacks."""
    digits = (text or "").replace(",", "")
    return float(digits) if re.fullmatch(r"\d+(\.\d*)?", digits) else None


def _values(row: Mapping[str, str]) -> dict[str, float]:
    cells = {name: number(row.get(metric)) for name, metric in (_TOTALS | _MEANS).items()}
    return {name: value for name, value in cells.items() if value is not None}


def merged(kernels: Sequence[Counted]) -> dict[str, float]:
    """Returns the counters of several kernels as those of one."""
    durations = [kernel.values.get("counted_ns") or 1 for kernel in kernels]
    found: dict[str, float] = {}
    for kernel, duration in zip(kernels, durations, strict=True):
        for name, value in kernel.values.items():
            weight = 1 if name in _TOTALS else duration / sum(durations)
            found[name] = found.get(name, 0) + weight * value
    return {name: round(x) if name in _TOTALS else round(x, 1) for name, x in found.items()}


def program() -> str:
    if found := shutil.which("ncu") or shutil.which("ncu", path="/usr/local/cuda/bin"):
        return found
    raise Unsupported("ncu is not on the PATH; it comes with NVIDIA's Nsight Compute")


def _output(command: Sequence[str], seconds: float | None) -> str:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "LC_NUMERIC": "C"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, env=environment) as ncu:
        try:
            text, log = (each.decode(errors="replace") for each in ncu.communicate(timeout=seconds))
        except subprocess.TimeoutExpired:
            raise Unsupported(f"ncu was still running after {seconds:g} s; see --timeout") from None
        finally:
            if ncu.poll() is None:
                kill_tree(ncu)  # or the process that it watches would keep the GPU
    if "ERR_NVGPUCTRPERM" in text + log:
        raise Unsupported(_HOW_TO_BE_ALLOWED)
    if ncu.returncode:
        causes = [*log.splitlines()[-1:], *re.findall(r"==ERROR== (.*)", text), "it gave no reason"]
        raise Unsupported(f"ncu failed: {causes[0]}")
    return text


def _launch_once(subject: Subject) -> None:
    """Runs under ncu. The first call may compile or allocate, so only the second is watched."""
    from cuda.bindings import driver

    from ckprof.backends.cuda.backend import Cuda

    backend = Cuda(subject.settings.device, subject.settings.arch, line_info=True)
    backend.attach_thread()
    run = subject.readied(backend, *subject.planned(backend))
    run()
    backend.synchronize()
    driver.cuProfilerStart()
    run()
    backend.synchronize()
    driver.cuProfilerStop()


if __name__ == "__main__":
    _launch_once(pickle.loads(Path(sys.argv[1]).read_bytes()))
