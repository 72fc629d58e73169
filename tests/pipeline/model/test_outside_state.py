"""Trials and recomputation don't advance what a layer keeps in a closure, a global or another object."""

import itertools
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.plain import Apply, assert_same, batches, fit, mlp, plain_loop, sgd

CALLS = 0


class Schedule:
    steps = 0

    def advance(self):
        self.steps += 1
        return self.steps


def in_a_global():
    def advance():
        global CALLS
        CALLS += 1
        return CALLS

    globals()["CALLS"] = 0
    return advance


def in_a_closure():
    calls = 0

    def advance():
        nonlocal calls
        calls += 1
        return calls

    return advance


def in_a_list():
    calls = [0]
    return lambda: calls.__setitem__(0, calls[0] + 1) or calls[0]


def in_an_object():
    schedule = Schedule()
    schedule.steps = 0
    return schedule.advance


def in_a_tensor():
    calls = torch.zeros(())
    return lambda: calls.add_(1).item()


def in_a_queue():
    calls = deque()
    return lambda: calls.append(None) or len(calls)


def in_an_iterator():
    calls = itertools.count(1)
    return lambda: next(calls)


def warming_up(counter):
    advance = counter()
    return mlp(Apply(lambda x: x * advance() / 3)), advance


NUMBERS = [in_a_global, in_a_closure, in_a_list, in_an_object, in_an_iterator]


@pytest.mark.parametrize(
    ("counter", "recompute"),
    [*((each, "always") for each in NUMBERS), *((each, "never") for each in (*NUMBERS, in_a_tensor, in_a_queue))],
)
def test_a_counter_counts_the_steps(counter, recompute):
    reference, _ = warming_up(counter)
    plain_loop(reference, batches(), F.cross_entropy, sgd(reference))
    model, advance = warming_up(counter)
    fit(model, batches(), optimizer=sgd(model), stages=2, recompute=recompute)
    assert advance() == 4
    assert_same(model, reference)


def test_a_number_that_only_another_thread_changes_is_left_alone():
    settings, counts, pool = {"scale": 2.0, "seen": 0}, [], ThreadPoolExecutor(1)
    elsewhere = partial(pool.submit, lambda: counts.append(settings.update(seen=settings["seen"] + 1)))
    model = mlp(Apply(lambda x: elsewhere().result() or x * settings["scale"]))
    fit(model, batches(), stages=2, chunks=2)
    assert settings["seen"] == len(counts) > 6
