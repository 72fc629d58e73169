import copy
import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dlnb
from tests.support import zoo
from tests.support.plain import Apply, assert_same, batches, both_engines, every_layout, fit, mlp


@pytest.mark.filterwarnings("ignore:With . chunks")
@every_layout
@both_engines
def test_it_passes_says_how_it_compared_and_changes_nothing(layout, capsys):
    def train(**options):
        torch.manual_seed(1)
        model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.5), Apply(lambda x: x + torch.randn_like(x)))
        fit(model, DataLoader(TensorDataset(*batches(30)[0]), 10, shuffle=True), **layout, **options)
        return model, torch.get_rng_state()

    (checked, after), (unchecked, expected) = train(check=True, progress=True), train()
    report = (
        r"Check passed: .* worst gradient is that of \d\.\w+, .*dropout off and BatchNorm on its running statistics"
    )
    assert re.search(report, capsys.readouterr().out)
    assert_same(checked, unchecked, 0)
    assert torch.equal(after, expected)


def test_a_plain_step_that_runs_out_of_memory_is_tried_on_fewer_rows(capsys):
    def at_most_ten_rows(x):
        if len(x) > 10:
            raise torch.OutOfMemoryError
        return x

    model, reference = mlp(Apply(at_most_ten_rows)), mlp(nn.Identity())
    run = fit(model, batches(16), chunks=2, check=True, progress=True)
    assert re.search("Check passed: .* on 2 of the batch's 16 rows", capsys.readouterr().out)
    assert_same(run.losses, fit(reference, batches(16)).losses)
    assert_same(model, reference)


def test_it_stops_on_a_mismatch_and_names_the_worst_weight():
    def clipped(x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient / gradient.norm())
        return x

    model, data = mlp(Apply(clipped)), iter(batches())
    before = copy.deepcopy(model)
    with pytest.raises(dlnb.Error, match=r"check failed.*worst gradient is that of 0\.(weight|bias).*chunks=1"):
        fit(model, data, chunks=3, check=True)
    assert_same(model, before, 0)
    assert len(fit(model, data, chunks=1, check=True).losses) == 3


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_rounding_is_no_mismatch(precision):
    model, data = zoo.pretrained_kind("bert", dropout=0.1)
    plan = dlnb.plan(model.float(), data, devices="cpu", stages=2, chunks=3, precision=precision, check=True)
    assert plan.notes[-1].text.startswith("Check passed")
