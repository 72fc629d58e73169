"""`auto` cuts a batch into chunks only while they give the plain loop's gradients."""

import copy
import random
import re
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dlnb
from dlnb.core.errors import Notice
from tests.support import zoo
from tests.support.plain import Apply, assert_same, batches, both_engines, fit, mlp, plain_loop, sgd
from tests.support.plain import assert_trains_like_the_plain_loop as check

TIGHT = {"memory": "150kB"}  # For `LARGE`, too little without chunks.
LARGE = batches(1000, 1000, 1000, 1000)


class Unit(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient / gradient.norm()


class Clipped(Unit):
    @staticmethod
    def backward(_, gradient):
        return gradient.clamp(min=0)


def hooked(x):
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient - gradient.mean(0))
    return x


@pytest.mark.parametrize("layer", [Unit.apply, hooked], ids=["function", "hook"])
def test_a_backward_pass_that_mixes_rows(layer):
    with pytest.raises(ValueError, match=r"No exact plan fits.*chunks give 0\.") as caught:
        fit(mlp(Apply(layer)), LARGE, **TIGHT)
    chunks = int(re.search(r"give `chunks=(\d+)`", str(caught.value))[1])
    with pytest.warns(Notice, match="differs from the plain loop's: chunks give"):
        assert fit(mlp(Apply(layer)), LARGE, chunks=chunks, **TIGHT).status == "finished"


def test_a_model_that_clears_its_gradients_in_its_forward_gets_no_chunks():
    model = mlp()
    model.register_forward_pre_hook(lambda module, _: module.zero_grad())
    with pytest.raises(dlnb.Error, match="No exact plan fits.*another gradient"):
        fit(model, batches(1000, 1000), memory="150kB")


def test_a_backward_pass_that_keeps_rows_apart_gets_chunks():
    assert check(mlp(Apply(Clipped.apply)), LARGE, **TIGHT).plan.chunks > 1


class Switch:
    share = 0.0

    def __call__(self):
        return self.share


class Mixup(nn.Module):
    """Mixes each row with its neighbour, by a share that is 0 at first."""

    def __init__(self, where):
        super().__init__()
        self.where, self.share, self.shares, self.switch = where, 0.0, [0.0], Switch()
        self.config = SimpleNamespace(mixup=SimpleNamespace(kind="none"))
        self.register_buffer("held", torch.zeros(1))
        self.frozen = nn.Parameter(torch.tensor(0.0), requires_grad=False)

    def turn(self):
        TURNS[self.where](self)

    def forward(self, x):
        shares = self.share + self.shares[0] + self.switch() + (self.config.mixup.kind != "none")
        return x + (shares + self.held + self.frozen) * x.roll(1, 0)


TURNS = {
    "attribute": lambda layer: setattr(layer, "share", np.float32(0.5)),
    "list": lambda layer: layer.shares.__setitem__(0, 0.5),
    "callable": lambda layer: setattr(layer.switch, "share", 0.5),
    "config": lambda layer: setattr(layer.config.mixup, "kind", "roll"),
    "buffer": lambda layer: layer.held.fill_(0.5),
    "frozen weight": lambda layer: layer.frozen.fill_(0.5),
}


def after_step_2(model):
    return [lambda run, logs: model[2].turn() if logs["step"] == 2 else None]


def plainly(where, data):
    model = mlp(Mixup(where))
    optimizer = sgd(model)
    losses = plain_loop(model, data[:2], F.cross_entropy, optimizer)
    model[2].turn()
    return model, losses + plain_loop(model, data[2:], F.cross_entropy, optimizer)


def after_a_call_in_chunks(model, data):
    """Options with which `auto` takes 3 chunks, whatever the machine's speed."""
    optimizer, state = sgd(model), copy.deepcopy(model.state_dict())
    fit(model, data[:1], optimizer=optimizer, stages=2, chunks=3)
    model.load_state_dict(state)
    optimizer.state.clear()
    return {"optimizer": optimizer, "stages": 2}


