"""Each fault is planted in a real loop, by a wide margin."""

import mmap
import multiprocessing
import re
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import dlnb
from dlnb.machine.cores import usable_cores
from dlnb.profiler.findings.ranking import diagnose
from dlnb.profiler.sampler import client
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import Facts, Sample, Steps
from tests.support import loops

pytestmark = pytest.mark.alone
BATCH = next(iter(loops.loader()))


@pytest.fixture(autouse=True)
def no_gpu_and_the_same_threads(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def sleep(seconds):
    return lambda *_: time.sleep(seconds)


def steady():
    return loops.small(loops.Planted(sleep(0.02)))


def findings(work, *args, **keywords):
    with dlnb.profile(progress=False) as rec:
        work(*args, **keywords)
    return rec.findings


def first(kind, *args, **keywords):
    found = findings(*args, **keywords)
    assert [each.kind for each in found[:1]] == [kind], found
    assert re.search(r"\d", found[0].evidence)
    return found[0]


def test_data_bound():
    found = first("data-bound", loops.train, steady(), loops.loader(200, sleep(0.008)))
    assert "num_workers=" in found.advice and re.search(r"At most [\d.]+x", found.advice)


def test_workers_that_start_anew_in_each_epoch():
    loader = loops.loader(16, num_workers=1, worker_init_fn=sleep(0.2), multiprocessing_context="fork")
    found = first("data-bound", loops.train, steady(), (batch for _ in range(8) for batch in loader))
    assert found.advice.startswith("Pass persistent_workers=True")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_cant_load_a_cells_class_where_they_are_spawned(method, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: method)
    monkeypatch.delattr(sys.modules["__main__"], "__file__")
    rows = type("Pictures", (loops.Rows,), {"__module__": "__main__"})(160, load=sleep(0.01))
    advice = first("data-bound", loops.train, loops.small(), DataLoader(rows, 8)).advice
    assert advice.startswith("Move Pictures into a .py file" if method == "spawn" else "Pass num_workers")


def test_memory_growth():
    kept = []

    def keep(_):
        kept.append(mmap.mmap(-1, 3_000_000))  # Memory that earlier tests freed would hide it.
        kept[-1].write(bytes(3_000_000))

    found = first("memory-growth", loops.train, steady(), loops.repeated(BATCH, 3), after=keep)
    assert re.search(r"or [23](\.\d+)? MB a step\. At this rate, .* runs out in", found.evidence)


def test_near_a_containers_limit(tmp_path, monkeypatch):
    used, group = psutil.Process().memory_info().rss, tmp_path / "sys/fs/cgroup"
    group.mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    for name, text in {"max": used * 21 // 20, "current": used, "stat": "inactive_file 0"}.items():
        (group / f"memory.{name}").write_text(f"{text}\n")
    (group / "cpu.max").write_text("100000 100000\n")
    monkeypatch.setattr(client, "ROOT", tmp_path)
    with dlnb.profile(progress=False) as rec:
        loops.train(steady(), loops.repeated(BATCH, 1.5))
    assert [each.kind for each in rec.findings] == ["near-memory-limit"] and "of 1 core," in str(rec)


@pytest.mark.skipif(min(usable_cores(), psutil.cpu_count(False)) < 2, reason="needs two cores")
def test_cores_idle():
    model, batch = loops.wide()
    torch.set_num_threads(1)
    assert "torch.set_num_threads(" in first("cores-idle", loops.train, model, loops.repeated(batch, 2)).advice


def test_oversubscribed():
    model, batch = loops.wide()
    torch.set_num_threads(8 * usable_cores())
    found = first("oversubscribed", loops.train, model, loops.repeated(batch, 2.5))
    assert f"torch.set_num_threads({usable_cores()})" in found.advice


def test_stalls():
    found = first("slow-steps", loops.train, steady(), [BATCH] * 50, after=lambda n: time.sleep(0.5 * (n % 12 == 11)))
    assert "in the other phase" in found.evidence


def test_stalls_while_other_programs_take_the_cores():
    def advice(others, always=False):
        history, now = History([Facts({"cores": 2})]), 0.0
        for number in range(30):
            stalls = number % 10 == 9
            start, now = now, now + (1 if stalls else 0.1)
            history.add(Steps(start, now, 1, (0, now - start, 0, 0, 0), 8, 0, now - start))
            history.add(Sample(start, now, "fast", {"cpu": 1}))
            history.add(Sample(start, now, "slow", {"runnable": 1, "core0": 1, "core1": others * (stalls or always)}))
        return diagnose(history)[0].advice

    assert "Stop those programs" in advice(1) and "Some batches" in advice(0)
    assert "Stop those programs" in advice(1, always=True)


def test_evaluation_that_waits_for_data_or_leaks():
    model, kept = steady(), []

    @torch.no_grad()
    def evaluate(batches, keep):
        for x, _ in batches:
            model(x)
            kept.append(b"x" * keep)

    assert "not trained on" in first("data-bound", evaluate, loops.loader(320, sleep(0.008)), 0).evidence
    assert "`kept.append(" in first("memory-growth", evaluate, [BATCH] * 150, 4_000_000).advice


def test_recompiles():
    def slowly(graph, _):
        time.sleep(0.3)
        return graph

    torch.compiler.reset()
    model = torch.compile(loops.small(), backend=slowly, dynamic=False)
    batches = [(BATCH[0][:rows], BATCH[1][:rows]) for rows in range(2, 8) for _ in range(6)]
    found = first("slow-steps", loops.train, model, batches)
    assert "5 new graphs" in found.evidence and "dynamic=True" in found.advice


@pytest.mark.parametrize("even", [False, True])
def test_stage_imbalance(even):
    model = loops.small(loops.Planted(sleep(0.01)), loops.Planted(sleep(0.01)))
    options = {"loss": "cross_entropy", "balance": [3, 2] if even else [2, 3], "chunks": 4, "progress": False}
    if even:
        assert "stage-imbalance" not in [each.kind for each in findings(dlnb.fit, model, [BATCH] * 30, **options)]
    else:
        assert "wait for stage 2" in first("stage-imbalance", dlnb.fit, model, [BATCH] * 25, **options).evidence


def test_a_healthy_loop_with_warm_up_and_validation_gets_none():
    model, (x, y) = loops.wide()
    optimizer = torch.optim.Adam(model.parameters())

    def work():
        for _ in loops.repeated(None, 3, least=3):
            loops.train(model, [(x, y)] * 15, optimizer)
            with torch.no_grad():
                model(x.repeat(30, 1))

    def slow_start():
        loops.train(model, [(x, y)] * 2, optimizer, sleep(0.6))
        work()

    assert findings(slow_start) == []


def test_a_short_cell_and_one_that_loads_get_none():
    assert findings(loops.train, loops.small(), loops.loader(32, sleep(0.01))) == []
    assert findings(lambda: [time.sleep(0.1) or np.ones(10**6) for _ in range(20)]) == []


def test_a_second_loop_with_longer_steps_is_no_stall():
    def work():
        loops.train(steady(), [BATCH] * 40)
        loops.train(loops.small(loops.Planted(sleep(0.1))), [BATCH] * 12)

    assert findings(work) == []
