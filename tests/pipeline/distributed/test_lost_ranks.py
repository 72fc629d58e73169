"""Ranks that are killed or frozen. These runs start processes of their own."""

import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dlnb
from tests.support.plain import assert_same, batches, fit, mlp
from tests.support.ranks import Trap, ranks
from tests.support.sshd import connections

pytestmark = pytest.mark.slow


def train(layer, callbacks=(), **options):
    def adjust(run, logs):
        model[2].p = logs["step"] / 50
        if logs["step"] == 7:
            run.optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})

    model, options["callbacks"] = mlp(nn.Dropout(0.3), layer), [adjust, *callbacks]
    model[0].requires_grad_(False)
    data = DataLoader(TensorDataset(*batches(40)[0]), 8, shuffle=True)
    scheduler = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)  # noqa: E731
    return model, fit(
        model, data, epochs=3, lr=0.01, lr_scheduler=scheduler, chunks=2, seed=1, val=batches(), **options
    )


def test_a_frozen_rank_is_named_and_the_rest_end_with_the_unbroken_runs_weights(tmp_path):
    trap, before, listening = Trap(tmp_path, lambda: os.kill(os.getpid(), signal.SIGSTOP)), ranks(), []

    def look(run, logs):
        for rank in ranks() - before if logs["step"] == 1 else ():
            listening.extend(each.laddr.ip for each in connections(rank) if each.status == "LISTEN")

    layout = {"engine": "distributed", "balance": [2, 5], "callbacks": [look, trap.set_after(8)]}
    with pytest.warns(match="Rank 1 has been frozen"):
        model, run = train(trap, save=tmp_path / "saved", **layout)
    unbroken, expected = train(nn.Identity())
    assert_same(run.history, expected.history)
    assert_same(model, unbroken)
    assert_same(run.optimizer, expected.optimizer)
    assert run.plan.stages == 1 and "went on after step 5, on 1 rank" in run._view.bundle()["text/html"]
    assert set(listening) == {"127.0.0.1"} and ranks() <= before


def test_a_killed_rank_is_named_and_without_save_the_error_says_what_the_model_holds(tmp_path):
    trap = Trap(tmp_path, lambda: os.kill(os.getpid(), signal.SIGKILL))
    model = mlp(trap)
    with pytest.raises(ConnectionError, match="Rank 0 .*killed") as caught:
        fit(model, batches(), engine="distributed", balance=[3, 3], callbacks=[trap.set_after(2)])
    notes = " ".join(caught.value.__notes__)
    assert "With `save`" in notes and "weights of step 0" in notes and dlnb.last_run().status == "failed"
    assert_same(model, mlp(nn.Identity()), 0)
