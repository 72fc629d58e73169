"""What every trainer does: the model's own train(), set_epoch, schedule-free optimizers, and timm's schedulers."""

import copy
import importlib
import os
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, TensorDataset

import dlnb
from dlnb.core.errors import Notice
from tests.support.plain import assert_same, batches, both_engines, fit, mlp, plain_loop, sgd

X, Y = batches(20)[0]
VAL = batches(9, seed=7)


def val_loss(model):
    with torch.no_grad():
        return F.cross_entropy(model.eval()(VAL[0][0]), VAL[0][1]).item()


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[2].eval()
        return self


@both_engines
def test_the_models_own_train_is_called_and_the_users_eval_mode_stays():
    model, reference = (FrozenNorm(*mlp(nn.BatchNorm1d(8), nn.Dropout(0.9))) for _ in range(2))
    model[3].eval()
    reference.train()[3].eval()
    plain_loop(reference, batches(), F.cross_entropy, sgd(reference), epochs=2)
    fit(model, batches(), optimizer=sgd(model), epochs=2, val=VAL, stages=2)
    assert_same(model, reference)
    assert [layer.training for layer in model[1:4]] == [True, True, False]


class Merging(nn.Linear):
    """Adds its adapter to its weight in eval mode, as loralib's layers do."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(8, 8)
        self.delta, self.merged = nn.Parameter(torch.randn(8, 8) / 8), False
        self.weight.requires_grad = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight if self.merged else self.weight + self.delta, self.bias)


@both_engines
def test_train_is_called_again_after_each_validation():
    model, reference = mlp(Merging()), mlp(Merging())
    optimizer, expected = sgd(reference), []
    for _ in range(3):
        plain_loop(reference.train(), batches(), F.cross_entropy, optimizer)
        expected.append(val_loss(reference))
    run = fit(model, batches(), optimizer=sgd(model), epochs=3, val=VAL, stages=2)
    assert_same([record["val_loss"] for record in run.history[2::3]], expected)
    assert_same(model, reference.train())


@pytest.mark.slow
def test_a_pretrained_model_that_peft_has_wrapped_is_put_in_train_mode():
    peft, seen = pytest.importorskip("peft"), []
    model = peft.get_peft_model(mlp(nn.Dropout()).eval(), peft.LoraConfig(target_modules=["0"]))
    before = [layer.training for layer in model.modules()]
    fit(model, batches(), callbacks=[lambda *_: seen.extend(layer.training for layer in model.modules())])
    assert set(seen) == {True} and [layer.training for layer in model.modules()] == before


def test_a_pretrained_part_that_is_trained_in_eval_mode_is_named():
    class Pretrained(nn.Linear):
        @classmethod
        def from_pretrained(cls):
            part = cls(8, 8)
            part.config = {}
            return part.eval()

    with pytest.warns(Notice, match="2 is trained in eval mode.*call model.train"):
        fit(model := mlp(Pretrained.from_pretrained()), batches())
    fit(model.train(), batches())
    fit(mlp(Pretrained.from_pretrained().requires_grad_(False)), batches())


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((X[n], Y[n]) for n in torch.randperm(20, generator=torch.Generator().manual_seed(self.epoch)))


def by_epoch(kind):
    """A loader, and the part of it that takes the epoch."""
    rows = TensorDataset(X, Y)
    sampler = DistributedSampler(rows, num_replicas=1, rank=0)
    if kind == "dataset":
        return DataLoader(stream := Stream(), 5), stream
    if kind == "sampler":
        return DataLoader(rows, 5, sampler=sampler), sampler
    return DataLoader(rows, batch_sampler=BatchSampler(sampler, 5, False)), sampler


@pytest.mark.parametrize("kind", ["sampler", "batch sampler", "dataset"])
@pytest.mark.parametrize("split", ["at once", "two calls", 4, 6])
def test_set_epoch_is_called(tmp_path, kind, split):
    reference, (loader, part) = mlp(), by_epoch(kind)
    optimizer = sgd(reference)
    for epoch in range(3):
        part.set_epoch(epoch)
        plain_loop(reference, loader, F.cross_entropy, optimizer)
    model = mlp()
    optimizer, options = sgd(model), {"epochs": 3}
    if split == "two calls":
        fit(model, by_epoch(kind)[0], optimizer=optimizer)
        options = {"epochs": 2}
    elif split != "at once":
        fit(first := mlp(), by_epoch(kind)[0], optimizer=sgd(first), steps=split, save=tmp_path)
        options |= {"save": tmp_path, "resume": True}
    fit(model, by_epoch(kind)[0], optimizer=optimizer, **options)
    assert_same(model, reference)


@both_engines
def test_a_schedule_free_optimizer_is_in_eval_mode_to_validate_to_save_and_at_the_end(tmp_path):
    def schedule_free(model):
        return pytest.importorskip("schedulefree").AdamWScheduleFree(model.parameters(), 0.3)

    reference, losses, scores, weights = mlp(), [], [], []
    optimizer = schedule_free(reference)
    for _ in range(4):
        optimizer.train()
        losses += plain_loop(reference.train(), batches(), F.cross_entropy, optimizer)
        optimizer.eval()
        scores.append(val_loss(reference))
        weights.append(copy.deepcopy(reference))
    model, options = mlp(), {"val": VAL, "stages": 2, "save": tmp_path, "best": "min:val_loss"}
    fit(model, batches(), optimizer=schedule_free(model), epochs=2, **options)
    model = mlp(seed=5)
    run = fit(model, batches(), optimizer=schedule_free(model), epochs=4, resume=True, **options)
    assert_same(run.losses, losses)
    assert_same([record["val_loss"] for record in run.history[2::3]], scores)
    assert_same(model, weights[scores.index(min(scores))])
    assert_same(dlnb.load(tmp_path, mlp()), model)
    fit(model := mlp(), batches(), optimizer=schedule_free(model), epochs=4, stages=2)
    assert_same(model, reference)


@both_engines
def test_a_callback_sees_the_weights_that_a_schedule_free_optimizer_was_validated_with():
    model, exported = mlp(), []
    optimizer = pytest.importorskip("schedulefree").AdamWScheduleFree(model.parameters(), 0.3)
    export = lambda _, logs: "val_loss" in logs and exported.append(copy.deepcopy(model.state_dict()))  # noqa: E731
    run = fit(model, batches(), optimizer=optimizer, steps=5, val=VAL, callbacks=[export], stages=2)
    for weights, step in zip(exported, (3, 5), strict=True):
        model.load_state_dict(weights)
        assert_same(val_loss(model), run.history[step - 1]["val_loss"])


@pytest.fixture
def timm_schedulers(monkeypatch):
    """Without timm's __init__, which imports torchvision."""
    folder = Path(sys.prefix, "timm", "timm")
    if not folder.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("timm is not installed. `make test` installs it")
    package = types.ModuleType("timm")
    package.__path__ = [str(folder)]
    monkeypatch.setitem(sys.modules, "timm", package)
    yield importlib.import_module("timm.scheduler")
    for name in [name for name in sys.modules if name.startswith("timm.")]:
        del sys.modules[name]


