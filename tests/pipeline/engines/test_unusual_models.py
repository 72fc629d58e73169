"""Models and losses with habits that chunks, stages or a trial could upset."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.plain import (
    Apply,
    assert_same,
    assert_trains_like_the_plain_loop,
    batches,
    every_layout,
    fit,
    mlp,
    plain_loop,
    sgd,
)


@every_layout
def test_a_hook_on_a_shared_weight_sees_each_steps_whole_gradient_once(layout):
    def hooked():
        model, seen = mlp(nn.Linear(8, 8, bias=False), nn.Tanh()), []
        model[2].weight = model[4].weight
        model[2].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01).tril())
        model[0].bias.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        return model, seen

    (model, ours), (reference, theirs) = hooked(), hooked()
    fit(model, batches(), optimizer=sgd(model), **layout)
    plain_loop(reference, batches(), F.cross_entropy, sgd(reference))
    assert_same(model, reference)
    assert_same(ours, theirs)


def test_a_head_that_starts_at_zero_does_not_hide_a_layer_that_mixes_rows():
    model = mlp(Apply(lambda x: x - x.mean(0)))
    nn.init.zeros_(model[-1].weight)
    assert assert_trains_like_the_plain_loop(model, batches(64, 64), stages=2).plan.chunks == 1


def test_a_wrong_count_is_found_in_a_batch_that_is_sorted_by_length():
    x, y = batches(16)[0]
    y[9:] = -100
    with pytest.raises(ValueError, match="`loss_count` doesn't describe this loss"):
        fit(mlp(), [(x, y)], loss=lambda *pair: F.cross_entropy(*pair), loss_count=lambda c: len(c[-1]), chunks=2)


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(8), requires_grad=False)

    def forward(self, x):
        self.mean.data.lerp_(x.detach().mean(0), 0.5)
        return x - self.mean


class Replaced(Average):
    def forward(self, x):
        self.mean.data = self.mean.lerp(x.detach().mean(0), 0.5)
        return x - self.mean


class StartsFromData(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.ready = nn.Parameter(torch.ones(8)), torch.tensor(0)

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(x.mean(0))
            self.ready.fill_(1)
        return x - self.shift


class WarmsUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.log = 0, []

    def forward(self, x):
        self.calls += 1
        self.log.append(None)
        return x if self.calls + len(self.log) < 60 else x / 2


@pytest.mark.parametrize("layer", [Average, Replaced, StartsFromData, WarmsUp])
def test_a_layer_with_a_memory_gets_one_chunk_and_keeps_nothing_of_the_trial(layer):
    assert assert_trains_like_the_plain_loop(mlp(layer()), batches(*[32] * 40), stages=2).plan.chunks == 1


def test_a_bare_squeeze_never_gets_a_single_row():
    model, data = mlp(outputs=1).append(Apply(torch.squeeze)), [(x, y.double()) for x, y in batches(12, 5)]
    assert_trains_like_the_plain_loop(model, data, lambda output, y: (output - y).abs().mean(), stages=2, chunks=4)


@every_layout
def test_targets_with_lengths_of_their_own(layout):
    def loss(output, boxes):
        return sum((row - box).square().sum() for row, box in zip(output, boxes, strict=True)) / 100

    data = [(x, [torch.ones(int(count), 4).double() for count in y]) for x, y in batches()]
    assert_trains_like_the_plain_loop(mlp(), data, loss, **layout)


def test_a_loss_that_calls_a_model_with_batchnorm():
    model = mlp(nn.BatchNorm1d(8))
    reference, extra = copy.deepcopy(model), batches(5)[0][0]

    def loss_of(model):
        return lambda output, y: F.cross_entropy(output, y) + model(extra).square().mean()

    fit(model, batches(), loss=loss_of(model), optimizer=sgd(model), stages=2, recompute="always")
    plain_loop(reference, batches(), loss_of(reference), sgd(reference))
    assert_same(model, reference)
