import copy
import signal
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dlnb
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from tests.support.plain import Tripwire, assert_same, batches, every_layout, fit, mlp, plain_loop, sgd

DATA = batches(*[9] * 6)


def interrupt(times):
    """Sends real signals, and waits until the main thread has heard each."""

    def send(*_):
        interrupts = dlnb.last_run()._trainer.interrupts
        for _ in range(times):
            heard = interrupts.count
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while interrupts.count == heard:
                time.sleep(0.001)

    return send


def assert_interrupted_after(steps, model, data=DATA, optimizer=None, **options):
    reference = copy.deepcopy(model, {id(m): nn.Identity() for m in model if isinstance(m, Tripwire)})
    theirs, ours = sgd(reference), optimizer or sgd(model)
    losses = plain_loop(reference, DATA[:steps], F.cross_entropy, theirs)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match=f"after step {steps}"):
        fit(model, data, optimizer=ours, **options)
    assert dlnb.last_run().status == "interrupted"
    assert_same(dlnb.last_run().losses, losses)
    assert_same(model, reference)
    assert_same(ours, theirs)
    assert signal.getsignal(signal.SIGINT) is handler


@every_layout
@pytest.mark.parametrize(("times", "steps"), [(1, 3), (2, 2)], ids=["finishes the step", "abandons the step"])
def test_an_interrupt_leaves_a_whole_step_and_saves_it(tmp_path, layout, times, steps):
    assert_interrupted_after(steps, mlp(Tripwire(2, interrupt(times))), save=tmp_path, **layout)
    resumed, unbroken = mlp(nn.Identity(), seed=4), mlp(nn.Identity())
    assert CheckpointFolder(tmp_path).read()["step"] == steps
    fit(resumed, DATA, optimizer=sgd(resumed), save=tmp_path, resume=True)
    plain_loop(unbroken, DATA, F.cross_entropy, sgd(unbroken))
    assert_same(resumed, unbroken)


def test_an_abandoned_step_leaves_the_buffers_as_they_were():
    model = mlp(nn.BatchNorm1d(8), Tripwire(2, interrupt(2)))
    assert_interrupted_after(2, model, balance=[3, 4])


def test_no_number_of_interrupts_cuts_an_update_in_half():
    model = mlp()
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(lambda *_: interrupt(3)() if len(dlnb.last_run().losses) == 1 else None)
    assert_interrupted_after(2, model, optimizer=optimizer, stages=2)


def test_a_stuck_loader_is_interrupted_at_once():
    class Stuck:
        def __iter__(self):
            yield from DATA[:2]
            interrupt(1)()
            raise AssertionError("The interrupt was held back.")

    assert_interrupted_after(2, mlp(), Stuck(), stages=2)


def test_a_generator_survives_one_interrupt():
    def slow():
        yield from DATA[:2]
        interrupt(1)()
        yield from DATA[2:]

    data = slow()
    assert_interrupted_after(3, mlp(), data, stages=2)
    assert len(list(data)) == 3


def test_an_interrupt_in_the_last_step_is_still_raised():
    assert_interrupted_after(6, mlp(Tripwire(5, interrupt(1))), stages=2)


def test_a_validation_that_was_cut_short_is_made_up_for(tmp_path):
    wire = Tripwire(3, interrupt(1))
    options = {"val": batches(), "val_every": 3, "save": tmp_path, "stages": 2, "resume": True}
    assert_interrupted_after(3, mlp(wire), **options)
    assert "val_loss" not in dlnb.last_run().history[2]
    resumed = mlp(nn.Identity())
    assert "val_loss" in fit(resumed, DATA, optimizer=sgd(resumed), **options).history[2]


def test_the_model_trains_on_after_an_interrupt():
    model, reference = mlp(Tripwire(1, interrupt(2))), mlp(nn.Identity())
    with pytest.raises(KeyboardInterrupt):
        fit(model, DATA, stages=3, chunks=3)
    fit(model, DATA[1:], optimizer=dlnb.last_run().optimizer, stages=2)
    plain_loop(reference, DATA, F.cross_entropy, torch.optim.AdamW(reference.parameters()))
    assert_same(model, reference)