@both_engines
@pytest.mark.parametrize("where", TURNS)
def test_mixing_that_a_callback_turns_on_ends_the_chunks(where):
    model, data = mlp(Mixup(where)), batches(11, 11, 11, 11)
    options = after_a_call_in_chunks(model, data)
    with pytest.warns(Notice, match="From step 3 on, batches are not cut into chunks") as said:
        run = fit(model, data, callbacks=after_step_2(model), **options)
    reference, losses = plainly(where, data)
    assert (run.plan.chunks, len(said)) == (3, 1)
    assert_same(run.losses, losses)
    assert_same(model, reference)


def test_chunks_that_were_given_stay_with_a_warning():
    model = mlp(Mixup("attribute"))
    with pytest.warns(Notice, match="From step 3 on, the result differs") as said:
        fit(model, batches(8, 8, 8, 8), chunks=2, callbacks=after_step_2(model))
    assert len(said) == 1


def test_where_one_chunk_does_not_fit_the_run_stops_and_a_resume_stays_exact(tmp_path):
    model = mlp(Mixup("attribute"))
    with pytest.raises(ValueError, match=r"At step 3, layer 2 \(Mixup\) mixes the rows.* give `chunks=\d+`"):
        fit(model, LARGE, optimizer=sgd(model), callbacks=after_step_2(model), save=tmp_path, **TIGHT)
    again = mlp(Mixup("attribute"))
    with pytest.raises(ValueError, match="No exact plan fits"):
        fit(again, LARGE, optimizer=sgd(again), save=tmp_path, resume=True, **TIGHT)
    run = fit(again, LARGE, optimizer=sgd(again), save=tmp_path, resume=True)
    reference, losses = plainly("attribute", LARGE)
    assert_same(run.losses, losses)
    assert_same(again, reference)


class Annealed(nn.Module):
    """Its loss has a term on the batch's mean, whose weight comes with the batch."""

    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, labels, weight):
        logits = self.body(x)
        return F.cross_entropy(logits, labels) + weight * logits.mean(0).square().mean()


def test_a_term_of_the_models_own_loss_that_starts_at_zero():
    weights = torch.tensor([0.0, 0, 1, 2])
    data = [{"x": x, "labels": y, "weight": weight} for (x, y), weight in zip(LARGE, weights, strict=True)]
    model, reference = Annealed(), Annealed()
    with pytest.raises(ValueError, match="At step 3, chunks give body"):
        fit(model, data, loss=None, optimizer=sgd(model), **TIGHT)
    assert_same(dlnb.last_run().losses, zoo.own_loop(reference, data[:2]))
    assert_same(model, reference)


def test_a_setting_that_changes_at_every_step_is_checked_only_when_it_has_doubled():
    small = type("Calls", (deque,), {})()  # dlnb would read a list as a setting, and put a plain deque back.

    class Scaled(nn.Module):
        def forward(self, x):
            small.append(len(x) == 2)
            return x * self.factor

    def grow(run, logs):
        if logs["step"] == 1:
            small.clear()
        model[2].factor += 0.1

    model = mlp(Scaled())
    model[2].factor = 1.0
    fit(model, batches(*[8] * 40), chunks=2, callbacks=[grow])
    assert sum(small) == 2  # At 2 and at 4.


class Norm(nn.BatchNorm1d):
    def turn(self):
        self.train()


