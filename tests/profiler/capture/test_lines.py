"""The sampled lines and loops, against delays that dwarf all else."""

import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import dlnb
from dlnb.machine.cores import usable_cores
from tests.support import loops

pytestmark = pytest.mark.alone
BATCH = next(iter(loops.loader()))


class SlowRows(loops.Rows):
    def __getitem__(self, index):
        time.sleep(0.008)  # In the data set.
        return super().__getitem__(index)


def profile():
    return dlnb.profile(progress=False)


def texts(rec):
    return [each.text for each in rec._history.loops.values() if each.end - each.start > 0.25]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_a_slow_getitem_is_named_in_a_worker_too(options):
    with profile() as rec:
        loops.train(loops.small(), DataLoader(SlowRows(240), 8, **options))
    assert (
        rec.findings[0].kind == "data-bound" and "`time.sleep(0.008)  # In the data set.`" in rec.findings[0].evidence
    )


def test_the_lines_shares_are_those_of_their_time():
    with profile() as rec:
        for _ in range(60):
            time.sleep(0.03)
            time.sleep(0.01)
    (loop,) = [each for each in rec._history.loops.values() if each.text.startswith("for")]
    shares = {text: sum(seconds) / (loop.end - loop.start) for _, text, seconds in loop.values["lines"]}
    assert shares["time.sleep(0.03)"] == pytest.approx(0.75, abs=0.2) and "time.sleep(0.03)" in str(rec)


def test_plain_python_between_torchs_calls_gets_its_share():
    interval, matrix = sys.getswitchinterval(), torch.ones(4, 4)

    def seconds_put_down_to_torch():
        with profile() as rec:
            for _ in loops.repeated(None, 2):
                end = time.perf_counter() + 0.003
                while time.perf_counter() < end:
                    pass
                matrix @ matrix
        lines = [row for loop in rec._history.loops.values() for row in loop.values["lines"]]
        return sum(sum(seconds) for _, text, seconds in lines if "matrix" in text)

    # If Linux wakes the sampling thread late, it finds the loop in torch. Without prompt switches it always does.
    assert any(seconds_put_down_to_torch() < 0.6 for _ in range(5))
    assert sys.getswitchinterval() == interval


def test_each_loop_has_its_own_loader_and_findings():
    steady = loops.small(loops.Planted(lambda: time.sleep(0.03)))
    with profile() as rec:
        loops.train(steady, DataLoader(SlowRows(160), 8))
        loops.train(steady, [BATCH] * 60)
    (finding,) = rec.findings
    assert finding.kind == "data-bound" and finding.evidence.startswith("In test_lines.py, line ")
    assert 55 < int(finding.evidence.partition("%")[0][-2:]) < 75 and "waits for data" in str(rec)


def test_loops_are_told_apart_wherever_they_are_written():
    def pause(_=None):
        time.sleep(0.02)
        time.sleep(0.02)

    def two():
        for _ in range(10):
            for _ in range(2):
                pause()
        while next(countdown):
            pause()

    for _ in range(1):  # A loop around the profile is not one of its loops.
        countdown = iter(range(10, -1, -1))
        with profile() as rec:
            two()
            list(map(pause, range(20)))
    assert texts(rec) == ["for _ in range(10):", "while next(countdown):", "list(map(pause, range(20)))"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of waiting threads")
def test_other_programs_that_take_the_cores_are_named():
    model, batch = loops.wide()
    spin = "import os\nif pid := os.fork(): print(pid)\nelse:\n    os.close(1)\n    while True: pass"  # An orphan.
    others = [
        psutil.Process(int(subprocess.check_output([sys.executable, "-c", spin]))) for _ in range(3 * os.cpu_count())
    ]
    try:
        with profile() as rec:
            loops.train(model, loops.repeated(batch, 4))
    finally:
        for each in others:
            each.kill()
    finding = rec.findings[0]
    assert finding.kind == "other-programs" and any(f"process {each.pid})" in finding.evidence for each in others)
    assert ("set_num_threads" in finding.advice) == (min(usable_cores(), torch.get_num_threads()) > 1)
