import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dlnb.core.errors import Notice
from tests.support.plain import assert_same, batches, both_engines, fit, mlp, sgd
from tests.support.plain import assert_trains_like_the_plain_loop as check


@pytest.mark.parametrize("recompute", ["auto", "always"])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_auto_keeps_the_batch_whole(recompute, momentum):
    run = check(mlp(nn.BatchNorm1d(8, momentum=momentum)), batches(), balance=[3, 3], recompute=recompute)
    assert run.plan.chunks == 1


def test_one_layer_in_two_stages():
    norm = nn.BatchNorm1d(8)
    check(mlp(norm, nn.Tanh(), norm), batches(), balance=[3, 5])


def test_a_frozen_one_stays_frozen_and_allows_chunks():
    model = mlp(nn.BatchNorm1d(8))
    model[2].eval()
    check(model, batches(), stages=2, chunks=4)


@pytest.mark.parametrize("recompute", ["never", "always"])
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@both_engines
def test_chunks_normalise_alone_and_statistics_are_the_whole_batchs(recompute, schedule):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 4)).double()
    data = [(torch.randn(11, 2, 3, 3).double(), torch.randint(4, (11,))) for _ in range(3)]
    reference = copy.deepcopy(model)

    def loss(output, target):  # Needs an extra forward pass under 1f1b.
        return F.cross_entropy(output, target) ** 2

    optimizer, norm = sgd(reference), reference[1]
    for x, y in data:
        optimizer.zero_grad()
        hidden = reference[0](x)
        norm(hidden.detach())
        parts = [F.batch_norm(part, None, None, norm.weight, norm.bias, True) for part in hidden.tensor_split(3)]
        loss(reference[2:](torch.cat(parts)), y).backward()
        optimizer.step()
    with pytest.warns(Notice, match="3 chunks.*BatchNorm") as caught:
        options = {"balance": [2, 2], "chunks": 3, "recompute": recompute, "schedule": schedule}
        fit(model, data, loss=loss, optimizer=sgd(model), **options)
    assert len(caught) == 1
    assert_same(model, reference)
    assert model[1].num_batches_tracked == 3
    assert model[1].track_running_stats
    assert not model[1]._forward_pre_hooks


def test_no_chunk_is_a_single_row():
    with pytest.warns(Notice, match="BatchNorm"):
        run = fit(mlp(nn.BatchNorm1d(8)), batches(12, 5, 3), chunks=4)
    assert len(run.losses) == 3


def test_where_only_chunks_fit_auto_refuses_and_names_them(monkeypatch):
    monkeypatch.setattr("dlnb.pipeline.memory.budget.free_on", lambda _: 60_000)
    with pytest.raises(ValueError, match="Chunks would fit, but they change the result: BatchNorm") as caught:
        fit(mlp(nn.BatchNorm1d(8)), batches(512))
    with pytest.warns(Notice, match="BatchNorm"):
        run = fit(mlp(nn.BatchNorm1d(8)), batches(512), chunks=int(re.search(r"chunks=(\d+)", str(caught.value))[1]))
    assert 1 < run.plan.chunks < 64
