"""Random draws depend only on the seed, step, block and chunk."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from dlnb.pipeline.rng import generators, per_thread, random_ops
from dlnb.pipeline.rng.per_chunk import PrivateGenerators
from tests.support.plain import Apply, assert_same, batches, both_engines, fit, mlp, plain_loop, sgd


def attention(x):
    heads = x.view(len(x), 1, 4, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.4).flatten(1)


LAYERS = {
    "dropout": lambda x: F.dropout(x, 0.4),
    "fused": lambda x: torch.native_dropout(x, 0.4, True)[0],
    "attention": attention,
    "noise": lambda x: x * torch.randn_like(x) + torch.rand(x.shape) * x[:, torch.randperm(8)],
    "rrelu": lambda x: F.rrelu(x, training=True),
    "python": lambda x: x * random.random(),
    "numpy": lambda x: x * np.random.rand(),
}


def train(layer, seed=5, **options):
    model = mlp(Apply(layer), Apply(layer), Apply(layer))
    return fit(model, batches(), optimizer=sgd(model), chunks=4, seed=seed, **options).losses, model


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("loss", ["cross_entropy", lambda out, y: F.cross_entropy(out, y) ** 2], ids=["split", "whole"])
def test_split_schedule_and_recomputation_change_nothing(layer, loss):
    expected = train(layer, loss=loss, stages=1, recompute="never")
    for options in [
        {"balance": [3, 1, 4], "schedule": "1f1b", "recompute": "always"},
        {"balance": [4, 4], "schedule": "gpipe", "recompute": "except_last"},
    ]:
        losses, model = train(layer, loss=loss, **options)
        assert losses == expected[0]
        assert_same(model, expected[1], tolerance=0)
    assert train(layer, seed=6, loss=loss, stages=2)[0] != expected[0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_that_checkpoints_its_own_dropout(reentrant):
    def layer(x):
        return F.dropout(x, 0.4).sin()

    expected = train(lambda x: (random.random(), layer(x))[1], stages=1)  # Seeded alike, by the shared generators.
    losses, model = train(lambda x: checkpoint(layer, x, use_reentrant=reentrant), balance=[3, 1, 4])
    assert_same(losses, expected[0])
    assert_same(model, expected[1])


@both_engines
def test_a_layer_that_draws_only_for_some_batches():
    def run(**options):
        model = nn.Sequential(nn.Linear(6, 6), Apply(lambda x: F.dropout(x) if x.abs().max() > 20 else x), *mlp())
        model[0].weight.data, model[0].bias.data = torch.eye(6), torch.zeros(6)
        data = [(x * size, y) for (x, y), size in zip(batches(), (1, 30, 30), strict=True)]
        fit(model.double(), data, seed=1, chunks=3, **options)
        return model

    assert_same(run(balance=[2, 5], recompute="always"), run(stages=1), tolerance=0)


def test_gradients_are_those_of_the_masks_that_the_forward_pass_used():
    masks = {}

    def recorded(x):
        mask = F.dropout(torch.ones_like(x), 0.5)
        masks.setdefault(tuple(x[0].tolist()), []).append(mask)
        return x * mask

    data, model = batches(40), mlp(Apply(recorded))
    run = fit(model, data, optimizer=sgd(model), balance=[3, 3], chunks=4, recompute="always")
    by_chunk = [[mask for mask in seen if len(mask) == 10] for seen in masks.values()]
    by_chunk = [seen[-2:] for seen in by_chunk if seen]  # Earlier ones are the planner's.
    assert [torch.equal(*seen) for seen in by_chunk] == [True] * 4
    assert len({tuple(seen[0].flatten().tolist()) for seen in by_chunk}) == 4
    reference = mlp(Apply(lambda x: x * torch.cat([seen[0] for seen in by_chunk])))
    assert_same(run.losses, plain_loop(reference, data, F.cross_entropy, sgd(reference)))
    assert_same(model, reference)


def test_each_step_and_block_draws_anew():
    draws = []
    layer = Apply(lambda x: draws.append(torch.rand(()).item()) or x)

    def data():
        yield from batches(4)
        draws.clear()
        yield from batches(4, 4, 4)

    fit(mlp(layer, layer), data(), chunks=2, stages=2, recompute="never")
    assert len(set(draws)) == len(draws) == 3 * 2 * 2


def shuffled():
    return DataLoader(TensorDataset(*batches(30)[0]), batch_size=8, shuffle=True)


def test_a_seeded_run_leaves_the_notebooks_generators_alone():
    model, before = mlp(nn.Dropout(), Apply(LAYERS["python"]), Apply(LAYERS["numpy"])), generators.fingerprint()
    fit(model, shuffled(), val=shuffled(), stages=2, seed=3)
    assert generators.fingerprint() == before


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("background", [False, True])
def test_a_loader_shuffles_as_in_the_plain_loop(seed, background):
    reference, model = mlp(), mlp()
    torch.manual_seed(7)
    losses = plain_loop(reference, shuffled(), F.cross_entropy, sgd(reference), epochs=3)
    torch.manual_seed(7 if seed is None else 8)
    options = {"epochs": 3, "stages": 2, "seed": seed, "background": background}
    assert_same(fit(model, shuffled(), optimizer=sgd(model), val=shuffled(), **options).wait().losses, losses)


def test_without_a_seed_torchs_generator_decides():
    def run():
        return fit(mlp(nn.Dropout()), batches(), chunks=2).losses

    torch.manual_seed(1)
    first, second = run(), run()
    torch.manual_seed(1)
    assert run() == first != second


@pytest.mark.parametrize("draw", [torch.randn_like, torch.rand_like])
@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64, "memory_format": torch.contiguous_format}])
def test_where_torch_takes_no_generator_for_them_the_like_draws_are_the_same(draw, options, monkeypatch):
    monkeypatch.setattr(random_ops, "with_generator", lambda operator: None)
    monkeypatch.setattr(per_thread, "swapped_state", None)  # Another thread may be using the default generator.
    like = torch.zeros(9, 7).T
    with PrivateGenerators(3):
        found = draw(like, **options)
    torch.manual_seed(generators.derive_seed(3, 0))
    torch.testing.assert_close(found, draw(like, **options), rtol=0, atol=0, check_stride=True)


def test_operators_that_draw_nothing_run_the_same_kernels_beside_those_that_do():
    model, x = nn.TransformerEncoderLayer(8, 2, dropout=0).bfloat16(), torch.randn(5, 3, 8).bfloat16()
    model.norm1.float()
    expected = model(x)
    with PrivateGenerators(0) as private:
        assert_same(model(x), expected, 0)
    assert private.calls == 0


@both_engines
def test_a_dropout_that_a_callback_turns_on_is_recomputed_with_its_own_mask():
    def train(recompute):
        model = mlp(nn.Dropout(0.0))
        turn_on = [lambda run, logs: setattr(model[2], "p", 0.5)]
        fit(model, batches(), stages=2, chunks=2, seed=1, recompute=recompute, callbacks=turn_on)
        return model

    assert_same(train("always"), train("never"))


@both_engines
def test_checkpointing_that_a_callback_turns_on_repeats_its_dropout():
    class Layer(nn.Module):
        checkpoints = False

        def forward(self, x):
            def part(x):
                return F.dropout(x, 0.5)

            output = checkpoint(part, x, use_reentrant=False) if self.checkpoints else part(x)
            if x.requires_grad:  # With another mask, a dropped value gets a gradient, and the run ends in NaN.
                x.register_hook(lambda gradient: gradient.masked_fill((gradient != 0) & (output == 0), torch.nan))
            return output

    model = mlp(Layer())
    turn_on = [lambda run, logs: setattr(model[2], "checkpoints", True)]
    assert len(fit(model, batches(), stages=2, chunks=1, recompute="never", callbacks=turn_on).losses) == 3


@pytest.mark.parametrize("name", ["fused", "rrelu", "attention", "noise"])
def test_check_passes_with_layers_that_draw(name):
    assert fit(mlp(Apply(LAYERS[name])), batches(), stages=2, chunks=3, check=True).status == "finished"
