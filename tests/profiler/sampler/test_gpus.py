"""Through the real pynvml and a stand-in for the driver's library. torch's side is a fake, unless there is a card."""

import os
import re
import time
import warnings
from types import SimpleNamespace

import pytest
import torch

import dlnb
from dlnb.machine.gpus import Card, visible
from dlnb.profiler.capture import cuda_stats
from tests.support import loops

pytestmark = pytest.mark.alone
BATCH = next(iter(loops.loader()))
FIRST, SECOND = "GPU-10ffee-0000", "GPU-20ffee-0000"


class FakeCuda:
    """Its device does the work that a test queues, on a clock of its own, and is done with it two steps later."""

    def __init__(self, uuids=(FIRST,), allocated=5e8):
        self.uuids, self.allocated, self.mode, self.queued, self.done = uuids, allocated, 0, 0.0, float("inf")
        self.current_device = lambda: 0
        self.is_current_stream_capturing = lambda: False
        self.device_count = lambda: len(uuids)
        self.get_device_properties = lambda number: SimpleNamespace(uuid=uuids[number].removeprefix("GPU-"))
        self.get_sync_debug_mode = lambda: self.mode
        self.set_sync_debug_mode = lambda mode: setattr(self, "mode", mode)

    def memory_stats_as_nested_dict(self, number):
        sizes = {"allocated": self.allocated, "reserved": 6e8 + number * 1e8}
        return {f"{name}_bytes": {"all": {"current": size}} for name, size in sizes.items()}

    def work(self, seconds):
        return lambda *_: setattr(self, "queued", self.queued + seconds)

    def Event(self, enable_timing):
        def elapsed_time(later):
            assert event.query() and later.query()
            return 1000 * (later.time - event.time)

        event = SimpleNamespace(elapsed_time=elapsed_time, query=lambda: event.time <= self.done)
        event.record = lambda: setattr(event, "time", self.queued)
        return event


@pytest.fixture
def use(monkeypatch):
    return lambda fake: monkeypatch.setattr(cuda_stats, "started", lambda: fake) or fake


def run(seconds=0.0, after=loops.nothing, least=20):
    with dlnb.profile(progress=False) as rec:
        deadline = time.monotonic() + 60
        while not rec._history.facts.get("no_gpu") and "visible" not in rec._history.facts:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        model = loops.small(loops.Planted(lambda: time.sleep(0.01)))
        loops.train(model, loops.repeated(BATCH, seconds, least), after=after)
    return rec


def table(rec):
    return [re.split(r"\s\s+", line) for line in str(rec).splitlines() if re.match(r"(cuda:|GPU )\d", line)]


def test_every_reading_of_a_healthy_card(driver, use, monkeypatch):
    driver("busy")
    monkeypatch.setenv("NVML_PID", str(os.getpid()))
    use(FakeCuda())
    rec = run()
    assert table(rec) == [
        ["cuda:0 NVIDIA A100", "95%", "1 GB of 40 GB", "700 MB", "500 MB / 600 MB", "250 W", "60 °C", "no"]
    ]
    assert {"GPU use", "GPU memory"} <= {axes.get_title("left") for axes in rec.plot().axes}


@pytest.mark.parametrize(
    ("case", "cells"),
    [
        ("busy", {3: "unknown"}),  # In a container, NVML lists the host's process ids.
        ("mig", {1: "unavailable", 2: "1 GB of 5 GB", 5: "250 W"}),
        ("wsl", {1: "unavailable", 2: "1 GB of 40 GB", 3: "unknown", 5: "unavailable", 7: "unavailable"}),
        ("unified", {1: "95%", 2: "shared with RAM"}),
        ("lost", {1: "unavailable", 2: "unavailable", 6: "60 °C"}),
    ],
)
def test_what_a_card_cant_tell_is_never_zero(driver, case, cells, monkeypatch):
    driver(case)
    if case == "wsl":
        monkeypatch.setenv("NVML_PID", str(os.getpid()))
    rows = table(run())
    assert len(rows) == (2 if case == "mig" else 1) and {number: rows[0][number] for number in cells} == cells


@pytest.mark.parametrize("case", ["mismatch", None])
def test_without_a_working_driver_it_says_why_once(driver, case, monkeypatch):
    if case is None and torch.cuda.is_available():
        pytest.skip("needs a machine with no driver")
    driver(case) if case else monkeypatch.delenv("LD_LIBRARY_PATH")
    rec = run()
    assert str(rec).count("its library differ" if case else "NVIDIA driver is") == 1 and rec.peak_memory > 0