class Momentum(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate, self.average = 0.0, nn.Parameter(torch.ones(9), requires_grad=False)

    def turn(self):
        self.rate = 0.1

    def forward(self, x):
        if self.rate:
            self.average.data.mul_(1 - self.rate)
        return x * self.average[:8]


@pytest.mark.parametrize(
    ("layer", "reason"), [(lambda: Norm(8).eval(), "BatchNorm"), (Momentum, "changes its own tensors")]
)
def test_a_layer_that_begins_to_keep_state(layer, reason):
    model, reference, data = mlp(layer()), mlp(layer()), batches(11, 11, 11, 11)
    options = after_a_call_in_chunks(model, data)
    with pytest.warns(Notice, match=f"From step 3 on, batches are not cut.*{reason}"):
        fit(model, data, callbacks=after_step_2(model), recompute="never", **options)
    plain_loop(reference, data[:2], F.cross_entropy, optimizer := sgd(reference))
    reference[2].turn()
    plain_loop(reference, data[2:], F.cross_entropy, optimizer)
    assert_same(model, reference)


def test_a_switch_is_noticed_at_once_after_many_numbers_have_changed():
    model = mlp(Mixup("attribute"))

    def ramp(run, logs):
        model[2].unused = 4.0 ** logs["step"]
        if logs["step"] == 6:
            model[2].turn()

    with pytest.warns(Notice, match="From step 7 on"):
        fit(model, batches(*[4] * 8), chunks=2, callbacks=[ramp])


def test_a_term_that_grows_is_noticed_at_once_however_often_numbers_have_changed():
    model = mlp(Mixup("attribute"))
    model[2].share = 1e-30

    def ramp(run, logs):
        model[2].unused = 4.0 ** logs["step"]
        if logs["step"] == 40:
            model[2].turn()

    with pytest.warns(Notice, match="From step 41 on"):
        fit(model, batches(*[4] * 42), chunks=2, callbacks=[ramp])


def test_noise_that_autograd_saves_gets_chunks():
    noise = Apply(lambda x: x * torch.distributions.Gamma(x.exp(), 1).rsample())
    assert fit(mlp(noise), batches(), chunks=2).status == "finished"


def test_rows_without_labels_prove_nothing_so_others_are_compared():
    class Own(Annealed):
        def forward(self, x, labels):
            return F.cross_entropy(Unit.apply(self.body(x)), labels)

    data = [{"x": x, "labels": y} for x, y in batches(8, 8)]
    data[0]["labels"][[0, -1]] = -100
    with pytest.warns(Notice, match="With 2 chunks the result differs"):
        fit(Own(), data, loss=None, chunks=2)


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: torch.rand(())], ids=["python", "torch"])
def test_mixing_by_chance_is_found_before_a_backward_pass_of_that_branch(draw):
    trained = []

    def sometimes(x):
        if draw() > 0.02:
            return x
        if len(x) > 2:
            x.register_hook(trained.append)
        return x + x.roll(1, 0)

    with pytest.raises(ValueError, match=r"At step \d+, layer 2 \(Apply\) mixes the rows"):
        fit(mlp(Apply(sometimes)), LARGE, seed=1, epochs=20, **TIGHT)
    assert trained == []


def test_mixing_for_some_values_is_never_trained_in_chunks():
    def layer(x):
        return x - x.mean(0) if x.abs().mean() > 0.8 else x

    data = [(x * size, y) for (x, y), size in zip(LARGE, [0.1, 0.1, 100, 100], strict=True)]
    model, reference = mlp(Apply(layer)), mlp(Apply(layer))
    with pytest.raises(ValueError, match=r"At step 3, layer 2 \(Apply\) mixes the rows"):
        fit(model, data, optimizer=sgd(model), **TIGHT)
    plain_loop(reference, data[:2], F.cross_entropy, sgd(reference))
    assert_same(model, reference)


def over_capacity(x):
    """As an expert does, it drops the rows that come after the first 700."""
    return x * (torch.arange(len(x))[:, None] < 700)


@pytest.mark.parametrize("layer", [over_capacity, lambda x: x.clamp(max=x.detach().kthvalue(min(len(x), 800), 0)[0])])
def test_mixing_that_two_rows_do_not_show(layer):
    with pytest.raises(ValueError, match=r"No exact plan fits.*mixes the rows"):
        fit(mlp(Apply(layer)), LARGE, memory="200kB")


def test_mixing_that_only_later_batches_show():
    def attend_to_equal_rows(x):
        return x * torch.unique(x.detach(), dim=0, return_counts=True, return_inverse=True)[2].max()

    data = batches(*[12] * 4)
    for x, _ in data[1:]:
        x[9] = x[4]
    model, reference = mlp(Apply(attend_to_equal_rows)), mlp(Apply(attend_to_equal_rows))
    with pytest.warns(Notice, match="From step 2 on, batches are not cut into chunks"):
        fit(model, data, **after_a_call_in_chunks(model, data[:1]))
    plain_loop(reference, data, F.cross_entropy, sgd(reference))
    assert_same(model, reference)
