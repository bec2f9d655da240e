"""A layer is replaced only where a rival was timed, and lost."""

from dataclasses import replace

import pytest
from stored import FORMAT_1

import ckprof
from ckprof.deploy.tuner import Winner

pytest.importorskip("torch", reason="needs the torch extra")
from ckprof.torch.choice import Contest, Layer


@pytest.mark.parametrize(("rivals_time", "beats"), [(None, False), (0.5, False), (2, True)])
def test_a_rival_that_missed_the_bound_counts_by_its_time(rivals_time, beats):
    record = ckprof.read_records(FORMAT_1)[0]
    metrics = {"time_us": rivals_time * record.best.time_us} if rivals_time else {}
    rival = record.baselines[0].failing(ckprof.Status.WRONG, "its split-k rounds to 16 bits")
    rival = replace(rival, name="torch", metrics=metrics)
    record = replace(record, instances=(record.best,), baselines=(rival,))
    winner = Winner.of(ckprof.ops.find(record.op), record, record.best)
    contest = Contest.of(winner, Layer(record.op, winner.problem, "m", None, 0))
    assert contest.beats(contest.compiled) == beats
    packed = winner.problem.make(k=128, weights="int4", packing="int4pack")
    contest = Contest.of(replace(winner, problem=packed), Layer(record.op, packed, "m", None, 0))
    assert not contest.beats(contest.compiled), "PyTorch may have changed its packing"