def test_torchs_devices_are_matched_by_uuid(driver, use):
    driver("two")
    use(FakeCuda([SECOND, FIRST]))
    assert [[row[0], row[2], row[4]] for row in table(run())] == [
        ["cuda:1 NVIDIA A100", "1 GB of 40 GB", "500 MB / 700 MB"],
        ["cuda:0 NVIDIA H100", "2 GB of 40 GB", "500 MB / 600 MB"],
    ]


def cards(*specs):
    return [Card(key, name, uuid, parent, 1, False) for key, name, uuid, parent in specs]


ALIKE = cards(("gpu0", "A", FIRST, ""), ("gpu1", "A", SECOND, ""))
MIXED = cards(("gpu0", "A", FIRST, ""), ("gpu1", "H", SECOND, ""))
MIG = cards(("gpu0-0", "M", "MIG-aa", FIRST), ("gpu0-2", "M", "MIG-cc", FIRST), ("gpu1-0", "M", "MIG-dd", SECOND))


@pytest.mark.parametrize(
    ("machine", "listed", "order", "wanted"),
    [
        (ALIKE, None, "", {"gpu0": 0, "gpu1": 1}),
        (ALIKE, "1, 0", "", {"gpu1": 0, "gpu0": 1}),
        (ALIKE, "", "", {}),
        (ALIKE, "1,-1,0", "", {"gpu1": 0}),
        (ALIKE, "7", "", {}),
        (MIXED, "GPU-2", "", {"gpu1": 0}),
        (MIXED, "1", "PCI_BUS_ID", {"gpu1": 0}),
        (MIXED, "1", "", {"gpu0": None, "gpu1": None}),
        (MIG, "MIG-cc", "", {"gpu0-2": 0}),
        (MIG, f"MIG-{SECOND}/7/0", "", {"gpu1-0": 0}),
    ],
)
def test_cuda_visible_devices(machine, listed, order, wanted):
    environment = {"CUDA_DEVICE_ORDER": order} | ({} if listed is None else {"CUDA_VISIBLE_DEVICES": listed})
    assert visible(machine, environment, []) == wanted


@pytest.mark.parametrize(
    ("case", "allocated", "kinds"),
    [
        ("busy", 5e8, []),
        ("mig", 5e8, []),
        ("idle", None, ["gpu-unused"]),
        ("starved", 5e8, ["gpu-starved"]),
        ("hot", 5e8, ["throttled"]),
        ("busy", 39e9, ["near-memory-limit"]),
    ],
)
def test_findings(driver, use, case, allocated, kinds):
    driver(case)
    fake = use(allocated and FakeCuda(["MIG-a0ffee-0000" if case == "mig" else FIRST], allocated))
    # Findings need a second on the device's clock, however slow this machine is.
    rec = run(1.5, fake.work(0.01) if fake else loops.nothing, least=120)
    found = [each.kind for each in rec.findings]
    assert [kind for kind in found if kind not in ("cores-idle", "slow-steps")] == kinds


def test_a_wait_for_the_device_is_found_with_its_line(driver, use, monkeypatch):
    driver("starved")
    fake = use(FakeCuda())

    def item():
        if fake.mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)

    def log(_):
        fake.work(0.1)()
        loss.item()

    loss = SimpleNamespace(
        item=type(item)(item.__code__, {**globals(), "__name__": "torch.a"}, closure=item.__closure__)
    )
    before = warnings.showwarning, [*warnings.filters]
    (found,) = run(1.5, log).findings
    line = log.__code__.co_firstlineno + 2
    assert found.kind == "host-sync" and found.evidence.endswith(f"1x at line {line} of {__name__}: loss.item()")
    assert (fake.mode, warnings.showwarning, warnings.filters) == (0, *before)


def test_phases_are_the_devices_and_come_when_it_has_finished(use):
    fake = use(FakeCuda())
    model = loops.small(loops.Planted(fake.work(2), fake.work(3)))
    with dlnb.profile(progress=False) as rec:
        lag = lambda _: setattr(fake, "done", fake.queued - 18)  # noqa: E731
        loops.train(model, loops.loader(160), loops.Optimizer(model, fake.work(4)), lag)
    timed = [step.phases for step in rec._history.steps if step.seconds > 5]
    # The first two steps start the clock, and the last two were still running.
    assert rec.steps == 20 and timed == [(0, 2, 3, 4, 0)] * 16


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda:0")
def test_on_a_card():
    model, (x, y) = loops.wide()
    model, batch = model.cuda(), (x.cuda().repeat(64, 1), y.cuda().repeat(64))
    with dlnb.profile(progress=False) as rec:
        loops.train(model, loops.repeated(batch, 3), after=lambda _: batch[0].sum().item())
    assert rec.phases["backward"] > rec.phases["optimizer"] and "unhooked" not in rec._history.facts
    assert table(rec)[0][0].startswith("cuda:") and ".item()" in rec._history.facts["syncs"][0][1]
