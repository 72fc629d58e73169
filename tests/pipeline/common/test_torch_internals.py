"""Every private name of torch exists, and a release without one loses only the part that needs it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import dlnb.pipeline.api  # Imported while every name is there, for the tests that follow these.
from dlnb.core.private_names import PrivateNames
from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common import torch_internals as internals
from dlnb.pipeline.data.batch_maker import BatchMaker
from dlnb.pipeline.data.feed import Feed
from tests.support.plain import Apply, assert_same, assert_trains_like_the_plain_loop, batches, fit, mlp, sgd

GROUPS = {name: each for name, each in vars(internals).items() if isinstance(each, PrivateNames)}


@pytest.fixture
def remove(monkeypatch):
    def remove(name):
        gone = PrivateNames("torch", GROUPS[name].purpose, gone="torch._removed", **GROUPS[name].paths)
        monkeypatch.setattr(GROUPS[name], "__dict__", vars(gone))

    return remove


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x, labels):
        return F.cross_entropy(self.layers(x), labels)


@pytest.mark.parametrize("name", GROUPS)
def test_each_name_exists(name):
    assert GROUPS[name].problem == ""


def test_so_do_the_base_classes_and_attributes():
    assert all(issubclass(kind, internals.BatchNorm) for kind in (nn.BatchNorm3d, nn.SyncBatchNorm))
    assert issubclass(nn.InstanceNorm1d, internals.RunningStatsNorm) and issubclass(nn.AlphaDropout, internals.Dropout)
    assert not any(issubclass(nn.LayerNorm, kind) for kind in (internals.RunningStatsNorm, internals.Dropout))
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("cache", torch.ones(1), persistent=False)
    assert list(internals.non_persistent_buffers(layer)) == ["cache"]
    assert {"_modules", "_parameters", "_buffers"} <= vars(layer).keys()
    assert hasattr(layer.state_dict(), internals.LAYER_VERSIONS)
    torch.optim.lr_scheduler.StepLR(optimizer := sgd(layer), 1)
    optimizer.step()
    assert hasattr(optimizer, internals.STEPPED) and hasattr(optimizer.step, internals.SCHEDULERS_WRAPPER)
    getattr(iter(DataLoader([1], num_workers=1)), internals.STOP_WORKERS)()
    assert hasattr(torch, internals.DATA_SETTER_CHECK)
    assert all(hasattr(torch.Tensor, name) for name in internals.GRADIENT)
    (hooked := torch.optim.SGD(mlp().parameters())).register_step_pre_hook(print)
    assert any(table for name, table in vars(hooked).items() if name.endswith(internals.HOOK_TABLES))


def test_views_have_the_storage_of_their_base():
    tensor, other = torch.ones(4), torch.ones(4)
    keys = [autograd_graphs.storage(each) for each in (tensor, other, tensor[1:], other.detach())]
    assert keys[0] == keys[2] != keys[1] == keys[3]


@pytest.mark.parametrize("name", GROUPS)
def test_fit_gives_the_plain_loops_result_without(name, remove):
    remove(name)
    assert_trains_like_the_plain_loop(mlp(), batches(), clip=0.1)
    if name not in ("BLOCK_CALLS", "WEIGHT_HOOKS"):
        assert_trains_like_the_plain_loop(mlp(), batches(), stages=2, chunks=3, schedule="zero-bubble")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RANDOM_OPS", {"background": True}),
        ("RANDOM_OPS", {"check": True}),
        ("BLOCK_CALLS", {"stages": 2}),
        ("BLOCK_CALLS", {"recompute": "always"}),
        ("BLOCK_CALLS", {"memory": "1GB"}),
        ("WEIGHT_HOOKS", {"chunks": 2}),
        ("SAVED_TENSORS", {"memory": "1GB"}),
        ("LOSS_NODES", {"chunks": 2}),
        ("PIPELINING", {"engine": "distributed"}),
        ("OPTIMIZER_HOOKS", {"engine": "distributed"}),
    ],
)
def test_the_part_that_needs_a_missing_name_is_refused(name, options, remove):
    remove(name)
    data = [{"x": x, "labels": labels} for x, labels in batches()]
    with pytest.raises(dlnb.Error, match=f"can't {GROUPS[name].purpose} with torch .*_removed"):
        fit(OwnLoss(), data, loss=None, **options)


def test_a_renamed_loss_node_does_not_pass_the_check(monkeypatch):
    monkeypatch.setattr(internals, "_LINEAR", tuple(name for name in internals._LINEAR if name != "Mul"))
    assert not internals.LOSS_NODES.probe()


def test_dropout_is_recomputed_with_its_own_mask_without_the_dispatch_key(remove):
    remove("RANDOM_OPS")
    models = {recompute: mlp(nn.Dropout()) for recompute in ("never", "always")}
    for recompute, model in models.items():
        fit(model, batches(), optimizer=sgd(model), stages=2, chunks=3, seed=1, recompute=recompute)
    assert_same(*models.values())


def test_trials_leave_overwritten_weights_as_they_were_without_dispatch_modes(remove):
    remove("DISPATCH_MODE")
    model, untried = mlp(Apply(lambda x: (model[0].bias.data.add_(1), x)[1])), mlp(nn.Identity())
    assert dlnb.plan(model, batches(), loss="cross_entropy", stages=2).chunks == 1
    assert_same(model, untried)


def test_trials_leave_zero_weights_at_zero_without_dispatch_modes(remove):
    remove("DISPATCH_MODE")
    assert_trains_like_the_plain_loop(mlp(nn.LayerNorm(8)), batches())


def test_a_plan_says_when_it_could_not_count_activations(remove, monkeypatch):
    remove("SAVED_TENSORS")
    monkeypatch.setattr(autograd_graphs, "saved_by", None)
    notes = dlnb.plan(mlp(), batches(), loss="cross_entropy").notes
    assert any("leaves out the activations" in note.text for note in notes)


def test_a_position_among_persistent_workers_does_not_count_as_restored_if_they_are_unreadable(remove):
    remove("PERSISTENT_WORKERS")
    feed = Feed(
        DataLoader(batches(), None, num_workers=1, persistent_workers=True),
        BatchMaker((), torch.float64, None),
        saved=True,
    )
    assert "can't restore persistent workers" in feed.restore(feed.position())
