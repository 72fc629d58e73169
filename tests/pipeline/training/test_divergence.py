"""What is saved and said when a number is not finite."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dlnb
from dlnb.core.errors import Notice
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from tests.support.plain import assert_same, batches, both_engines, fit, mlp, plain_loop, sgd

DATA = batches(*[5] * 8)


def after(steps):
    plain_loop(model := mlp(), DATA[:steps], F.cross_entropy, sgd(model))
    return model


@both_engines
def test_the_steps_before_a_bad_batch_are_saved_and_the_earlier_checkpoint_is_kept(tmp_path):
    bad, model = [*DATA[:6], (DATA[6][0] * math.nan, DATA[6][1]), DATA[7]], mlp()
    with pytest.raises(FloatingPointError, match="Check batch 7 of epoch 1.*`resume` goes on after step 6"):
        fit(model, bad, optimizer=sgd(model), save=tmp_path, save_every=4, stages=2)
    assert_same(dlnb.load(tmp_path, mlp(seed=5)), after(6))
    assert_same(dlnb.load(tmp_path / "step-4", mlp(seed=5)), after(4))
    for folder, resumed in [(tmp_path, model), (tmp_path / "step-4", mlp(seed=5))]:
        fit(resumed, DATA, optimizer=sgd(resumed), save=folder, resume=True)
        assert_same(resumed, after(8))


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x


def test_a_failed_step_does_not_advance_a_layers_counter():
    model = mlp(Counts())
    with pytest.raises(FloatingPointError):
        fit(model, [*DATA[:3], (DATA[3][0] * math.nan, DATA[3][1])])
    assert model[2].calls == 3


def regression():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))


ROWS = [(x.float(), x.float()) for x, _ in DATA]


@both_engines
def test_diverged_weights_are_named_and_the_advice_works(tmp_path):
    model, options = regression(), {"loss": "mse", "optimizer": "sgd", "stages": 2}
    surge = lambda run, logs: run.optimizer.param_groups[0].update(lr=0.01 if logs["step"] < 8 else 1e4)  # noqa: E731
    with pytest.raises(FloatingPointError, match="weights have diverged.*checkpoint of step 8 was kept") as caught:
        fit(model, ROWS, lr=0.01, epochs=3, callbacks=[surge], save=tmp_path / "run", **options)
    assert CheckpointFolder(tmp_path / "run").read()["step"] == 8
    eval(re.search(r"dlnb\.load\(.*?model\)", str(caught.value))[0])
    assert fit(model, ROWS, lr=0.01, save=tmp_path / "again", **options).losses[-1] < 10


def test_a_checkpoint_that_has_diverged_too_is_not_recommended(tmp_path):
    with pytest.raises(FloatingPointError, match="Build the model.*the checkpoint has diverged too"):
        fit(regression(), ROWS, loss="mse", optimizer="sgd", lr=30, epochs=3, save=tmp_path, save_every=2)
    history, saved = dlnb.last_run().losses, CheckpointFolder(tmp_path).read()["step"]
    assert history[saved] > 1e4 * history[0]


@pytest.mark.parametrize("options", [{}, {"val": ROWS}, {"save": "run"}])
def test_a_last_update_that_overflows_the_weights_is_an_error_and_is_not_saved(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    model, huge = regression(), [(ROWS[0][0], ROWS[0][1] * 1e15)]
    with pytest.raises(FloatingPointError, match="not finite after step 1.*diverged: 0.weight holds NaN or inf"):
        fit(model, huge, loss="mse", optimizer="sgd", lr=1e30, **options)
    assert not list(tmp_path.rglob("*.safetensors"))
    with pytest.raises(FloatingPointError, match="diverged.*Build the model and the optimizer again"):
        fit(model, ROWS, loss="mse", lr=1e-5)


def test_a_weight_that_was_infinite_from_the_start_is_no_divergence(tmp_path):
    model = mlp()
    model[4].bias.data[3] = -math.inf
    assert fit(model, [(x, y % 3) for x, y in DATA], optimizer="sgd", save=tmp_path).status == "finished"


def test_a_validation_that_is_not_finite_is_said():
    val = [(DATA[0][0] * math.nan, DATA[0][1])]
    with pytest.warns(Notice) as caught:
        fit(mlp(), DATA, val=val, epochs=2, best="min:val_loss")
    assert [str(each.message).split(".")[0] for each in caught] == [
        "val_loss is nan after step 8",
        "val_loss was never a number, so the model has the last weights",
    ]
