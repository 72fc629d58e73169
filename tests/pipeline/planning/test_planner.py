import copy
import dataclasses
import gc
import itertools
import json
import math
import random
import re
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dlnb
from dlnb.pipeline.engines import dry_run
from dlnb.pipeline.planning import costs
from dlnb.pipeline.plans.partition import partition
from dlnb.pipeline.plans.plan import ranges
from tests.support import zoo
from tests.support.plain import Apply, assert_same, assert_trains_like_the_plain_loop, batches, fit, mlp, sgd


def plan(model, data, **options):
    return dlnb.plan(model, data, **{"loss": "cross_entropy", "devices": "cpu", **options})


@pytest.fixture
def taking(monkeypatch):
    """Makes layers that take so many seconds for each row, on a clock that nothing else moves."""

    class Clock:
        now = 0.0
        perf_counter = classmethod(lambda cls: cls.now)
        thread_time = staticmethod(lambda: 0.0)

    monkeypatch.setattr(costs, "time", Clock)
    monkeypatch.setattr(dry_run, "_TOO_SHORT", math.inf)  # Stages can't run side by side on this clock.
    return lambda each: Apply(lambda x: (setattr(Clock, "now", Clock.now + each * len(x)), x)[1])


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


def test_a_dry_run_corrects_the_prediction_and_calls_no_loss_of_the_users(monkeypatch):
    monkeypatch.setattr(dry_run, "_TOO_SHORT", 0)
    monkeypatch.setattr(dry_run, "time", SimpleNamespace(perf_counter=itertools.count(0, 1.5).__next__))
    model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.5))
    before = copy.deepcopy(model)
    forecast = plan(model, batches(), stages=2, loss=lambda *_: 1 / 0).forecast
    assert max(span.end for span in forecast.spans) == pytest.approx(1.5) and forecast.seconds > 1.5
    assert_same(model, before, 0)


def test_on_a_cpu_one_stage_stands_unless_two_are_clearly_quicker(taking, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    found = plan(mlp(taking(1)), batches(32))
    assert (found.stages, found.chunks, found.recompute) == (1, 1, "never")
    assert "One stage: on a CPU" in found.notes[0].text
    assert plan(mlp(taking(1), taking(1)), batches(32)).stages == 2


def test_less_memory_gets_more_chunks_then_recomputation_and_the_same_result(taking):
    plans = [assert_trains_like_the_plain_loop(deep(), batches(512), memory=size).plan for size in ("1GB", "1MB")]
    assert 1 == plans[0].chunks < plans[1].chunks and sum(plans[1].forecast.memory) <= 10**6
    found = assert_trains_like_the_plain_loop(deep(), batches(512), memory="3MB", chunks=1).plan
    assert found.recompute == "always" and len(found.segments[0]) > 1


def test_a_model_that_is_no_sequential_is_traced_to_recompute_a_layer_at_a_time():
    model, data = zoo.Writer(), zoo.texts([(16, 32)])
    whole = sum(plan(model, data, loss=None, chunks=1).forecast.memory)
    found = plan(model, data, loss=None, chunks=1, memory=whole)
    assert (found.stages, found.recompute) == (1, "always") and sum(found.forecast.memory) < whole / 2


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


def test_it_never_runs_more_rows_at_once_than_fit():
    seen = []
    found = plan(mlp(Apply(lambda x: (seen.append(len(x)), x)[1])), batches(4096), memory="60kB")
    assert found.chunks >= 32 and max(seen) <= 128


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
@pytest.mark.parametrize("recompute", ["never", "except_last", "always"])
def test_predicted_memory_is_within_a_fifth_of_what_each_stage_holds(schedule, recompute):
    run = fit(deep(), batches(1024, 1024), balance=[6, 4, 3, 4], chunks=8, schedule=schedule, recompute=recompute)
    with run._view._live.current() as board:
        assert run.plan.forecast.memory == pytest.approx(board._stages._memory, rel=0.2)
        assert "The plan predicted" in board.text()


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


def test_planning_takes_about_ten_steps_and_is_remembered_while_model_and_shapes_stay():
    rows = []
    model, data = mlp(), batches(256)
    model[3].register_forward_hook(lambda _, __, output: rows.append(len(output)))
    first = plan(model, data, stages=2)
    assert 0 < sum(rows) < 10 * 256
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
