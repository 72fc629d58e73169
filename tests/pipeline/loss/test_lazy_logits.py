"""A language model's logits are computed in slices, and the result is the plain loop's whatever it does with them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dlnb.pipeline.loss import lazy_logits
from tests.support import fake_devices, zoo
from tests.support.plain import assert_same, fit, sgd

WORDS = 60


@pytest.fixture(autouse=True)
def computed(monkeypatch):
    """The numbers of tokens whose logits were computed at once."""
    sizes, linear = [], F.linear

    def counting(x, weight, bias=None):
        if len(weight) == WORDS:
            sizes.append(x.shape[:-1].numel())
        return linear(x, weight, bias)

    monkeypatch.setattr(lazy_logits, "_FEWEST_WORDS", WORDS)
    monkeypatch.setattr("dlnb.pipeline.memory.budget._LOGIT_BYTES", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(F, "linear", counting)
    return sizes


class Model(nn.Module):
    def __init__(self, loss, tied=False):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, 8), nn.Linear(8, WORDS)
        self.head.weight, self.loss = self.embed.weight if tied else self.head.weight, loss

    def forward(self, input_ids, labels):
        logits = self.head(self.body(self.embed(input_ids)).tanh())
        return {"loss": self.loss(logits, labels), "logits": logits}


def texts():
    ids = torch.randint(WORDS, (2, 4, 15))
    return [{"input_ids": each, "labels": each.masked_fill(each < 9, -100)} for each in ids]


def flat(logits, labels, **options):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.reshape(-1), **options)


def masked(logits, labels):
    earlier = logits.view(-1, WORDS)
    logits[..., 0] = -9.0
    return F.cross_entropy(earlier, labels.view(-1))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


IN_SLICES = {
    "flat": flat,
    "shifted": lambda logits, labels: flat(logits[..., :-1, :].contiguous().double(), labels[..., 1:]),
    "capped": lambda logits, labels: flat(3 * torch.tanh(logits / 3), labels, label_smoothing=0.1),
    "transposed": lambda logits, labels: F.cross_entropy(logits[:, 1:].transpose(1, 2), labels[:, 1:]),
    "summed": lambda logits, labels: flat(logits, labels, reduction="sum") / 50,
    "by token": lambda logits, labels: flat(logits, labels, reduction="none").square().mean(),
}
WHOLE = {
    "z-loss": lambda logits, labels: flat(logits, labels) + logits.logsumexp(-1).square().mean() / 100,
    "class weights": lambda logits, labels: flat(logits, labels, weight=torch.arange(1.0, WORDS + 1).double()),
    "some words": lambda logits, labels: flat(logits[..., 1:], labels.clamp(max=WORDS - 2)),
    "written to": masked,
    "a custom function": lambda logits, labels: flat(Doubled.apply(logits), labels),
    "a custom function beside it": lambda logits, labels: flat(logits, labels) + Doubled.apply(logits).square().mean(),
    "written to after a copy": lambda logits, labels: flat((logits / 2, logits.__setitem__(0, -5.0))[0], labels),
    "as a keyword": lambda logits, labels: (
        F.cross_entropy(input=logits.flatten(0, 1), target=labels.flatten()) / 2 + logits.mean()
    ),
}


def train(model, computed, **options):
    reference, data = copy.deepcopy(model), texts()
    run = fit(model, data, loss=None, optimizer=sgd(model), recompute="always", val=data[:1], **options)
    most, optimizer, losses = max(computed), sgd(reference), []
    for batch in data:
        optimizer.zero_grad()
        losses.append(reference(**batch)["loss"])
        losses[-1].backward()
        optimizer.step()
    assert_same(run.losses, [loss.item() for loss in losses])
    assert_same(model, reference)
    assert_same(run.history[-1]["val_loss"], reference(**data[0])["loss"].item())
    return most


@pytest.mark.parametrize("name", IN_SLICES)
@pytest.mark.parametrize("tied", [False, True])
def test_a_cross_entropy_never_has_all_the_logits(name, tied, computed):
    most = train(Model(IN_SLICES[name], tied).double(), computed)
    assert most <= 16 or name in ("summed", "by token")  # For these, validation first tries how they add up.
    assert 16 in computed


@pytest.mark.parametrize("name", WHOLE)
def test_anything_else_gets_the_real_logits(name, computed):
    assert train(Model(WHOLE[name]).double(), computed) == 60


def test_a_tied_head_on_another_device_in_chunks(computed, monkeypatch):
    fake_devices.install(monkeypatch)
    train(Model(flat, tied=True).double(), computed, devices=["cpu:0", "cpu:1"], chunks=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_hugging_faces_losses(name, monkeypatch):
    monkeypatch.setattr("dlnb.pipeline.runtime.chunk.is_head", lambda module: module is model.lm_head)
    monkeypatch.setattr(lazy_logits.Head, "_compute", None)
    model, data = zoo.pretrained_kind(name)
    reference = copy.deepcopy(model)
    run = fit(model, data, loss=None, optimizer=sgd(model), recompute="always", stages=2, chunks=2, check=True)
    assert_same(run.losses, zoo.own_loop(reference, data), 2e-6)
    assert_same(model, reference, 2e-6)
