import copy
import dataclasses
import gc
import itertools
import json
import math
import random
import re
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dlnb
from dlnb.pipeline.planning import costs
from dlnb.pipeline.plans.partition import partition
from dlnb.pipeline.plans.plan import ranges
from dlnb.pipeline.runtime import timeline
from tests.support import fake_devices, zoo
from tests.support.plain import Apply, Log, assert_same, assert_trains_like_the_plain_loop, batches, fit, mlp, sgd


def plan(model, data, **options):
    return dlnb.plan(model, data, **{"loss": "cross_entropy", "devices": "cpu", **options})


@pytest.fixture
def taking(monkeypatch):
    """Makes layers that take so many seconds for each row, on a clock that nothing else moves."""

    class Clock:
        ticks = Log()
        perf_counter = classmethod(lambda cls: float(sum(cls.ticks)))
        thread_time = staticmethod(lambda: 0.0)

    monkeypatch.setattr(costs, "time", Clock)
    monkeypatch.setattr(timeline, "time", Clock)
    return lambda each: Apply(lambda x: (Clock.ticks.append(each * len(x)), x)[1])


def deep():
    return nn.Sequential(*mlp(outputs=32), *(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(12))).double()


@given(weights=st.lists(st.integers(0, 50), min_size=1, max_size=9), data=st.data())
def test_no_other_cuts_have_a_lighter_heaviest_stage(weights, data):
    parts = data.draw(st.integers(1, len(weights)))
    sizes = partition(weights, parts)
    assert (len(sizes), sum(sizes), min(sizes) > 0) == (parts, len(weights), True)
    every = itertools.combinations(range(1, len(weights)), parts - 1)
    lightest = min(max(sum(weights[a:b]) for a, b in itertools.pairwise([0, *cuts, None])) for cuts in every)
    assert max(sum(weights[part]) for part in ranges(sizes)) == lightest


@pytest.mark.parametrize(("seconds", "balance"), [([4, 1, 1, 1, 1], (3, 7)), ([1, 1, 1, 1, 4], (6, 4))])
def test_auto_balances_by_measured_time_and_predicts_the_step(taking, seconds, balance):
    found = plan(mlp(*map(taking, seconds)), batches(32), stages=2, schedule="gpipe")
    assert (found.balance, found.chunks) == (balance, 16)
    assert found.forecast.seconds == pytest.approx(4 * 2 * (16 + 1), rel=0.01)
    assert found.forecast.idle == pytest.approx(1 / 17, abs=0.01)


def test_planning_calls_no_loss_of_the_users():
    model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.5))
    before, calls = copy.deepcopy(model), Log()
    assert plan(model, batches(), stages=2, loss=lambda *pair: calls.append(pair)).forecast.seconds > 0
    assert calls == []
    assert_same(model, before, 0)


@pytest.mark.parametrize("options", [{}, {"memory": "1GB"}, {"stages": 1, "chunks": 1}])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: Apply(model)], ids=["sequential", "other"])
def test_on_one_device_auto_is_the_plain_loop_and_calls_the_users_code_once_a_batch(options, wrap):
    calls = Log()

    def loss(output, target):
        calls.append("loss")
        return nn.functional.cross_entropy(output, target)

    model = wrap(mlp(nn.Dropout(), Apply(lambda x: (calls.append(len(x)), x * random.random())[1])))
    if isinstance(model, Apply):
        model.function[2].p = 0  # Beside Python's generator, in one unit, dropout would need a second pass.
    found = fit(model, batches(11, 7, 30), loss=loss, **options).plan
    assert (found.stages, found.chunks, found.recompute) == (1, 1, "never")
    assert calls == [11, "loss", 7, "loss", 30, "loss"]


def test_a_plan_on_a_cpu_says_why_it_has_one_stage(taking):
    found = plan(mlp(taking(1), taking(1)), batches(32))
    assert (found.stages, found.chunks, found.recompute) == (1, 1, "never")
    assert "One stage: on a CPU" in found.notes[0].text


def test_less_memory_gets_recomputation_then_chunks_and_the_same_result(taking):
    sizes = ("1GB", "3MB", "1MB")
    ample, less, least = (assert_trains_like_the_plain_loop(deep(), batches(512), memory=size).plan for size in sizes)
    assert (ample.chunks, ample.recompute, less.chunks, less.recompute) == (1, "never", 1, "always")
    assert len(less.segments[0]) > 1 and least.chunks > 1 and sum(least.forecast.memory) <= 10**6


def test_only_as_many_layers_are_recomputed_as_the_memory_requires():
    model, data = zoo.Writer(), zoo.texts([(16, 32)])
    whole = sum(plan(model, data, loss=None, chunks=1).forecast.memory)
    near, far = (plan(model, data, loss=None, chunks=1, memory=int(share * whole)) for share in (1, 0.6))
    assert near.recompute == far.recompute == "always"
    assert 0 < sum(near.segments[0]) < sum(far.segments[0])


