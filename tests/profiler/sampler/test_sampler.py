import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import dlnb
from dlnb.machine.processes import Tree
from dlnb.profiler import api
from dlnb.profiler.sampler import readings
from dlnb.profiler.store import file_format, recordings_folder
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import End, Facts
from tests.support import loops
from tests.support.counting import in_new_python

pytestmark = pytest.mark.alone


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("DLNB_HOME", str(tmp_path))
    return tmp_path


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def samplers(pid=None):
    """The live ones that watch a process, by default this one."""
    commands = {each: " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])}
    words = ("dlnb.profiler.sampler.main", f'"pid": {pid or os.getpid()},')
    return [each for each, command in commands.items() if all(word in command for word in words)]


def sampled(rec, name="cpu"):
    return rec._history.samples(name, 0, rec._history.seconds)


def test_sampling_goes_on_while_one_call_holds_the_gil():
    with dlnb.profile(progress=False, interval="20ms") as rec:
        until(lambda: sampled(rec))
        before = len(sampled(rec))
        ctypes.PyDLL(None).sleep(2)
    assert len(sampled(rec)) > before + 25
    until(lambda: not samplers())


def test_the_users_code_can_wait_for_all_its_children():
    code = """
    import dlnb, os
    with dlnb.profile(progress=False) as rec:
        child = os.fork() or os._exit(0)
        assert os.wait()[0] == child
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print("none is left")
    assert rec._history.highest("memory")
    """
    assert in_new_python(code) == "none is left"


def test_the_work_of_a_child_and_of_the_disk_counts(home):
    code = "import time\nheld = b'x' * 400_000_000\nwhile time.process_time() < 2.5: pass"
    before = psutil.Process().memory_info().rss
    with dlnb.profile(progress=False) as rec:
        until(lambda: sampled(rec))
        subprocess.run([sys.executable, "-c", code], check=True)
    assert rec._history.highest("memory") > 0.9 * before + 300e6
    assert sum(each.values["cpu"] * (each.end - each.start) for each in sampled(rec)) > 2
    assert len(rec._history.by_core()) == len(os.sched_getaffinity(0)) and rec._history.highest("written") is not None


def test_what_a_child_did_before_does_not_count():
    code = "import time\nwhile time.process_time() < 2: pass\nprint(flush=True)\ninput()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        before = time.process_time()
        with dlnb.profile(progress=False) as rec:
            until(lambda: len(sampled(rec)) > 15)
        own = time.process_time() - before
        child.communicate(b"\n")
    assert sum(each.values["cpu"] * (each.end - each.start) for each in sampled(rec)) < own + 0.5


def test_memory_that_forked_children_share_counts_once():
    held, context = b"x" * 500_000_000, multiprocessing.get_context("fork")
    tree, ended = Tree(os.getpid()), context.Event()
    alone = tree.memory().resident
    children = [context.Process(target=ended.wait) for _ in range(4)]
    for child in children:
        child.start()
    try:
        tree.refresh()
        assert {child.pid for child in children} < set(tree.pids)
        assert len(held) < tree.memory().resident < alone + len(held) / 2
    finally:
        ended.set()
        for child in children:
            child.join()


def test_a_peak_between_two_samples():
    code = """
    import dlnb
    with dlnb.profile(progress=False, interval="1h") as rec:
        len(b"x" * 400_000_000)
    print(400e6 < rec.peak_memory < 600e6)
    """
    assert in_new_python(code) == "True"


def test_a_probe_that_fails_is_unavailable_and_the_others_go_on(monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "net_io_counters", lambda pernic: 1 / 0)
    reader = readings.Readings(os.getpid(), tmp_path)
    *_, facts = reader.read(0, everything=True)
    assert facts.values == {"unavailable": {"Network": "ZeroDivisionError: division by zero"}}
    fast, slow = reader.read(1, everything=True)
    assert {"cpu", "memory"} <= fast.values.keys() and "free" in slow.values and "received" not in slow.values


@pytest.mark.parametrize("fault", ["killed", "no Python", "no folder"])
def test_the_block_outlives_a_fault_of_the_sampler(fault, monkeypatch, home):
    if fault == "no Python":
        monkeypatch.setattr(sys, "executable", str(home / "none"))
    elif fault == "no folder":
        (home / "recordings").touch()
    with dlnb.profile(progress=False) as rec:
        if fault == "killed":
            until(lambda: len(samplers()) == 1)
            samplers()[0].kill()
        loops.train(loops.small(), loops.loader())
    assert (rec.steps, rec._history.status) == (8, "finished")
    assert ("can't stream" if fault == "no folder" else "readings are unavailable") in str(rec)


def test_after_a_kill_the_sampler_ends_and_the_last_recording_tells(home):
    code = """
import dlnb, os, sys, time
with dlnb.profile(progress=False) as rec:
    held = b"x" * 300_000_000
    while (rec.peak_memory or 0) < 3e8:
        time.sleep(0.05)
    if not os.fork():  # Like a loader's worker, it keeps the pipe open.
        sys.stdin.read()
        os._exit(0)
    print(flush=True)
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as kernel:
        try:
            kernel.stdout.readline()
            (sampler,) = samplers(kernel.pid)
            with pytest.raises(FileNotFoundError, match="no recording"):
                api.latest()
        finally:
            kernel.send_signal(signal.SIGKILL)
        until(lambda: not sampler.is_running() or sampler.status() == psutil.STATUS_ZOMBIE)
    with dlnb.profile(progress=False) as open_now:
        until(lambda: sampled(open_now))
        last = api.latest()
    assert last._history.status == "killed" and last.peak_memory > 3e8 and "The process was killed" in str(last)


def test_old_recordings_are_pruned_but_not_an_open_one_or_other_files(home):
    folder = home / "recordings"
    with dlnb.profile(progress=False) as rec:
        until(lambda: sampled(rec))
        (own,) = folder.iterdir()
        for number in range(40):
            (folder / f"{number}-1.dperf").write_text("")
            os.utime(folder / f"{number}-1.dperf", (0, time.time() + number + 99))
        (folder / "mine.dperf").touch()
        recordings_folder.prune(folder)
    assert {path.name for path in folder.iterdir()} == {
        own.name,
        "mine.dperf",
        *(f"{n}-1.dperf" for n in range(10, 40)),
    }


def test_each_notebooks_latest_recording_is_kept(home):
    (folder := home / "recordings").mkdir()
    for number in range(40):
        facts = Facts({"pid": 0, "notebook": "quiet" if number < 2 else "busy"})
        file_format.write(path := folder / f"{number}-1.dperf", History([facts, End(1, "killed")]))
        os.utime(path, (0, number))
    recordings_folder.prune(folder)
    assert {path.name for path in folder.iterdir()} == {f"{number}-1.dperf" for number in (1, *range(10, 40))}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"interval": 0}, "from 10ms to 1h"),
        ({"interval": float("nan")}, "from 10ms to 1h"),
        ({"interval": "soon"}, "in seconds, or like 250ms"),
        ({"interval": None}, "number of seconds"),
        ({"ops": "yes"}, "True or False"),
        ({"progress": "plian"}, "Did you mean plain"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(dlnb.Error, match=words):
        dlnb.profile(**options)
