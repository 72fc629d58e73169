"""The order in which a copy between GPUs uses its streams, with recorders in place of CUDA."""

from contextlib import contextmanager

import pytest
import torch

from dlnb.pipeline.runtime.device_copies import DeviceCopier

CPU, FIRST, SECOND = map(torch.device, ["cpu", "cuda:0", "cuda:1"])


@pytest.fixture
def cuda(monkeypatch):
    log, active = [], []

    class Stream:
        def __init__(self, device, kind="copy"):
            self.name = f"{kind} {device}"

        def wait_stream(self, other):
            log.append(f"{self.name} waits for {other.name}")

        def wait_event(self, event):
            log.append(f"{self.name} waits for {event.name}")

        def record_event(self):
            return self

        def synchronize(self):
            log.append(f"the host waits for {self.name}")

    class Remote(torch.Tensor):
        device = CPU

        def detach(self):
            return self

        def to(self, device, non_blocking):
            log.append(f"{'queue a' if non_blocking else 'blocking'} copy on {' and '.join(active)}")
            return make(device)

        def record_stream(self, stream):
            log.append(f"keep the memory on {self.device} for {stream.name}")

    def make(device):
        tensor = torch.ones(2).as_subclass(Remote)
        tensor.device = device
        return tensor

    @contextmanager
    def stream(entered):
        active.append(entered.name)
        yield
        active.pop()

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream(device, "compute"))
    return make, log


@pytest.mark.parametrize(
    ("source", "target", "sending", "opening"),
    [
        (
            FIRST,
            SECOND,
            [
                "copy cuda:0 waits for compute cuda:0",
                "keep the memory on cuda:0 for copy cuda:0",
                "queue a copy on copy cuda:0 and copy cuda:1",
            ],
            ["compute cuda:1 waits for copy cuda:1", "keep the memory on cuda:1 for compute cuda:1"],
        ),
        (
            CPU,
            FIRST,
            ["queue a copy on copy cuda:0"],
            ["compute cuda:0 waits for copy cuda:0", "keep the memory on cuda:0 for compute cuda:0"],
        ),
        (
            SECOND,
            CPU,
            [
                "copy cuda:1 waits for compute cuda:1",
                "keep the memory on cuda:1 for copy cuda:1",
                "queue a copy on copy cuda:1",
            ],
            ["the host waits for copy cuda:1"],
        ),
        (FIRST, FIRST, [], []),
    ],
)
def test_computation_waits_for_a_copy_only_when_it_needs_the_value(cuda, source, target, sending, opening):
    make, log = cuda
    parcel = DeviceCopier([FIRST, SECOND]).send({"output": make(source)}, target)
    assert log == sending
    assert parcel.open()["output"].device == target
    assert log == sending + opening
