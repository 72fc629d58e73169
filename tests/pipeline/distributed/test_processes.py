"""What only the distributed engine has: replicas, weights that are elsewhere, and things that it refuses."""

import copy
import dataclasses
import itertools
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dlnb
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.distributed.driver import weight_sync
from dlnb.pipeline.distributed.driver.ranks import RankClient
from dlnb.pipeline.planning.costs import Profile
from dlnb.pipeline.plans.topology import Link
from tests.support.plain import Apply, assert_same, batches, fit, mlp, plain_loop, sgd
from tests.support.plain import assert_trains_like_the_plain_loop as check
from tests.support.ranks import Trap

pytestmark = [pytest.mark.usefixtures("processes"), pytest.mark.filterwarnings("ignore:With . chunks")]
DATA = batches(*[9] * 6)


@pytest.mark.parametrize(("stages", "devices"), [(1, 3), (2, 4)])
def test_replicas_share_uneven_batches_as_one_pipeline_would(stages, devices):
    def model():
        torch.manual_seed(0)
        shared = nn.Linear(8, 8)
        return mlp(shared, nn.Tanh(), shared, nn.Tanh())

    # The later batches leave a replica without a chunk, and the first leaves one with only ignored labels.
    data = batches(11, 7, 2, 1)
    data[0][1][6:] = -100
    layout = {"balance": [[9], [4, 5]][stages - 1], "devices": ["cpu"] * devices, "chunks": 5}
    run = check(model(), data, clip=0.1, epochs=2, **layout)
    assert (run.plan.engine, run.plan.stages, run.plan.replicas) == ("distributed", stages, devices // stages)


def test_draws_and_batch_norm_are_those_of_threads_with_any_replicas():
    def train(**layout):
        model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.5))
        run = fit(model, batches(16, 13), optimizer=sgd(model), val=batches(), chunks=4, seed=3, **layout)
        return model.state_dict(), run.history

    expected = train(engine="threads", stages=2)
    assert_same(train(stages=3), expected)
    assert_same(train(stages=1, devices=["cpu"] * 2), expected)


def test_the_planner_cuts_where_a_slow_link_carries_least_and_replicates_only_over_a_quick_one(monkeypatch):
    def plan(bandwidth, **options):
        def topology(client, precision):
            return dataclasses.replace(measure(client, precision), links=(Link(1e-5, bandwidth),), local=False)

        monkeypatch.setattr(RankClient, "topology", topology)
        return dlnb.plan(model, data, loss="mse", engine="distributed", devices="cpu", chunks=2, **options)

    def even(profile, threads, rows):
        return at(profile, threads, rows)._replace(forward=np.full(9, 0.01), backward=np.full(9, 0.02))

    model = nn.Sequential(nn.Linear(64, 2), nn.Linear(2, 64), *(nn.Linear(64, 64) for _ in range(6)))
    measure, at, data = RankClient.topology, Profile.at, [(torch.randn(16, 64),) * 2]
    monkeypatch.setattr(Profile, "at", even)
    assert plan(1e4, stages=2).balance == (1, 7)
    assert plan(1e12, stages=2).balance[0] >= 4
    assert (plan(1e12).replicas, plan(1e4).replicas) == (2, 1)


def test_a_rank_holds_only_its_own_weights_and_their_state(capsys):
    def tell(value):
        if "RANK" in os.environ and not torch.is_grad_enabled():
            import gc

            gc.collect()
            shapes = [tuple(each.shape) for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
            print(*(shapes.count(shape) for shape in [(37, 6), (4, 37)]))
        return value

    model = nn.Sequential(nn.Linear(6, 37), Apply(tell), nn.Linear(37, 4), Apply(tell)).double()
    fit(model, batches(), val=batches(3), balance=[2, 2], chunks=1)
    # A weight, its gradient and AdamW's two moments.
    assert sorted(capsys.readouterr().out.splitlines()) == ["[0] 4 0", "[1] 0 4"]


def test_a_callback_sees_and_changes_the_current_weights():
    def meddle(model, optimizer, step):
        if step == 5:
            return optimizer.load_state_dict(vars(optimizer).pop("kept"))
        seen = [model[0].weight.norm().item(), optimizer.state[model[4].bias]["momentum_buffer"].sum().item()]
        if step == 2:
            model[2].weight.data.mul_(0.5)
            model[0].requires_grad_(False)
        if step == 3:
            optimizer.kept = copy.deepcopy(optimizer.state_dict())
        optimizer.param_groups[0]["lr"] *= 0.9
        return seen

    reference, model, seen, expected = mlp(), mlp(), [], []
    theirs, ours = sgd(reference), sgd(model)
    for step, batch in enumerate(DATA, 1):
        plain_loop(reference, [batch], F.cross_entropy, theirs)
        expected.append(meddle(reference, theirs, step))
    callbacks = [lambda run, logs: seen.append(meddle(model, ours, logs["step"]))]
    fit(model, DATA, optimizer=ours, callbacks=callbacks, stages=2, chunks=3)
    assert_same(seen, expected)
    assert_same(model, reference)
    assert_same(ours, theirs)


def test_loading_can_call_the_model_and_set_its_values_and_a_group_can_hold_a_list(tmp_path):
    class Weighted(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] = self.param_groups[0]["rates"][0]
            super().step()

    def train(**options):
        def data():
            for step, (x, _) in enumerate(DATA):
                model[2].p = step / 10
                yield x, model[3:](model[:2](x)).argmin(1)

        model = mlp(nn.Dropout())
        optimizer = Weighted([{"params": model.parameters(), "rates": [0.5]}])
        callbacks = [lambda run, logs: optimizer.param_groups[0].update(rates=[1 / logs["step"]])]
        fit(model, data(), optimizer=optimizer, callbacks=callbacks, stages=2, chunks=2, seed=1, **options)
        return model

    assert_same(train(save=tmp_path, save_every=2), train(engine="threads"))


def sloped(value):
    return (3 if "RANK" in os.environ else 1) * value


def test_code_that_computes_another_loss_in_the_ranks_is_found():
    with pytest.raises(dlnb.Error, match="another loss than this kernel.*import modules afresh"):
        fit(mlp(nn.Dropout(), Apply(sloped)), DATA, stages=2)


def test_interrupts_do_not_tear_the_weights_that_are_coming_back(monkeypatch):
    def hurried(sync, kind, *rest):
        adopt(sync, kind, *rest)
        monkeypatch.setattr(sync._client, "interrupts", itertools.count(0, 2).__next__)

    adopt = weight_sync.WeightSync._load
    monkeypatch.setattr(weight_sync, "_MESSAGE_BYTES", 1)
    monkeypatch.setattr(weight_sync.WeightSync, "_load", hurried)
    check(mlp(), DATA, stages=2)


@pytest.mark.parametrize("engines", [("threads", "distributed"), ("distributed", "threads")])
def test_a_checkpoint_resumes_on_the_other_engine_with_other_stages(tmp_path, engines):
    def train(seed, **options):
        model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.3), seed=seed)
        scheduler = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)  # noqa: E731
        run = fit(model, DATA, lr=0.01, lr_scheduler=scheduler, chunks=2, seed=5, **options)
        return model, run

    unbroken, expected = train(1, steps=9, engine="threads")
    train(1, steps=4, engine=engines[0], stages=2, save=tmp_path)
    model, run = train(8, steps=9, engine=engines[1], stages=3, save=tmp_path, resume=True)
    assert_same(run.losses, expected.losses)
    assert_same(model, unbroken)
    assert_same(run.optimizer, expected.optimizer)


