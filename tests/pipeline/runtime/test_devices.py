"""Where inputs, labels and weights land. Each test runs on fake devices, and on GPUs where there are any."""

import copy
import functools
import random
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dlnb
from dlnb.core.errors import Notice
from dlnb.pipeline.common import devices as known_devices
from tests.support import fake_devices, zoo
from tests.support.plain import (
    Apply,
    Recurrent,
    Tripwire,
    assert_same,
    assert_trains_like_the_plain_loop,
    batches,
    fit,
    mlp,
    plain_loop,
    sgd,
)


@pytest.fixture(params=["fake", "cuda", "cpu and cuda"])
def pair(request, monkeypatch):
    if request.param == "fake":
        fake_devices.install(monkeypatch)
        return ["cpu:0", "cpu:1"]
    names = ["cuda:0", "cuda:1"] if request.param == "cuda" else ["cpu", "cuda:0"]
    if torch.cuda.device_count() <= torch.device(names[1]).index:
        pytest.skip(f"needs {names[1]}")
    return names


class Witness(nn.Linear):
    def forward(self, value):
        result = super().forward(value)
        self.seen["input"].add(str(value.device))
        self.seen["result"].add(str(result.device))
        return result


def witnesses():
    model = nn.Sequential(Witness(6, 6), nn.Tanh(), Witness(6, 6), nn.Tanh(), Witness(6, 4)).double()
    for layer in model[::2]:
        layer.seen = defaultdict(set)
    return model


def test_the_fake_devices_refuse_to_mix():
    first, second = (fake_devices.to(torch.ones(2), name) for name in ("cpu:0", "cpu:1"))
    for other in (second, torch.ones(2)):
        with pytest.raises(RuntimeError, match="got tensors on"):
            first + other


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize("recompute", ["never", "always"])
def test_inputs_labels_and_a_shared_weight(pair, schedule, recompute):
    model, labels = witnesses(), set()
    model[2].weight = model[0].weight
    identities = list(model.parameters())

    def loss(output, target):
        labels.add((str(output.device), str(target.device)))
        return F.cross_entropy(output, target)

    options = {"devices": pair, "balance": [2, 3], "chunks": 3, "schedule": schedule, "recompute": recompute}
    # In a trial, a layer runs where its weight is.
    options["callbacks"] = lambda _, logs: logs["step"] == 1 and [layer.seen.clear() for layer in model[::2]]
    run = assert_trains_like_the_plain_loop(model, batches(), loss, clip=0.1, val=batches(), **options)
    assert run.plan.devices == tuple(pair)
    for layer, device in zip(model[::2], [pair[0], pair[1], pair[1]], strict=True):
        assert layer.seen == {"input": {device}, "result": {device}}
    assert labels == {("cpu", "cpu"), (pair[1], pair[1])}  # The plain loop's, and ours.
    assert model[2].weight is model[0].weight
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), identities, strict=True))
    assert {str(weight.device) for weight in identities} == {"cpu"}


def test_class_weights_go_to_the_last_stage_and_come_back(pair):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4]).double())
    assert_trains_like_the_plain_loop(mlp(), batches(), loss, devices=pair, chunks=3, val=batches())
    assert str(loss.weight.device) == "cpu"


def test_several_inputs_all_reach_the_first_stage(pair):
    model = nn.Sequential(nn.Bilinear(6, 6, 6).double(), *mlp())
    reference, data = copy.deepcopy(model), [(x, x.flip(1), y) for x, y in batches()]
    fit(model, data, devices=pair, chunks=2)
    optimizer = torch.optim.AdamW(reference.parameters())
    for first, second, target in data:
        optimizer.zero_grad()
        F.cross_entropy(reference[1:](reference[0](first, second)), target).backward()
        optimizer.step()
    assert_same(model, reference)


def test_optimizer_state_and_buffers_follow_their_weights_through_splits_and_a_resume(pair, tmp_path):
    model, reference = mlp(nn.BatchNorm1d(8)), mlp(nn.BatchNorm1d(8))
    model[0].bias = reference[0].bias = None
    first = fit(model, batches(), devices=pair, balance=[1, 5])
    fit(model, batches(), optimizer=first.optimizer, devices=pair, balance=[4, 2], save=tmp_path)
    run = fit(model, batches(), epochs=2, devices=pair[::-1], save=tmp_path, resume=True)
    optimizer = torch.optim.AdamW(reference.parameters())
    plain_loop(reference, batches(), F.cross_entropy, optimizer, epochs=3)
    assert_same(model, reference)
    assert_same(run.optimizer, optimizer)
    plain_loop(model, batches(), F.cross_entropy, run.optimizer)  # Both are at home, and work there.


@pytest.mark.parametrize(("schedule", "order"), [("1f1b", [0, 0, 1, 1]), ("interleaved", [0, 1, 0, 1])])
def test_more_stages_than_devices_share_them(pair, schedule, order):
    run = assert_trains_like_the_plain_loop(mlp(), batches(), devices=pair, stages=4, chunks=3, schedule=schedule)
    assert run.plan.devices == tuple(pair[number] for number in order)