def test_if_nothing_fits_it_says_how_much_would():
    with pytest.raises(ValueError, match="No plan fits: `memory` is 100 kB") as refusal:
        plan(deep(), batches(64), memory="100kB")
    enough = re.search(r"needs ([\d.]+ \w+)", str(refusal.value))[1]
    assert_trains_like_the_plain_loop(deep(), batches(64), memory=enough)
    assert plan(deep(), batches(64), memory="200kB", devices=["cpu"] * 4).stages == 4


def test_the_default_budget_is_what_is_free(monkeypatch):
    monkeypatch.setattr("dlnb.machine.memory.free_memory", lambda: 100_000)
    assert fit(mlp(), batches(1000, 1000), stages=2).plan.chunks > 1
    with pytest.raises(ValueError, match="No plan fits: .* is free"):
        plan(deep(), batches())


def test_it_never_keeps_the_activations_of_more_rows_than_fit():
    seen = Log()
    found = plan(mlp(Apply(lambda x: (seen.append(len(x) * x.requires_grad), x)[1])), batches(4096), memory="60kB")
    assert found.chunks >= 32 and max(seen) <= 128


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
@pytest.mark.parametrize("recompute", ["never", "except_last", "always"])
def test_the_predicted_memory_is_enough_for_each_device_and_not_far_more(schedule, recompute, monkeypatch):
    fake_devices.install(monkeypatch)
    names = ["cpu:0", "cpu:1"]
    fake_devices.capacity.update(dict.fromkeys(names, math.inf))

    def data():
        yield from batches(512)
        fake_devices.peak.clear()  # The trials have other needs.
        yield from batches(512)

    options = {"balance": [6, 4, 3, 4], "chunks": 4, "schedule": schedule, "recompute": recompute, "devices": names}
    found = fit(deep(), data(), **options).plan
    for name in names:
        predicted = sum(
            size for size, device in zip(found.forecast.memory, found.devices, strict=True) if device == name
        )
        assert (
            fake_devices.peak[name] <= predicted <= (5 if schedule == "zero-bubble" else 2.5) * fake_devices.peak[name]
        )


def test_planning_changes_no_state():
    model, last = mlp(nn.BatchNorm1d(8), nn.Dropout(0.5)).eval(), dlnb.last_run()
    optimizer, own = sgd(model), torch.Generator()
    model[0].weight.grad = torch.ones(8, 6).double()
    before = copy.deepcopy(model), torch.get_rng_state(), own.get_state(), random.getstate()
    for generator in (None, own):
        data = DataLoader(TensorDataset(*batches(30)[0]), 10, shuffle=True, generator=generator)
        plan(model, data, optimizer=optimizer, lr_scheduler=torch.optim.lr_scheduler.LinearLR, stages=2, check=True)
    assert_same(model, before[0], 0)
    assert_same([torch.get_rng_state(), own.get_state()], before[1:3], 0)
    assert (random.getstate(), optimizer.state_dict(), dlnb.last_run()) == (before[3], sgd(model).state_dict(), last)
    assert model[0].weight.grad.sum() == 48 and not any(module.training for module in model.modules())


@pytest.mark.parametrize("one_shot", [iter, lambda data: (batch for batch in data)])
def test_planning_loses_no_batch_of_a_generator(one_shot):
    data = one_shot(batches())
    plan(mlp(), data), plan(mlp(), data, stages=2)
    assert fit(mlp(), data, chunks=1).losses == fit(mlp(), batches(), chunks=1).losses


def test_planning_takes_less_than_two_steps_and_is_remembered_while_model_and_shapes_stay():
    rows = Log()
    model, data = mlp(), batches(256)
    # If the measured times favour chunks, those are compared in forward passes, which are a third of a step.
    model[3].register_forward_hook(lambda _, __, output: rows.append(len(output) / (1 if output.requires_grad else 3)))
    first = plan(model, data, stages=2)
    assert 0 < sum(rows) < 2 * 256
    rows.clear()
    assert plan(model, batches(256, seed=9), stages=2) == first
    assert fit(model, data, stages=2).plan == first and sum(rows) == 256
    for change in (lambda: data.insert(0, *batches(200)), lambda: model.append(nn.Tanh())):
        rows.clear(), change(), plan(model, data, stages=2)
        assert rows


@pytest.mark.slow
def test_what_is_remembered_does_not_keep_the_model_alive():
    model = zoo.Writer()
    plan(model, zoo.texts(), loss=None, stages=2)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def test_a_plan_is_plain_data_with_a_display():
    found = plan(mlp(), batches(), stages=2, chunks=2, schedule="gpipe")
    assert json.loads(json.dumps(dataclasses.asdict(found)))["balance"] == list(found.balance)
    assert repr(found).startswith("<Plan 2 stages · 2 chunks · gpipe · recompute never, balance [")
    assert all(word in found._repr_mimebundle_()["text/html"] for word in ("a step", "idle", "predicted memory"))
    assert "predicted timeline" in found.plot().axes[0].get_title("left")
    with pytest.raises(TypeError, match="Did you mean stages"):
        plan(mlp(), batches(), stage=2)
