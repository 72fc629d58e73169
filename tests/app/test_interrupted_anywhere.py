"""An interrupt that lands while a feature starts or ends leaves nothing behind, and the feature works again."""

import multiprocessing
import signal
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn

import dlnb
from dlnb.kernels.labels.count_labels import distribution
from tests.support.interrupting import as_in_a_kernel, everywhere


@as_in_a_kernel
def check(action, deepest):
    call = nn.Module._call_impl
    places = 0
    for where in everywhere(action, deepest):
        assert [thread.name for thread in threading.enumerate() if thread.name.startswith("dlnb")] == [], where
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, where
        assert nn.Module._call_impl is call and not nn.modules.module._global_forward_hooks, where
        assert torch.autocast_increment_nesting() == torch.autocast_decrement_nesting() + 1 == 1, where
        places += 1
    assert places > 20
    action()


def pipelined():
    model, rows = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(2, 2)

    def action():
        with dlnb.pipelined(model, stages=2, devices=["cpu", "cpu"], progress=False):
            model(rows).sum().backward()

    check(action, 6)


def profile():
    def action():
        with dlnb.profile(progress=False):
            pass

    check(action, 4)


def counting_labels():
    batches = [torch.arange(3), torch.arange(2)]
    check(lambda: distribution(batches, progress=False), 3)


@as_in_a_kernel
def a_call_on_workers():
    with dlnb.workers.local() as cluster:
        for _ in everywhere(lambda: cluster.run(int), 3):
            assert cluster.run(int) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("feature", [pipelined, profile, counting_labels, a_call_on_workers])
def test_nothing_is_left_behind(feature):
    # In a process of its own, since whatever was left behind would fail other tests.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(feature).result()