TIMM = {
    "by epoch": lambda timm, opt: timm.CosineLRScheduler(opt, 5, warmup_t=2, warmup_lr_init=0.01),
    "by step": lambda timm, opt: timm.CosineLRScheduler(opt, 15, warmup_t=4, warmup_lr_init=0.01, t_in_epochs=False),
    "plateau": lambda timm, opt: timm.PlateauLRScheduler(opt, patience_t=1, threshold=0.5, mode="min"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", TIMM)
@pytest.mark.parametrize("split", ["at once", "two calls", "resumed"])
def test_timms_schedulers_are_stepped_as_timms_own_loop_does(tmp_path, timm_schedulers, kind, split):
    def set_up(seed=1):
        optimizer = sgd(model := mlp(seed=seed))
        return model, {"optimizer": optimizer, "lr_scheduler": TIMM[kind](timm_schedulers, optimizer), "val": VAL}

    reference, own = set_up()
    rates, scheduler = [], own["lr_scheduler"]
    for epoch in range(5):
        for batch in batches():
            rates.append(own["optimizer"].param_groups[0]["lr"])
            plain_loop(reference, [batch], F.cross_entropy, own["optimizer"])
            scheduler.step_update(len(rates))
        scheduler.step(epoch + 1, val_loss(reference))
    model, options = set_up()
    if split != "at once":
        fit(model, batches(), epochs=2, save=tmp_path, **options)
    if split == "resumed":
        model, options = set_up(seed=5)
        options |= {"save": tmp_path, "resume": True}
    run = fit(model, batches(), epochs=3 if split == "two calls" else 5, **options)
    assert len(set(rates)) > 1 and [record["lr"] for record in run.history] == rates[-len(run.history) :]
    assert_same(model, reference)