def test_a_model_with_skips_masks_positions_and_a_tied_head(pair):
    model, data, seen = zoo.Writer().double(), zoo.texts(), []
    reference = copy.deepcopy(model)

    def val(model):
        seen.append({str(weight.device) for weight in model.parameters()})
        return {"score": model(**data[0])}

    run = fit(model, data, loss=None, optimizer=sgd(model), devices=pair, chunks=2, val=val, check=True)
    assert_same(run.losses, zoo.own_loop(reference, data))
    assert_same(model, reference)
    assert_same(run.history[-1]["score"], reference.eval()(**data[0]).item())
    assert seen == [set(pair)]


def test_gpipe_puts_each_partition_on_its_device(pair):
    model = witnesses()
    model[2].weight = model[0].weight
    reference, (x, _) = copy.deepcopy(model), batches()[0]
    output = dlnb.GPipe(model, [2, 3], devices=pair, chunks=3)(x)
    output.square().sum().backward()
    reference(x).square().sum().backward()
    assert [str(output.device), *model[0].seen["input"], *model[2].seen["result"]] == [pair[1], *pair]
    assert_same(*([weight.grad.cpu() for weight in each.parameters()] for each in (model, reference)))


def test_dropout_is_recomputed_with_the_same_mask_on_each_device(pair):
    def losses(recompute):
        model = mlp(nn.Dropout(0.5), nn.Dropout(0.5))
        return fit(model, batches(), devices=pair, balance=[3, 4], chunks=3, seed=1, recompute=recompute).losses

    assert losses("always") == losses("never")


def test_a_failed_run_brings_the_model_home(pair):
    model = mlp(Tripwire(1, lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        fit(model, batches(), devices=pair)
    assert model(batches()[0][0]).device == torch.device("cpu")


def test_a_model_whose_home_has_no_room_ends_on_the_cpu(pair, monkeypatch):
    model, relocate = mlp(), known_devices.relocate
    for weight in model.parameters():
        relocate(weight, weight.detach().to(pair[1]))

    def full(tensor, moved):
        if str(moved.device) == pair[1] and dlnb.last_run() is not before:
            raise torch.OutOfMemoryError
        relocate(tensor, moved)

    before = dlnb.last_run()
    monkeypatch.setattr(known_devices, "relocate", full)
    with pytest.warns(Notice, match="on the CPU now"):
        fit(model, batches(), devices=pair, balance=[2, 3])
    assert {str(weight.device) for weight in model.parameters()} == {"cpu"}


def test_a_model_that_ram_has_no_room_for_stays_on_its_devices(pair, monkeypatch):
    model, reference = mlp(), mlp()
    monkeypatch.setattr(known_devices, "free_memory", lambda: 100)
    with pytest.warns(Notice, match="stays on the run's devices"):
        run = fit(model, batches(), optimizer=sgd(model), devices=pair, balance=[2, 3])
    assert str(model[-1].weight.device) == pair[1]
    assert_same(run.losses, plain_loop(reference, batches(), F.cross_entropy, sgd(reference)))
    assert_same([weight.detach().cpu() for weight in model.parameters()], list(reference.parameters()))


def test_the_scales_of_a_4_bit_weight_move_with_it(pair):
    import bitsandbytes

    layer = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu")
    scales = layer.weight.quant_state
    known_devices.Placement([layer], None).place([(layer.parameters(), torch.device(pair[1]))])
    assert {str(each.device) for each in (layer.weight, scales.absmax)} == {pair[1]}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layers_own_checkpointing_repeats_its_dropout(pair, reentrant):
    def layer(x):
        return F.dropout(x, 0.4).sin()

    def losses(function):
        return fit(mlp(Apply(function)), batches(), devices=pair, balance=[2, 4], chunks=3, seed=1).losses

    expected = losses(lambda x: (random.random(), layer(x))[1])  # Seeded alike, by the shared generators.
    assert_same(losses(lambda x: checkpoint(layer, x, use_reentrant=reentrant)), expected)


def test_an_lstms_dropout_is_recomputed_with_the_same_mask(pair):
    if pair[0] == "cpu:0":
        pytest.skip("An LSTM makes its first state on the plain CPU.")
    model = mlp(Recurrent(8, 8, 2, batch_first=True, dropout=0.5))

    def losses(recompute):
        options = {"devices": pair, "balance": [2, 4], "chunks": 3, "seed": 1, "recompute": recompute}
        return fit(copy.deepcopy(model), batches(), **options).losses

    assert_same(losses("always"), losses("never"))


@pytest.mark.slow
def test_dropout_on_the_second_device_does_not_look_unrepeatable(pair):
    options = {"loss": None, "devices": pair, "chunks": 2, "recompute": "always", "check": True}
    assert fit(zoo.Writer(dropout=0.3).double(), zoo.texts(), **options).status == "finished"


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("last", [0, 1], ids=["gloo on one GPU", "NCCL"])
def test_processes_on_gpus(last, stages):
    if torch.cuda.device_count() <= last:
        pytest.skip(f"needs cuda:{last}")
    model = mlp(nn.Linear(8, 8)).cuda()
    model[3].weight = model[2].weight
    weights, data = torch.rand(4).double().cuda(), [(x.cuda(), y.cuda()) for x, y in batches(11, 11, 11, 4)]
    loss = functools.partial(F.cross_entropy, weight=weights)
    options = {"devices": ["cuda:0", f"cuda:{last}"], "stages": stages, "chunks": 4, "engine": "distributed"}
    assert_trains_like_the_plain_loop(model, data, loss, clip=0.1, val=data, **options)
    assert all(weight.is_cuda for weight in model.parameters())
