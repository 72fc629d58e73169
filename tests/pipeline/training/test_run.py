"""The result of `fit`, and runs in the background."""

import itertools
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import dlnb
from dlnb.core.errors import Notice
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from tests.support.plain import Tripwire, assert_same, batches, fit, mlp, plain_loop, sgd
from tests.support.waiting import interrupt_within


def test_a_run_is_plain_data_with_a_short_repr_and_a_figure():
    run = fit(mlp(), batches(), val=batches(), balance=[2, 3], chunks=3, schedule="gpipe", recompute="always")
    plan = run.plan
    assert (plan.stages, plan.balance, plan.chunks, plan.schedule, plan.recompute) == (2, (2, 3), 3, "gpipe", "always")
    assert dlnb.last_run() is run
    assert repr(run).startswith(f"<Run finished: 3 steps, loss {run.losses[-1]:.4g}, val_loss")
    assert isinstance(run.plot(), Figure)
    assert list(run.plot().axes[0].lines[0].get_ydata()) == run.losses
    assert set(run._repr_mimebundle_()) == {"text/plain", "text/html", "image/png"}


def test_a_background_run_frees_the_caller_and_equals_the_plain_loop():
    go, reference = threading.Event(), mlp(nn.Identity())
    model = mlp(Tripwire(1, lambda _: go.wait(30) and None))
    run = fit(model, batches(), optimizer=sgd(model), stages=2, chunks=3, epochs=2, background=True)
    assert run.status == "running"
    with pytest.raises(RuntimeError, match=r"Another run is training this model.*last_run\(\).stop"):
        fit(model, batches())
    fit(mlp(nn.Identity()), batches())
    with pytest.raises(RuntimeError, match=r"Another run is training this model.*the Run that its line returned"):
        fit(model, batches())
    with pytest.raises(KeyboardInterrupt, match="The run goes on"), interrupt_within("_join"):
        run.wait()
    go.set()
    assert run.wait().status == "finished"
    assert_same(run.losses, plain_loop(reference, batches(), F.cross_entropy, sgd(reference), epochs=2))
    assert_same(model, reference)


def test_a_new_run_waits_for_one_that_was_asked_to_stop(monkeypatch):
    begun, go, reference = threading.Event(), threading.Event(), mlp(nn.Identity())
    model = mlp(Tripwire(1, lambda _: begun.set() or (go.wait(30) and None)))
    first = fit(model, batches(), optimizer=sgd(model), chunks=1, background=True)
    assert begun.wait(30)
    monkeypatch.setattr(first, "_while_waiting", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        first.stop()
    monkeypatch.setattr(first, "_while_waiting", go.set)
    second = fit(model, batches(), optimizer=sgd(model), chunks=1)
    assert (first.status, second.status) == ("stopped", "finished")
    assert_same(first.losses, plain_loop(reference, batches()[:2], F.cross_entropy, sgd(reference)))
    assert_same(second.losses, plain_loop(reference, batches(), F.cross_entropy, sgd(reference)))
    assert_same(model, reference)


def test_stop_ends_at_a_steps_boundary_and_saves(tmp_path):
    begun, reference = threading.Event(), mlp(nn.Identity())
    model = mlp(Tripwire(2, lambda _: begun.set()))
    run = fit(model, itertools.cycle(batches()), optimizer=sgd(model), stages=2, save=tmp_path, background=True)
    assert begun.wait(30)
    steps = len(run.stop().losses)
    plain_loop(reference, (batches() * steps)[:steps], F.cross_entropy, sgd(reference))
    assert (run.status, CheckpointFolder(tmp_path).read()["step"]) == ("stopped", steps)
    assert_same(model, reference)


def test_a_background_failure_is_said_and_raised_by_wait():
    with pytest.warns(Notice, match="(?s)background run failed.*ZeroDivisionError"):
        run = fit(mlp(Tripwire(1, lambda _: 1 / 0)), batches(), stages=2, background=True)
        with pytest.raises(ZeroDivisionError, match="at step 2"):
            run.wait()
    assert run.status == "failed"


def test_the_notebooks_own_draws_do_not_change_a_background_run():
    options = {"batch_size": 4, "epochs": 10, "seed": 5, "stages": 2, "chunks": 2}
    expected = fit(mlp(nn.Dropout(0.5)), batches(20)[0], **options).losses
    run = fit(mlp(nn.Dropout(0.5)), batches(20)[0], background=True, **options)
    while run.status == "running":
        torch.rand(1000)
    assert run.wait().losses == expected


def test_a_call_of_eval_from_elsewhere_does_not_change_the_training():
    model, reference = (
        mlp(Tripwire(1, lambda _: model.eval() and None), nn.Dropout(0.5)),
        mlp(nn.Identity(), nn.Dropout(0.5)),
    )
    with pytest.warns(Notice, match="eval mode"):
        fit(model, batches(), seed=1, chunks=1)
    fit(reference, batches(), seed=1, chunks=1)
    assert_same(model, reference, 0)


def test_a_generator_keeps_the_batches_that_the_run_did_not_use():
    data = iter(batches(*[4] * 6))
    assert len(fit(mlp(), data, steps=4, stages=2).losses) == 4
    assert len(list(data)) == 2
    with pytest.warns(Notice, match="ran out after 3 of 5 steps"):
        fit(mlp(), iter(batches()), steps=5)


def test_modes_are_as_before_and_a_call_under_no_grad_still_trains():
    model, reference = mlp(nn.Dropout(1.0)).eval(), mlp(nn.Dropout(1.0))
    with torch.no_grad():
        fit(model, batches(), optimizer=sgd(model), stages=2)
    plain_loop(reference, batches(), F.cross_entropy, sgd(reference))
    assert_same(model, reference)
    assert not any(module.training for module in model.modules())
