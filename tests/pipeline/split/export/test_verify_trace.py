"""Models with code that a trace can't keep. In the kernel they train in stages, and processes refuse to cut them."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dlnb
from tests.support.plain import assert_same, batches, both_engines, fit, mlp, plain_loop, sgd
from tests.support.plain import assert_trains_like_the_plain_loop as check

TWO = {"devices": ["cpu", "cpu"]}
CALLS = 0


class Net(nn.Module):
    def __init__(self, between=lambda self, x: x):
        super().__init__()
        self.first, self.second, self.last = (
            layer.double() for layer in (nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 4))
        )
        self.between, self.calls, self.heat = between, 0, 1.0
        self.register_buffer("mean", torch.zeros(8).double())

    def forward(self, x):
        return self.last(self.between(self, self.second(self.first(x).tanh())) / self.heat)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def counts(self, x):
    self.calls += 1
    return x if self.calls < 3 else 2 * x


def keeps(self, x):
    self.kept = x.detach()
    return x


def hooks_a_tensor(self, x):
    x.register_hook(lambda gradient: gradient.clamp(-5, 5))
    return x


def hooked():
    model = Net()
    model.second.register_forward_hook(lambda _, __, output: output * 2)
    return model


def hooked_sequential():
    model = mlp()
    model.register_forward_hook(lambda _, __, output: output * 2)
    return model


untraceable = pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Net(lambda _, x: x if x.abs().max() > 0 else -x), r"depends on the values in a tensor at `.*x\.abs"),
        (lambda: Net(lambda _, x: x if random.random() < 2 else -x), "Python's or NumPy's generator"),
        (lambda: Net(lambda _, x: x if np.random.rand() < 2 else -x), "Python's or NumPy's generator"),
        (lambda: Net(lambda _, x: x if torch.rand([]) < 2 else -x), "depends on the values"),
        (lambda: Net(counts), "calls changes as the model runs"),
        (lambda: Net(keeps), "kept changes as the model runs"),
        (lambda: Net(lambda _, x: Reversed.apply(x)), "uses Reversed, whose own backward"),
        (lambda: Net(hooks_a_tensor), "a tensor gets a hook in `x.register_hook"),
        (lambda: Net(lambda _, x: x + torch.from_numpy(0 * x.detach().numpy())), "torch.export fails at"),
        (
            lambda: Net(lambda _, x: x * (2 if torch.compiler.is_compiling() else 1)),
            "output differs from the model's own",
        ),
        (hooked, "second has hooks"),
        (hooked_sequential, "the model has hooks"),
    ],
)


@untraceable
@pytest.mark.parametrize("recompute", ["never", "always"])
def test_the_kernel_trains_them_in_stages(make, reason, recompute):
    assert check(make(), batches(), recompute=recompute, **TWO).plan.stages == 2


@untraceable
def test_processes_refuse_stages_and_say_why(make, reason, processes):
    with pytest.raises(ValueError, match=f"can't be cut into stages: .*{reason}"):
        fit(make(), batches(), stages=2)


def test_a_counter_in_the_notebook(processes):
    def counts_outside(_, x):
        global CALLS
        CALLS += 1
        return x

    with pytest.raises(ValueError, match="changes as the model runs"):
        fit(Net(counts_outside), batches(), stages=2)


def test_a_model_that_counts_its_calls_gets_no_chunks_for_memorys_sake():
    with pytest.raises(ValueError, match="No exact plan fits.*changes its attribute calls"):
        fit(Net(counts), batches(2000), memory="100kB")


def no_grad_part(self, x):
    with torch.no_grad():
        scale = self.second(x).abs() + torch.ones(8, device=x.device)
    return x * scale


def moves_a_buffer(self, x):
    self.mean.lerp_(x.detach().mean(0), 0.5)
    return x - self.mean


@pytest.mark.parametrize(
    "between",
    [
        no_grad_part,
        moves_a_buffer,
        lambda self, x: self.second(self.second(x).tanh()),
        lambda _, x: x + (x.round() - x).detach(),
        lambda _, x: x.mul_(2).relu_(),
        lambda _, x: x * 2 if len(x) > 7 else x,
        lambda _, x: x * 2 if x.shape[0] > 7 else x,
        lambda _, x: x * 2 if x.shape[0] == 1 else x,
    ],
)
@both_engines
def test_what_a_trace_can_keep(between):
    assert check(Net(between), batches(11, 5, 1, 9), stages=3, chunks=1, recompute="always").plan.stages == 3


@both_engines
def test_an_autocast_inside_the_model():
    def in_full(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.second(x.float())

    model, data = Net(in_full).float(), [(x.float(), y) for x, y in batches()]
    whole = copy.deepcopy(model)
    runs = [fit(each, data, precision="bf16", chunks=1, stages=count) for each, count in [(whole, 1), (model, 3)]]
    assert_same(runs[1].losses, runs[0].losses, 1e-6)


@pytest.mark.slow
@both_engines
def test_an_lstm_at_new_lengths():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.lstm, self.last = nn.Linear(6, 5), nn.LSTM(5, 5, batch_first=True), nn.Linear(5, 4)

        def forward(self, x):
            return self.last(self.lstm(self.first(x))[0][:, -1])

    data = [(torch.randn(6, length, 6).double(), torch.randint(4, (6,))) for length in (3, 5, 3, 2)]
    check(Reader().double(), data, stages=3, chunks=2)


class Settings:
    heat = 1.0


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "heat", 3.0),
        lambda model: setattr(model, "mean", model.mean + 1),
        lambda model: setattr(Settings, "heat", 3.0),
    ],
    ids=["attribute", "buffer", "class"],
)
def test_a_change_during_the_run_is_followed(change, monkeypatch):
    monkeypatch.setattr(Settings, "heat", 1.0)
    model = Net(lambda self, x: (x + self.mean) / Settings.heat)
    reference, callback = copy.deepcopy(model), lambda _, logs: logs["step"] == 1 and change(model)
    fit(model, batches(), optimizer=sgd(model), stages=2, chunks=2, callbacks=[callback])
    Settings.heat, optimizer = 1.0, sgd(reference)
    plain_loop(reference, batches()[:1], F.cross_entropy, optimizer)
    change(reference)
    plain_loop(reference, batches()[1:], F.cross_entropy, optimizer)
    assert_same(model, reference)


def test_a_hook_that_is_added_during_the_run_is_called():
    model, seen = Net(), []

    def add(run, logs):
        if logs["step"] == 1:
            model.second.register_forward_hook(lambda _, __, output: seen.append(len(output)))

    fit(model, batches(), stages=2, chunks=1, callbacks=[add])
    assert seen == [11, 11]


def test_an_error_in_the_models_own_code_keeps_its_type():
    with pytest.raises(ZeroDivisionError, match="in a trial on the first batch"):
        dlnb.plan(Net(lambda _, x: 1 / 0), batches(), loss="cross_entropy", stages=2)
