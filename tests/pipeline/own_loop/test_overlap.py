"""Micro-batches of an accumulation overlap in the stages. Events show that, so no test depends on the clock."""

import threading

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.checkpoint import checkpoint

import dlnb
from tests.support.offloading import Deep, adamw
from tests.support.own_loops import assert_runs_like_the_plain_cell, options_for
from tests.support.plain import batches

TWO = {"stages": 2, "devices": "cpu"}


def accumulate(model, between=lambda model, number: None, loss=lambda model, x, y: F.cross_entropy(model(x), y)):
    AcceleratorState._reset_state(True)
    accelerator, found = Accelerator(cpu=True, gradient_accumulation_steps=4), []
    optimizer = accelerator.prepare(adamw(model))
    for number, (x, y) in enumerate(batches(*[5] * 12)):
        with accelerator.accumulate(model):
            accelerator.backward(value := loss(model, x, y))
            optimizer.step()
            optimizer.zero_grad()
        found.append((value.item(), between(model, number)))
    return found, torch.rand(2)


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.action()
        return gradient, None


def test_a_backward_pass_in_the_last_stage_meets_the_next_forward_pass_in_the_first():
    meeting, calls = threading.Barrier(2, timeout=60), []

    def between(model, x):
        calls.append(None)
        micro_batch, layer = divmod(len(calls) - 1, 8)
        if (micro_batch, layer) == (6, 0):
            meeting.wait()
        return _InBackward.apply(x, meeting.wait) if (micro_batch, layer) == (5, 7) else x

    with dlnb.pipelined(model := Deep(between=between), progress=False, **TWO) as run:
        accumulate(model)
    assert len(run.losses) == 3 and not meeting.broken


class Checkpointed(Deep):
    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return self.head(x)


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize(("kind", "recompute"), [(Deep, "auto"), (Deep, "always"), (Checkpointed, "auto")])
def test_the_result_is_the_plain_loops_to_the_last_bit_with_dropout(kind, recompute, stages):
    def build():
        return kind(middle=lambda: [nn.Dropout(0.3)])

    _, text = assert_runs_like_the_plain_cell(build, accumulate, 0, devices="cpu", stages=stages, recompute=recompute)
    assert "take turns" not in text


@pytest.mark.parametrize("where", ["two stages", "two fakes", "cuda"])
def test_two_forward_passes_for_one_loss(where, monkeypatch):
    def cell(model):
        return accumulate(model, loss=lambda model, x, _: (model(x) * model(x.flip(0))).mean())

    assert_runs_like_the_plain_cell(Deep, cell, **options_for(where, None, monkeypatch))


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x / self.calls


def read_gradient(model, _):
    return 0.0 if (gradient := model.first.weight.grad) is None else gradient.sum().item()


def shrink(model, _):
    model.first.weight.data.mul_(0.99)


def shrink_in_place(model, _):
    with torch.no_grad():
        model.layers[0].inner[0].weight.mul_(0.99)


def freeze(model, number):
    model.first.weight.requires_grad = number % 2 == 1


def switch_mode(model, number):
    model.train(number % 2 == 0)


def with_hook():
    model = Deep()
    model.first.weight.register_hook(lambda gradient: 2 * gradient)
    return model


@pytest.mark.parametrize(
    ("build", "between", "reason"),
    [
        (lambda: Deep(middle=lambda: [nn.BatchNorm1d(64)]), None, "changes its buffers"),
        (lambda: Deep(middle=lambda: [Counting()]), None, "the attribute calls of a Counting changes"),
        (with_hook, None, "hooks that run in the backward pass"),
        (Deep, read_gradient, "a gradient is read"),
        (Deep, shrink, "`.data` is used"),
        (Deep, shrink_in_place, "weights change"),
        (Deep, freeze, "switched off"),
    ],
)
def test_the_stages_take_turns_and_say_why(build, between, reason):
    def cell(model):
        return accumulate(model, *filter(None, [between]))

    _, text = assert_runs_like_the_plain_cell(build, cell, 0, recompute="always", **TWO)
    assert "take turns" in text and reason in text


@pytest.mark.parametrize("between", [read_gradient, shrink, freeze, switch_mode])
def test_a_change_that_begins_later_waits_for_the_backward_passes(between):
    def cell(model):
        return accumulate(model, lambda model, number: between(model, number) if number in (5, 6, 9) else None)

    def build():
        return Checkpointed(middle=lambda: [nn.Dropout(0.3)])

    assert_runs_like_the_plain_cell(build, cell, 0, **TWO)


@pytest.mark.parametrize("habit", ["input gradient", "reused input", "memory bank", "bank's data", "hook"])
def test_code_that_touches_other_tensors_of_the_graph_gets_the_plain_result(habit):
    def cell(model):
        nudge, buffer = torch.zeros(5, 6).double().requires_grad_(habit == "input gradient"), torch.zeros(5, 6).double()
        bank, seen = torch.eye(4).double(), []

        def loss(model, x, y):
            output = model(buffer.copy_(x) if habit == "reused input" else x + nudge)
            if habit == "hook":
                output.register_hook(lambda gradient: seen.append(gradient.sum().item()))
            return F.cross_entropy(output @ bank.T, y)

        def between(*_):
            if habit == "input gradient":
                nudge.data += nudge.grad.sign() / 10
            elif "bank" in habit:
                (bank if habit == "memory bank" else bank.data).mul_(0.9)
            return len(seen)

        return accumulate(model, between, loss)

    assert "take turns" in assert_runs_like_the_plain_cell(Deep, cell, 0, **TWO)[1]


def test_an_error_in_a_backward_pass_reaches_the_user_before_the_update():
    calls = []

    def between(_, x):
        calls.append(None)
        return _InBackward.apply(x, lambda: 1 / 0) if len(calls) == 5 * 8 + 2 else x

    with pytest.raises(ZeroDivisionError), dlnb.pipelined(model := Deep(between=between), progress=False, **TWO) as run:
        accumulate(model)
    assert len(run.losses) == 1 and not [each for each in threading.enumerate() if each.name.startswith("dlnb-")]
