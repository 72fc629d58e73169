import copy
import math
import multiprocessing
import threading
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import dlnb
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.split.blocks import has_hooks
from tests.support.plain import (
    Apply,
    Tripwire,
    assert_same,
    batches,
    both_engines,
    every_layout,
    fit,
    mlp,
    plain_loop,
    sgd,
)


def explode(_):
    raise ZeroDivisionError("mine")


def frames(caught):
    return [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]


def assert_left_after_two_steps(model, *middle):
    reference = mlp(*middle)
    plain_loop(reference, batches()[:2], F.cross_entropy, sgd(reference))
    assert_same(model, reference)
    assert (dlnb.last_run().status, len(dlnb.last_run().losses)) == ("failed", 2)
    assert not any(map(has_hooks, model.modules()))


@every_layout
@pytest.mark.parametrize("value", [math.nan, math.inf])
@both_engines
def test_a_loss_that_is_not_finite_never_reaches_the_weights(layout, value):
    model, data = mlp(), batches()
    data[2][0][7] = value
    with pytest.raises(FloatingPointError, match="The loss is nan at step 3") as caught:
        fit(model, data, optimizer=sgd(model), **layout)
    assert isinstance(caught.value, dlnb.Error)
    assert_left_after_two_steps(model)


@every_layout
def test_a_gradient_that_is_not_finite_is_named(layout):
    # The loss stays finite: only the slope of a root at zero is not.
    model = mlp(Apply(lambda x: x + (0 * x).sqrt() if len(dlnb.last_run().losses) == 2 else x))
    fit(mlp(), batches(1))  # So that the trials don't see an earlier test's run.
    with pytest.raises(FloatingPointError, match="gradient of 0.weight is not finite at step 3"):
        fit(model, batches(), optimizer=sgd(model), clip=100, **layout)
    assert_left_after_two_steps(model, nn.Identity())


@pytest.mark.filterwarnings("ignore:With 2 chunks")
@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("action", [explode, lambda x: x * math.nan], ids=["error", "nan"])
def test_a_failed_step_leaves_the_buffers_as_they_were(chunks, action):
    model, reference = mlp(Tripwire(2, action), nn.BatchNorm1d(8)), mlp(nn.Identity(), nn.BatchNorm1d(8))
    for each in (model, reference):
        each.insert(1, nn.BatchNorm1d(8).double())
    fit(reference, batches()[:2], balance=[2, 6], chunks=chunks)
    with pytest.raises(ArithmeticError):
        fit(model, batches(), balance=[2, 6], chunks=chunks)
    assert_same(model, reference, 0)
    assert model[1].track_running_stats and not has_hooks(model[1])


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize(("balance", "stage"), [([3, 1, 2], 1), ([2, 2, 2], 2), ([1, 1, 4], 3)])
def test_an_error_in_a_stage_has_the_users_frames_the_stage_and_the_step(tmp_path, schedule, balance, stage):
    model = mlp(Tripwire(2, explode))
    with pytest.raises(ZeroDivisionError, match="mine") as caught:
        fit(model, batches(), optimizer=sgd(model), balance=balance, chunks=4, schedule=schedule, save=tmp_path)
    assert caught.value.__notes__ == [f"dlnb: raised in stage {stage} of 3, in layer 2 (Tripwire), at step 3."]
    assert frames(caught)[-2:] == ["forward", "explode"]
    assert_left_after_two_steps(model, nn.Identity())
    assert CheckpointFolder(tmp_path).read()["step"] == 2


def test_an_error_in_a_backward_pass():
    model = mlp(Tripwire(2, lambda x: (x.register_hook(explode), x)[1]))
    with pytest.raises(ZeroDivisionError, match="stage 2 of 3, in the backward pass, at step 3"):
        fit(model, batches(), optimizer=sgd(model), balance=[1, 3, 2], chunks=3)
    assert_left_after_two_steps(model, nn.Identity())


def test_an_error_in_the_loss():
    data = batches()
    data[1][1][0] = 99
    with pytest.raises(IndexError, match="stage 2 of 2, in the loss, at step 2"):
        fit(mlp(), data, stages=2, chunks=3)


def test_other_stages_do_not_finish_the_step_first():
    failed, later = threading.Event(), []

    def slow(x):
        if dlnb.last_run().status == "running" and not first_call.acquire(blocking=False):
            assert failed.wait(30)
            later.append(x)
            threading.Event().wait(0.05)
        return x

    def fail(x):
        failed.set()
        explode(x)

    first_call = threading.Lock()
    fit(mlp(), batches(1))
    with pytest.raises(ZeroDivisionError):
        fit(mlp(Apply(slow), Tripwire(0, fail)), batches(64), balance=[3, 4], chunks=64, schedule="gpipe")
    assert len(later) < 32


class Broken(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return explode(index) if index == 9 else (torch.ones(6).double(), 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_the_loader(workers):
    with pytest.raises(ZeroDivisionError, match="while loading the batch for step 3") as caught:
        fit(mlp(), DataLoader(Broken(), 4, num_workers=workers), stages=2)
    assert "explode" in frames(caught) or "explode" in str(caught.value)
    assert multiprocessing.active_children() == []


def test_a_first_batch_of_the_wrong_shape_names_the_layer_and_changes_nothing():
    model = mlp(nn.BatchNorm1d(8), nn.Linear(9, 8))
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r"in layer 3 \(Linear\).*before step 1"):
        fit(model, batches(), balance=[3, 4])
    assert_same(model, before, 0)


def raise_cuda_out_of_memory(_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize("action", [lambda _: torch.empty(2**60, dtype=torch.uint8), raise_cuda_out_of_memory])
def test_out_of_memory_says_what_to_change(action):
    fit(mlp(), batches(1))  # So that the trials don't see an earlier test's run.
    model = mlp(Apply(lambda x: action(x) if len(dlnb.last_run().losses) == 2 else x))
    with pytest.raises(RuntimeError, match="(?s)stage 2 of 2.*out of memory.*more chunks than 3, recompute"):
        fit(model, batches(), optimizer=sgd(model), balance=[2, 4], chunks=3)
    assert_left_after_two_steps(model, nn.Identity())


def test_a_failed_update_is_not_saved(tmp_path):
    model = mlp()
    optimizer = sgd(model)
    optimizer.register_step_post_hook(lambda *_: explode(0) if len(dlnb.last_run().losses) == 4 else None)
    with pytest.raises(ZeroDivisionError, match="in the optimizer, at step 5"):
        fit(model, batches(), optimizer=optimizer, epochs=2, save=tmp_path)
    assert CheckpointFolder(tmp_path).read()["step"] == 3
