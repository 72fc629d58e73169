"""The statistics, on times from a seeded generator."""

import math
import random
from types import SimpleNamespace

import pytest

from dlnb.profiler.report import tuning_report
from dlnb.profiler.tuning import contest


def outcomes(speedup, noise, count=400):
    rng = random.Random(0)

    def timed(seconds):
        # The machine drifts, the second turn of a pair is quicker, and now and then something stalls.
        def turn(number):
            turns.append(None)
            stall = 2 if rng.random() < 0.03 else 1
            return (
                seconds
                * (1 + 0.05 * number)
                * (0.97 if len(turns) % 2 == 0 else 1)
                * rng.lognormvariate(0, noise)
                * stall
            )

        return turn

    turns = []
    return [contest.compare(timed(speedup), timed(1), math.inf) for _ in range(count)]


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.3])
def test_noise_alone_is_almost_never_a_gain(noise):
    assert sum(each.is_gain for each in outcomes(1, noise)) <= 6


def test_a_real_gain_is_found_and_lies_in_its_interval():
    found = outcomes(1.5, 0.05)
    assert sum(each.is_gain for each in found) > 380 and sum(each.low < 1.5 < each.high for each in found) > 380


def test_without_time_there_is_no_answer():
    assert contest.compare(lambda _: 2, lambda _: 1, 0) is None


@pytest.mark.parametrize(("interval", "verdict"), [((0.97, 1.04), "Nothing that was tried"), ((0.6, 1.9), "too noisy")])
def test_nothing_helps_is_said_only_if_a_gain_would_have_shown(interval, verdict):
    trial = {"change": "2 threads", "speedup": 1, "interval": interval, "helps": False, "same_result": True, "note": ""}
    history = SimpleNamespace(facts={"tuning": {"trials": [trial], "best": [], "trying": ""}})
    assert verdict in list(tuning_report.pieces(history))[-1]