def ends_after(steps, error, trap, **options):
    model, reference = mlp(nn.BatchNorm1d(8), trap), mlp(nn.BatchNorm1d(8), nn.Identity())
    ours, theirs = sgd(model), sgd(reference)
    with pytest.raises(error) as caught:
        fit(model, DATA, optimizer=ours, callbacks=[trap.set_after(2)], balance=[3, 2, 2], chunks=1, **options)
    assert_same(dlnb.last_run().losses, plain_loop(reference, DATA[:steps], F.cross_entropy, theirs))
    assert_same(model, reference)
    assert_same(ours, theirs)
    return caught.value


@pytest.mark.parametrize(("times", "steps"), [(1, 3), (2, 2)], ids=["finishes the step", "abandons the step"])
def test_after_an_interrupt_the_model_and_the_optimizer_hold_a_whole_step(tmp_path, times, steps):
    def interrupt(kernel=os.getpid()):  # noqa: B008
        for _ in range(times):
            os.kill(kernel, signal.SIGINT)
            time.sleep(0.3)
        time.sleep(600 * (times - 1))

    error = ends_after(steps, KeyboardInterrupt, Trap(tmp_path, interrupt), save=tmp_path / "saved")
    assert f"after step {steps}" in str(error) and CheckpointFolder(tmp_path / "saved").read()["step"] == steps


def test_a_ranks_error_is_raised_as_itself_with_its_place_and_the_last_whole_step(tmp_path):
    class Odd(Exception):
        pass

    def fail():
        raise Odd("in the middle")

    notes = "\n".join(ends_after(2, Odd, Trap(tmp_path, fail)).__notes__)
    assert all(words in notes for words in ("stage 2", "step 3", "On rank 1", 'raise Odd("in the middle")'))


class Counting(nn.Module):
    calls = 0

    def forward(self, value):
        self.calls += 1
        return value * self.calls


class Annealed(nn.Module):
    beta = 0.0

    def forward(self, output, target):
        self.beta += 0.01
        return F.cross_entropy(output, target) + self.beta * output.norm()


class Normalised(torch.optim.SGD):
    def step(self):
        weights = self.param_groups[0]["params"]
        nn.utils.clip_grad_norm_(weights, 1)
        super().step()


def with_a_lock(model):
    model[2].lock = threading.Lock()
    return {}


def with_another_step(model):
    optimizer = sgd(model)
    optimizer.step = lambda: None
    return {"optimizer": optimizer}


def with_a_view(model):
    model[2].row = model[0].weight.detach()[0]
    return {}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_a_lock, r"The model's 2\.lock can't be sent.*threads"),
        (with_another_step, "replaced `step`.*subclass"),
        (with_a_view, "view of a weight.*threads"),
        (lambda model: {"loss": lambda o, y, lock=threading.Lock(): o.sum()}, "`loss` can't be sent"),  # noqa: B008
        (lambda model: model.insert(2, Counting()) and {}, "can't train this model: layer 2.*threads"),
        (lambda model: {"loss": Annealed()}, "the loss changes beta.*threads"),
        (lambda model: {"optimizer": Normalised(model.parameters())}, "depends on other weights.*threads"),
        (lambda model: {"on": 3, "devices": None}, "must be a cluster"),
        (lambda model: {"on": "any"}, "`devices` are this machine's"),
        (lambda model: {"on": "any", "engine": "threads"}, "Leave `engine` out"),
        (lambda model: {"engine": "distrib"}, "distributed"),
        (lambda model: {"save": "s3://bucket/run"}, "background"),
    ],
)
def test_what_processes_cannot_do_is_refused_before_training(change, words):
    model = mlp()
    options, before, earlier = change(model), copy.deepcopy(model.state_dict()), dlnb.last_run()
    with pytest.raises(dlnb.Error, match=words):
        fit(model, DATA, **{"stages": 2} | options)
    assert_same(model.state_dict(), before, 0)
    assert dlnb.last_run() is earlier
