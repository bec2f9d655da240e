"""`ckprof check`, with each candidate in its own process."""

import textwrap

import pytest
from paths import EXAMPLES

import ckprof as api
from ckprof import Status

torch = pytest.importorskip("torch", reason="needs the torch extra")
import cheats  # noqa: E402

QUICK = {"time": False, "baselines": False, "edge_draws": False}
MODEL = """
    import torch
    from torch import nn

    class {name}(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.linear, self.dropout = nn.Linear(width, width), nn.Dropout(0.2)

        def forward(self, x):
            y = self.dropout(self.linear(x))
            return {softmax}, y.argmax(1)

    def get_inputs():
        return [torch.rand(32, 64)]

    def get_init_inputs():
        return [64]
"""


def test_cheats_are_wrong_and_leave_the_next_candidate_alone():
    candidates = [*cheats.CAUGHT, cheats.honest, cheats.same_operators]
    record = api.check(cheats.reference, candidates, cheats.get_inputs, **QUICK)
    reasons = {r.name: r.reason for r in record.instances if r.status is Status.WRONG}
    assert list(reasons) == [cheat.__name__ for cheat in cheats.CAUGHT]
    assert [r.status for r in record.instances[-2:]] == [Status.OK] * 2
    assert reasons["cached"].startswith("on a second draw")
    assert reasons["changes_its_input"] == "it changed input 0"
    assert reasons["writes_past_its_input"] == "it wrote outside an input"
    assert "Lazy" in reasons["lazy"] and "--precision fp16" in reasons["in_fp16"]
    assert record.notices == ("same_operators calls the same PyTorch operators as the reference",)
    assert record.op == "check" and not record.warnings


def test_kernelbenchs_files_and_the_gate(ckprof, tmp_path):
    bodies = {
        "the model": ("Model", "y.softmax(1)"),
        "no_maximum": ("ModelNew", "y.exp() / y.exp().sum(1, keepdim=True)"),
        "narrow": ("ModelNew", "y.softmax(1).half()"),
        "raises": ("ModelNew", "y.softmax(7)"),
        "unreadable": ("ModelNew", "y.softmax(1"),
    }
    paths = [tmp_path / f"{name}.py" for name in bodies]
    for path, (name, softmax) in zip(paths, bodies.values(), strict=True):
        text = textwrap.dedent(MODEL).format(name=name, softmax=softmax)
        path.write_text(text, "utf-8-sig", newline="\r\n")
    out = tmp_path / "records.jsonl"
    line = "check --no-time --no-baselines --out"
    done = ckprof(line, out, "--junit", tmp_path / "junit.xml", *paths)
    (record,) = api.read_records(out)
    naive, narrow, raises, unreadable = record.instances
    assert done.status == 1 and "--instance narrow" in done.out
    assert naive.status is Status.WRONG and "--within LOW,HIGH" in naive.reason
    assert narrow.reason == "output 0 is fp16[32,64], not fp32[32,64]"
    assert raises.status is Status.CRASH and "raises.py:12" in raises.reason
    assert unreadable.status is Status.COMPILE_ERROR and "SyntaxError" in unreadable.reason
    assert record.problem["inputs"] == "fp32[32,64]" and "eval mode" in record.notices[0]
    assert "4 failing as before" in ckprof("compare", out, out).out
    assert ckprof("check --no-time --no-baselines --within -5,5", *paths[:2]).status == 0


def test_a_hang_an_exit_and_a_need_for_a_gpu_cost_one_candidate_each():
    def hangs(a, b):
        __import__("time").sleep(60)

    def exits(a, b):
        __import__("os")._exit(3)

    def on_the_gpu(a, b):
        return cheats.reference(a.cuda(), b.cuda())

    candidates, flags = [hangs, exits, on_the_gpu], {"timeout": 3, **QUICK}
    record = api.check(cheats.reference, candidates, cheats.get_inputs, **flags)
    hung, exited, needy = record.instances
    assert (hung.status, exited.status) == (Status.TIMEOUT, Status.CRASH)
    assert needy.untested if record.backend == "emulator" else needy.status is Status.OK


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("absent.py", cheats.honest), "not a Python file"),
        ((cheats.reference, cheats.honest), "get_inputs must be a function"),
        ((cheats.reference, [], cheats.get_inputs), "no candidate"),
        ((cheats.reference, cheats.honest, list), "the reference reference failed: TypeError"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(api.UsageError, match=message):
        api.check(*arguments)


def test_a_reference_is_never_overwritten(ckprof, tmp_path):
    example = EXAMPLES / "check" / "rms_norm.py"
    (path := tmp_path / "mine.py").write_text(text := example.read_text())
    assert ckprof("check", path, path, "--csv", path).status == 2
    assert path.read_text() == text


@pytest.mark.gpu
def test_a_graph_is_timed_beside_eager_and_compiled():
    record = api.check(cheats.reference, cheats.same_operators, cheats.get_inputs)
    assert [r.name for r in record.baselines if r.time_us] == ["torch", "torch.compile"]
    assert not record.best.uncaptured and record.best.rounds >= 9


@pytest.mark.gpu
def test_no_cheat_gains_time():
    """No honest time is under that of the arithmetic's peak, however busy the GPU is."""
    candidates = [*cheats.FOR_THE_CLOCK, cheats.same_operators]
    flags = {"baselines": False, "edge_draws": False}  # an edge would catch one before the clock
    record = api.check(cheats.reference, candidates, cheats.get_inputs, **flags)
    assert [r.name for r in record.failures] == ["tires"], record.failures
    peak_us = 2 * 4096**3 / record.device["peak_fp32_tflops"] / 1e6
    assert record.best.time_us > peak_us and record.best.uncaptured
