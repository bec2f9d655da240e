"""Stored winners are used with no worker and no clock, and never unchecked once they are stale."""

import json
from dataclasses import replace

import pytest

import ckprof

triton = pytest.importorskip("triton", reason="needs the triton extra")
torch = pytest.importorskip("torch", reason="needs PyTorch")
import triton_kernels as kernels  # noqa: E402
from launches import DEVICE, blocks, doubled, faults  # noqa: E402

from ckprof.core.space import name_of  # noqa: E402
from ckprof.store import program  # noqa: E402
from ckprof.triton import autotune, install, tuning  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*(dropped|unchecked|no record)")
SIZES = 32, 64, 128


def won_by(record, block):
    """Returns the record as a GPU would have it if that block were the fastest."""
    timed = (
        replace(x, time_us=1.0 if x.params["BLOCK"] == block else 2.0) for x in record.instances
    )
    return replace(record, instances=tuple(timed))


@pytest.fixture(scope="module")
def stored():
    kernel = autotune(blocks(*SIZES), ["n"])(kernels.double)
    assert doubled(kernel, 100) and doubled(kernel, 1000)
    return [won_by(record, block) for record, block in zip(kernel.records, (64, 128), strict=True)]


@pytest.fixture
def checks(monkeypatch):
    """Lists the settings of each job that a worker is given."""
    jobs, tune = [], tuning.tune
    monkeypatch.setattr(tuning, "tune", lambda *given: jobs.append(given[-1]) or tune(*given))
    return jobs


@pytest.fixture
def installed(monkeypatch):
    for name in "run", "_bench":  # so that they are put back
        monkeypatch.setattr(triton.runtime.Autotuner, name, getattr(triton.runtime.Autotuner, name))
    return install


def test_a_stored_key_needs_no_worker_and_a_new_one_takes_the_nearest(stored, checks):
    kernel = autotune(blocks(*SIZES), ["n"], results=stored)(kernels.double)
    for n, block, jobs in (100, 64, 0), (1000, 128, 0), (400, 128, 1), (200, 64, 2):
        assert doubled(kernel, n) and kernel.best_config.kwargs["BLOCK"] == block
        assert len(checks) == jobs
    assert not any(settings.time for settings in checks)


def test_a_winner_that_has_changed_has_to_pass_again(stored, checks):
    configs = faults(0, 1, 0)
    names = [name_of(each.all_kwargs()) for each in configs]
    renamed = (replace(x, name=name) for x, name in zip(stored[0].instances, names, strict=True))
    record = replace(stored[0], instances=tuple(renamed))
    kernel = autotune(configs, ["n"], results=[record])(kernels.double)
    with pytest.warns(UserWarning, match="dropped BLOCK=64"):
        assert doubled(kernel, 100)
    assert [settings.time for settings in checks] == [False]


def test_a_kernel_with_no_record_is_checked_and_listed(monkeypatch, tmp_path, checks):
    (tmp_path / "none.jsonl").touch()
    monkeypatch.setenv("CKPROF_RESULTS", str(tmp_path / "none.jsonl"))
    with pytest.raises(ckprof.CkprofError, match="no record"):
        doubled(autotune(blocks(*SIZES), ["n"], strict=True)(kernels.double))
    kernel = autotune(faults(1, 0, 0), ["n"])(kernels.double)
    with pytest.warns(UserWarning, match="no record|dropped"):
        assert doubled(kernel) and kernel.best_config.kwargs["BLOCK"] == 64
    assert not checks[0].time


def test_install_covers_existing_kernels_and_subclasses(installed):
    class WithItsOwnRun(triton.runtime.Autotuner):
        def run(self, *ordered, **named):
            self.nargs = dict(zip(self.arg_names, ordered, strict=False))
            self.times = [self._bench(*ordered, config=x, **named)[0] for x in self.configs]

    existing = triton.autotune(faults(1, 0, 0), ["n"])(kernels.double)
    own = WithItsOwnRun(kernels.double, kernels.double.arg_names, faults(1, 0, 0), ["n"], [], [])
    installed()
    with pytest.warns(UserWarning, match="dropped BLOCK=32"):
        assert doubled(existing) and existing.best_config.kwargs["FAULT"] == 0
    with pytest.warns(UserWarning, match="dropped BLOCK=32"):
        doubled(own)
    assert own.times[0] == float("inf") and min(own.times) == 0


def test_what_cannot_be_judged_is_left_to_triton(installed, monkeypatch, tmp_path, checks):
    out, log = tmp_path / "out.jsonl", tmp_path / "log"
    log.touch()
    run = program.Run(str(log), str(out), False, "")
    monkeypatch.setenv("CKPROF_RUN", json.dumps(run._asdict()))
    kernel = triton.autotune(faults(0, kernels.OFF.value), ["n"])(kernels.double)
    installed()
    with pytest.warns(UserWarning, match="unchecked"):
        doubled(kernel)
    (record,), (entry,) = ckprof.read_records(out), program.entries(log)
    assert record.verified == "none" and entry.fate == "left alone" and "reference=" in entry.why
    assert ("time_us" in record.instances[0].metrics) == (DEVICE == "cuda")
    chosen = kernel.best_config
    installed(results=out)
    with pytest.warns(UserWarning, match="with its stored choice"):
        doubled(kernel)
    assert kernel.best_config is chosen and len(checks) == 1
    installed(results=out, strict=True)
    with pytest.raises(ckprof.CkprofError, match="unchecked"):
        doubled(kernel)


@pytest.mark.parametrize(
    ("other", "gap"),
    [({"n": 7, "t": "a"}, 0), ({"n": 22, "t": "a"}, 1.0986), ({"n": 7, "t": "b"}, float("inf"))],
)
def test_nearness_is_the_ratio_of_integers(other, gap):
    assert program.remoteness({"n": 7, "t": "a"}, other) == pytest.approx(gap, abs=1e-4)
