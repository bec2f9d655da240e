"""`ckprof explain` as a command, and what it leaves in records."""

import json

import pytest
from paths import EXAMPLES

import ckprof as api

STEPS = EXAMPLES / "steps.py"
QUICK = "--no-edge-draws", "--no-baselines"


def kinds(result):
    return [finding["kind"] for finding in result["findings"]]


def test_each_step_of_the_manual_removes_one_finding(ckprof):
    found = {}
    for step, other in (1, 2), (3, 4):
        line = f"--instance STEP={step} --against STEP={other} --json"
        done = ckprof("explain", STEPS, *line.split(), *QUICK)
        assert done.status == 0
        found |= {each["name"]: kinds(each) for each in done.records[0]["instances"]}
    assert found["STEP=1"] == ["uncoalesced", "fp64"] and found["STEP=2"] == ["uncoalesced"]
    assert found["STEP=3"] == ["bank-conflicts"] and found["STEP=4"] == []


def test_findings_are_stored_shown_and_reported(ckprof, tmp_path):
    out, table = tmp_path / "records.jsonl", tmp_path / "table.csv"
    line = "--instance-index 3 --against STEP=3 --out"
    done = ckprof("explain", STEPS, *QUICK, *line.split(), out, "--csv", table)
    assert "STEP=4 avoids what slows STEP=3: bank-conflicts" in done.out
    assert "fewer shared wavefronts than STEP=3" in done.out and "fewer global" not in done.out
    assert "STEP 4 3" in " ".join(done.out.split())
    assert "bank-conflicts at steps.cu:21" in done.out and "STEP=4 is bound by memory" in done.out
    assert done.out.partition("STEP=4 is bound")[2] in ckprof("show", out).out
    assert "emulated_wavefronts_loaded" in table.read_text()
    (record,) = api.read_records(out)
    assert record.explained == ("STEP=4", "STEP=3")
    assert record.result("STEP=3").findings[0]["line"] == 21
    stored = json.loads(out.read_text())
    stored["instances"][1]["findings"][0]["text"] = "<script>\x1b[2J"
    out.write_text(json.dumps(stored))
    assert "\x1b" not in ckprof("show", out).out
    pytest.importorskip("matplotlib", reason="needs the report extra")
    assert ckprof("report", out, "-o", page := tmp_path / "page.html").status == 0
    assert "bank-conflicts at steps.cu:21: &lt;script&gt;" in page.read_text()


@pytest.mark.parametrize("factor", [1.1, 2])
def test_a_time_that_no_finding_accounts_for_is_pointed_out(ckprof, tmp_path, factor):
    (stored,) = ckprof("explain", STEPS, *QUICK, "--instance", "STEP=4", "--json").records
    (result,) = stored["instances"]
    result["time_us"] = factor * result["metrics"]["least_us"]
    (tmp_path / "timed.jsonl").write_text(json.dumps(stored))
    assert ("No finding accounts" in ckprof("show", tmp_path / "timed.jsonl").out) == (factor == 2)


def test_an_unknown_rival_is_refused_and_an_absent_one_is_noted(ckprof):
    done = ckprof("explain gemm --m 64 --against cublas")
    assert done.status == 2 and "cublaslt" in done.err
    line = "explain gemm --m 64 --n 64 --k 64 --backend emulator --sample 1 --against cublaslt"
    done = ckprof(line, "--no-edge-draws")
    assert done.status == 0 and "cublaslt is left out" in done.out
    assert "is bound by launch cost" in done.out


def test_a_rival_that_was_not_looked_at_is_not_said_to_avoid_anything(ckprof):
    line = "--instance STEP=2 --against copy --backend emulator --no-edge-draws"
    done = ckprof("explain", STEPS, *line.split())
    assert "uncoalesced" in done.out and "avoids" not in done.out


def test_a_wrong_instance_fails_and_is_not_explained():
    record = api.explain(EXAMPLES / "axpy.py", instance_index=0, n=1000, edge_draws=False)
    assert record.explained == (record.instances[0].name,)
    wrong = api.Tunable(
        EXAMPLES / "steps.cu",
        params={"STEP": [1]},
        arguments={"y": api.Out("fp32", (32, 32)), "x": api.In("fp32", (32, 32)), "n": 32},
        block=(32, 8),
        grid=1,
        reference=lambda x: x,
    )
    record = api.explain(wrong)
    assert record.failures and not record.explained


def test_a_triton_kernel_is_explained_from_its_code_and_grid():
    pytest.importorskip("triton", reason="needs the triton extra")
    record = api.explain(EXAMPLES / "triton_softmax.py", sample=1, edge_draws=False, time=False)
    result = record.result(record.explained[0])
    assert "small-grid" in [finding["kind"] for finding in result.findings]
    assert "compiler" in result.metrics["evidence"] and result.metrics["blocks"] == 16


def test_a_host_launchers_kernels_are_disassembled():
    flags = {"instance_index": 0, "edge_draws": False, "baselines": False, "allow_untested": True}
    record = api.explain(EXAMPLES / "softmax.py", **flags)
    assert "compiler" in record.instances[0].metrics["evidence"]


@pytest.mark.gpu
def test_a_host_launcher_has_the_figures_of_its_graph(profile):
    from ckprof.tunable.files import load

    (result,) = profile(load(EXAMPLES / "softmax.py"), instance_index=7, time=True).instances
    assert result.registers and result.occupancy and result.waves > 1


@pytest.mark.gpu
def test_cublaslts_kernel_is_named():
    pytest.importorskip("nvmath", reason="needs the vendor extra")
    record = api.explain("gemm", m=575, n=6144, k=4096, sample=1, against="cublaslt")
    rival = record.baseline("cublaslt")
    assert rival.metrics["kernel"] and rival.metrics["blocks"] and rival.registers
