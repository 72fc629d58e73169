"""Layers that a split, chunks or recomputation would change are never trained wrongly in silence."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dlnb.core.errors import Notice
from tests.support.plain import Apply, assert_same, batches, fit, mlp, plain_loop, sgd
from tests.support.plain import assert_trains_like_the_plain_loop as check

TWO = {"devices": ["cpu", "cpu"]}


class Stash(nn.Module):
    def __init__(self, store, pop=None, detach=False):
        super().__init__()
        self.store, self.pop, self.detach = store, pop, detach

    def forward(self, x):
        if self.pop is not None:
            return x + self.store.pop(self.pop)
        self.store.append(x.detach() if self.detach else x.sin())
        return x


@pytest.mark.parametrize(("pop", "detach"), [(-1, False), (0, False), (-1, True)], ids=["stack", "queue", "no-grad"])
@pytest.mark.parametrize("recompute", ["never", "always"])
def test_a_value_passed_outside_the_layers_inputs(pop, detach, recompute):
    store = []
    model = mlp(Stash(store, detach=detach), nn.Tanh(), Stash(store, pop))
    run = check(model, batches(), chunks=3, balance=[3, 5], recompute=recompute)
    assert "The stages take turns, because layer 4 (Stash) gets a value from layer 2" in run.plan.notes[0].text
    assert store == []


@pytest.mark.parametrize(("pop", "detach"), [(-1, False), (0, False), (-1, True)], ids=["stack", "queue", "no-grad"])
def test_processes_refuse_to_cut_between_such_layers(pop, detach, processes):
    store = []
    with pytest.raises(ValueError, match=r"can't be cut.*layer 4 \(Stash\).*outside its input"):
        fit(mlp(Stash(store, detach=detach), nn.Tanh(), Stash(store, pop)), batches(), stages=2)


def test_a_loss_that_reads_what_a_hook_kept():
    def setup():
        model, kept = mlp(), {}
        model[1].register_forward_hook(lambda _, __, output: kept.update(hidden=output))
        return model, lambda output, target: F.cross_entropy(output, target) + kept["hidden"].abs().mean()

    (reference, theirs), (model, ours) = setup(), setup()
    with pytest.raises(ValueError, match="the loss uses a value that"):
        fit(model, batches(), loss=ours, chunks=2)
    run = fit(model, batches(), loss=ours, optimizer=sgd(model), **TWO)
    assert_same(run.losses, plain_loop(reference, batches(), theirs, sgd(reference)))
    assert_same(model, reference)


def test_a_hook_that_only_looks_is_no_obstacle():
    model, kept = mlp(), []
    model[1].register_forward_hook(lambda _, __, output: kept.append(output))
    check(model, batches(), lambda output, target: F.cross_entropy(output, target), stages=2, chunks=3)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Apply(lambda x: x - x.mean(0)), r"layer 2 \(Apply\) mixes the rows"),
        (nn.TransformerEncoderLayer(8, 2, 8, dropout=0), "TransformerEncoderLayer.*mixes the rows"),
        (Apply(lambda x: x + torch.arange(len(x))[:, None]), "by their place"),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), "changes its buffers"),
    ],
    ids=["mean", "sequence-first", "position", "spectral-norm"],
)
def test_layers_that_chunks_would_change(layer, reason):
    assert check(mlp(copy.deepcopy(layer)), batches(), balance=[3, 3], recompute="always").plan.chunks == 1
    with pytest.warns(Notice, match=reason):
        fit(mlp(copy.deepcopy(layer)), batches(), chunks=2)


@pytest.mark.parametrize("seed", [8, 25, 38])
def test_a_layer_that_mixes_rows_is_named_though_a_norm_ends_it(seed):
    torch.manual_seed(seed)  # With these weights, the squares of its outputs add up as if it mixed nothing.
    model = mlp(nn.TransformerEncoderLayer(8, 2, 8, dropout=0))
    torch.manual_seed(0)
    with pytest.warns(Notice, match=r"layer 2 \(TransformerEncoderLayer\) mixes the rows"):
        fit(model, batches(11), chunks=2)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls / 10)


@pytest.mark.parametrize("recompute", ["never", "always"])
def test_a_layer_that_counts_its_calls_sees_one_for_each_step(recompute):
    model = mlp(Counting())
    assert check(model, batches(), stages=2, recompute=recompute).plan.chunks == 1
    assert model[2].calls == 3


@pytest.mark.parametrize(
    ("last", "reason"),
    [(lambda x: x.view(11, 4), "fails on a part of a batch"), (lambda x: x.T, "not the rows|can't be joined")],
)
def test_models_that_need_the_whole_batch(last, reason):
    def loss(output, _):
        return output.square().mean()

    check(mlp().append(Apply(last)), batches(), loss, stages=2)
    with pytest.raises(ValueError, match=reason):
        fit(mlp().append(Apply(last)), batches(), loss=loss, chunks=2)


class ClampedGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        self.gate.data.clamp_(-1, 1)
        return x + self.gate * x.sin()


def test_a_weight_that_starts_at_zero_and_that_its_layer_overwrites_is_zero_after_the_trials():
    check(mlp(ClampedGate()), batches())
