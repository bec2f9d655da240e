"""Decides the order and number of timing rounds. It knows no device.

A GPU's clock follows its power draw, so timing candidates one after another favours the first. Here
each round gives every contender one short burst, in shuffled order.
"""

import random
import statistics
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

_LEADER_ROUNDS = 9
_MOST_ROUNDS = 21  # while a leader's noise is past both of these
_QUIET_SHARE, _QUIET_SECONDS = 0.003, 30e-9
_CLEAR_LOSS, _CLEAR_AT_ONCE = 1.04, 1.25  # from the third round on, and after the second


class Timing(NamedTuple):
    seconds: float  # the median
    noise: float  # half the interquartile range over the median
    rounds: int


def race(groups: Mapping[K, str], burst: Callable[[K], float | None], seed: int) -> dict[K, Timing]:
    """Candidates drop out only against their own group. A burst of None withdraws one."""
    samples: dict[K, list[float]] = {key: [] for key in groups}
    contenders, shuffler = list(groups), random.Random(seed)
    for finished in range(1, _MOST_ROUNDS + 1):
        shuffler.shuffle(contenders)
        for key in contenders:
            seconds = burst(key)
            if seconds is None:
                del samples[key]
            else:
                samples[key].append(seconds)
        if finished == 1:
            contenders = list(samples)
            continue
        leaders: dict[str, Timing] = {}
        for key, each in samples.items():
            timing = _summarise(each)
            leaders[groups[key]] = min(timing, leaders.get(groups[key], timing))
        # Even its best burst has to lose. It comes back if the leader's start was only lucky.
        margin = _CLEAR_AT_ONCE if finished == 2 else _CLEAR_LOSS
        contenders = [
            key for key in samples if min(samples[key]) <= margin * leaders[groups[key]].seconds
        ]
        if all(map(_is_settled, leaders.values())):
            break
    return {key: _summarise(seconds) for key, seconds in samples.items()}


def _is_settled(timing: Timing) -> bool:
    is_quiet = timing.noise <= max(_QUIET_SHARE, _QUIET_SECONDS / timing.seconds)
    return is_quiet and timing.rounds >= _LEADER_ROUNDS


def _summarise(seconds: list[float]) -> Timing:
    low, median, high = statistics.quantiles(seconds, method="inclusive")
    return Timing(median, (high - low) / 2 / median, len(seconds))
