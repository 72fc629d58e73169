"""The tensors that a graph keeps, read as this torch shows them and as torch 2.8 does."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dlnb.pipeline.common import autograd_graphs, torch_internals
from tests.support.plain import assert_same


@pytest.fixture(autouse=True, params=["own", "older"])
def reading(request, monkeypatch):
    if request.param == "older":
        monkeypatch.setattr(torch_internals, "_shows_data", lambda slot: False)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(2 * x, None)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


def test_it_is_what_torch_hands_to_a_pack_hook():
    layers = nn.Sequential(nn.Linear(6, 40), nn.LayerNorm(40, bias=False), nn.GELU(), nn.Linear(40, 9), nn.Tanh())
    x, packed = torch.randn(32, 6), []

    def forward():
        return Square.apply(layers(x))[torch.arange(5), torch.arange(5)].exp()

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(tensor) or tensor, lambda same: same):
        forward()
    found = list(autograd_graphs.saved([forward()]))
    assert sorted(each.shape for each in found) == sorted(each.shape for each in packed)
    assert (
        autograd_graphs.size(found, layers.parameters())
        == autograd_graphs.size(packed, layers.parameters())
        > 2 * 32 * 40 * 4
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_that_checkpoints_itself_is_not_run_by_it(reentrant):
    measured, x = nn.Sequential(nn.Linear(6, 40), nn.BatchNorm1d(40), nn.Linear(40, 3)), torch.randn(32, 6)
    plain = copy.deepcopy(measured)
    for model in (measured, plain):
        output = checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)
        if model is measured:
            assert autograd_graphs.size(autograd_graphs.saved([output]), [x]) == 0
        output.square().sum().backward()
    assert_same(measured, plain, 0)
    assert_same([each.grad for each in measured.parameters()], [each.grad for each in plain.parameters()], 0)


def test_an_overwritten_tensor_is_still_reported_by_the_backward_pass():
    output = torch.randn(8, requires_grad=True).exp().add_(1)
    list(autograd_graphs.saved([output]))
    with pytest.raises(RuntimeError, match="inplace operation"):
        output.sum().backward()
