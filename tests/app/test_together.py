"""The magics as one product."""

import os
import re
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

import dlnb
from dlnb.app import doctor
from tests.support import kernel as kernels

MAGICS = ["gpipe", "dperf", "bincount", "tpu", "ec2", "remote"]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernels.start(tmp_path_factory.mktemp("notebook")) as started:
        assert started.run(kernels.SETUP).status == "ok"
        yield started


def test_the_list_has_each_magic_and_the_doctor_each_feature(kernel):
    assert re.findall(r"^%%?(\w+).*\n    \w", kernel.run("%dlnb").text, re.M) == ["gpipe", *MAGICS]
    in_cell = kernel.run("%dlnb doctor").text
    in_terminal = subprocess.check_output([Path(sys.executable).with_name("dlnb"), "doctor"], text=True)
    for text in (in_cell, in_terminal):
        assert set(re.findall(r"^\S+ +%%?(\w+)", text, re.M)) == set(MAGICS)
    assert "server has not loaded it" in in_cell and kernel.complete("%dlnb do") == ["%dlnb doctor"]
    assert "Did you mean doctor?" in kernel.run("%dlnb docter").text


def test_the_doctor_says_how_to_get_what_is_missing(monkeypatch, tmp_path):
    versions = {"torch": "2.8.0", "keras": "3.10.0"}
    monkeypatch.setattr(doctor.packages, "version", lambda name: versions.get(name, ""))
    monkeypatch.setenv("PATH", str(tmp_path))
    missing = {check.name: check.text for check in doctor.Report().checks if check.passed is False}
    assert "pip install numba" in missing["%bincount"]
    assert "'keras>=3.16'" in missing["%%tpu"] and "openssh-client" in missing["%ec2"]
    assert "pip install -U jupyterlab" in missing["Lab extension"]


@pytest.mark.parametrize("line", ["%gpipe m d", "%dperf", "%bincount d", "%tpu m", "%ec2 list", "%%remote c"])
def test_each_refuses_an_unknown_flag_in_the_same_words(kernel, line):
    cell = kernel.run(f"{line} --colour red" + "\npass" * line.startswith("%%"))
    assert cell.text.startswith("UsageError: There is no flag --colour.") and len(cell.text.splitlines()) <= 2
    assert "\nUsage: " in cell.text
    assert "put ? after" in kernel.run(f"{line} --help" + "\npass" * line.startswith("%%")).text
    assert "--" in kernel.run(f"{line.split()[0]}?").page


@pytest.mark.parametrize("line", ["%%dperf", "%%tpu", "%%remote 'any'"])
def test_a_syntax_error_looks_as_it_does_without_a_magic(kernel, line):
    if line == "%%tpu" and not find_spec("keras"):
        pytest.skip("needs Keras")
    plain, cell = (kernel.run(f"{first}\nbegun = True\n1 +") for first in ("pass", line))
    (place, *ours), (_, *theirs) = cell.text.strip().splitlines(), plain.text.strip().splitlines()
    assert cell.status == "error" and ours == theirs and re.search(r"\b3$", place)
    assert kernel.run("'begun' in globals()").text == "False"


def test_an_interrupt_ends_a_profiled_cell_that_awaits_for_ever(kernel):
    interrupts = []

    def interrupt(cell):
        if "waiting" in cell.text and not interrupts:
            interrupts.append(threading.Timer(0.5, kernel.manager.interrupt_kernel).start())

    code = "%%dperf --progress off\nimport asyncio\nprint('waiting', flush=True)\nawait asyncio.Event().wait()"
    assert "CancelledError" in kernel.run(code, interrupt, timeout=60).text


def test_reloading_doubles_nothing_and_a_background_run_goes_on(kernel):
    lists = "ip.Completer.custom_matchers, ip.input_transformers_cleanup, ip.events.callbacks['pre_run_cell']"
    count = f"list(map(len, [{lists}]))"
    before = kernel.run(f"ip = get_ipython()\n{count}").text
    kernel.run("%dperf on\nrun = %gpipe model data --loss cross_entropy --chunks 2 --steps 99999 --background")
    kernel.run("%reload_ext dlnb\n%reload_ext dlnb")
    assert "dlnb-badge" in str(kernel.run("pass").displays)
    assert kernel.run(f"%dperf off\n{count}").text == before
    assert kernel.run("dlnb.last_run() is run, run.status, run.stop().status").text == "(True, 'running', 'stopped')"


def test_a_badge_does_not_blame_a_cell_for_a_background_run(kernel):
    kernel.run("""
class Slow(nn.Module):
    def forward(self, x):
        time.sleep(0.06)
        return x
uneven = nn.Sequential(*model, Slow())""")
    line = "%gpipe uneven data --loss cross_entropy --balance 2,3 --chunks 2 --progress off --steps"
    # A badge has only the worst finding, which on a busy machine is another.
    kernel.run(f"%%dperf --out rec\n{line} 30")
    assert "stage-imbalance" in kernel.run("[each.kind for each in rec.findings]").text
    kernel.run("%dperf on")
    kernel.run(f"run = {line} 99999 --background")
    badge = str(kernel.run("time.sleep(4)").displays)
    kernel.run("%dperf off\nrun.stop()")
    assert "dlnb-badge" in badge and "stage-imbalance" not in badge


def test_a_background_run_counts_once_in_a_monitor_and_not_in_a_cells_profile(kernel):
    kernel.run("""
import threading
turns = threading.Semaphore(0)
def gated():
    for batch in list(data)[:1] * 21:
        turns.acquire()
        yield batch
def advance(steps):
    goal = len(run.losses) + steps
    turns.release(steps)
    while len(run.losses) < goal:
        time.sleep(0.01)
    time.sleep(0.5)
turns.release()
run = %gpipe model gated() --loss cross_entropy --stages 2 --chunks 2 --steps 21 --background --progress off
own = nn.Linear(2, 2)
sgd = torch.optim.SGD(own.parameters(), 0.1)
while not run.losses:
    time.sleep(0.01)
time.sleep(0.5)""")
    loop = "for _ in range(7):\n    own(torch.ones(2)).sum().backward()\n    sgd.step()"
    cell = kernel.run(f"%%dperf --out rec\nadvance(10)\n{loop}")
    assert kernel.run("rec.steps").text == "7" and "Its steps are left out" in cell.displays[-1]["text/plain"]
    kernel.run("%dperf --out rec\nadvance(10)\n%dperf off\nrun.wait()")
    assert kernel.run("rec.steps").text == "10" and re.search(r"^2 +cpu ", kernel.run("print(rec)").text, re.M)


def test_a_wrong_word_after_a_switch_gets_the_right_ones(kernel):
    assert (
        "--progress takes on, plain, off or a variable; got nope." in kernel.run("%bincount data --progress nope").text
    )


def test_dperf_around_gpipe_counts_its_steps(kernel):
    cell = kernel.run("%%dperf --out rec\nrun = %gpipe model data --loss cross_entropy --stages 2 --chunks 2 --steps 7")
    endings = [bundle["text/plain"].partition(":")[0] for bundle in cell.displays if "text/html" in bundle]
    assert endings == ["gpipe finished", "dperf finished"] and kernel.run("rec.steps").text == "7"


def test_dperf_around_remote_shows_each_worker(kernel, tmp_path):
    work = "import os\nheld = b'x' * (300_000_000 * int(os.environ['RANK']))\ntime.sleep(2)"
    kernel.run("pair = dlnb.workers.local(2, name='profiled')")
    try:
        cell = kernel.run(f"%%dperf --out rec\n%%remote pair\n{work}")
    finally:
        kernel.run("pair.terminate()")
    assert cell.status == "ok", cell.text
    text = cell.displays[-1]["text/plain"]
    first, second = map(float, re.findall(r"^\d +worker \d +[\d.]+ cores +([\d.]+) MB", text, re.M))
    assert 280 < second - first < 320 and "workers&#x27; memory" in cell.displays[-1]["text/html"]
    kernel.run(f"rec.save({str(tmp_path / 'kept')!r})")
    assert "worker 1" in str(dlnb.profiler.load(tmp_path / "kept"))


def test_dperf_around_remote_counts_each_ranks_steps(kernel):
    work = """import os, time, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
rows = range(20 + 5 * int(os.environ['RANK']))
for x in torch.utils.data.DataLoader(rows, collate_fn=lambda _: time.sleep(0.1) or torch.ones(3, 2)):
    model(x).sum().backward()
    optimizer.step()"""
    kernel.run("pair = dlnb.workers.local(2, name='stepping')")
    try:
        cell = kernel.run(f"%%dperf --out rec\n%%remote pair\n{work}")
        after = kernel.run("%%remote pair\nvars(torch.nn.Module)['_compiled_call_impl'] is None")
    finally:
        kernel.run("pair.terminate()")
    text = cell.displays[-1]["text/plain"]
    assert re.findall(r"^\d +worker \d .*B +(\d+) +[\d.]+ m?s +\d+%", text, re.M) == ["20", "25"], text
    assert "data-bound" in text and kernel.run("rec.steps").text in ("20", "25") and after.text.count("True") == 2


def test_the_public_names_are_the_designs():
    expected = {
        dlnb: "Error GPipe bincount compare confusion_matrix fit last_run load on_disk pipelined plan profile",
        dlnb.pipeline: "GPipe is_checkpointing is_recomputing",
        dlnb.profiler: "compare load",
        dlnb.tpu: "check convert",
        dlnb.workers: "attach clusters ec2 local ssh",
    }
    assert {module: " ".join(sorted(module.__all__)) for module in expected} == expected


# Takes away what only POSIX has. The standard library and other packages are loaded first, as they are on this system.
ELSEWHERE = """
import importlib, os, pkgutil, signal, sys
import IPython, torch, torch.distributed.pipelining, numba, matplotlib.figure, anywidget, botocore.session, filelock
import jupyter_server.base.handlers, torch._dynamo, pynvml, concurrent.futures.thread, multiprocessing.pool
import psutil, subprocess, tqdm, types
subprocess.signal = psutil.signal = types.SimpleNamespace(**vars(signal))  # On Windows, these two need no signals.
class Popen(subprocess.Popen):  # A child Python, such as the profiler's sampler, has no fork either.
    def __init__(self, command, *args, **keywords):
        if command[0] == sys.executable and "-c" in command:
            code = command.index("-c") + 1
            command = [*command[:code], "import os; del os.fork\\n" + command[code], *command[code + 1 :]]
        super().__init__(command, *args, **keywords)
subprocess.Popen = Popen
for name in ("fcntl", "resource", "pwd", "grp", "termios", "pty"):
    sys.modules[name] = None
for name in "fork killpg setsid getuid getpgid sched_getaffinity register_at_fork".split():
    delattr(os, name)
for name in "SIGKILL SIGHUP SIGSTOP SIGALRM SIGCHLD SIGPIPE pthread_sigmask".split():
    delattr(signal, name)
import dlnb
# A worker's own code, the Keras backends and the CUDA kernels are loaded only where they can run.
APART = ("dlnb.workers.agent.", "dlnb.tpu.", "dlnb.kernels.cuda.triton_kernels", "dlnb.kernels.cuda.triton_launch")
for module in pkgutil.walk_packages(dlnb.__path__, "dlnb."):
    if not module.name.startswith(APART):
        importlib.import_module(module.name)
shell = IPython.InteractiveShell.instance()
shell.run_line_magic("load_ext", "dlnb")
sys.platform = "win32"
shell.run_line_magic("dlnb", "doctor")
with dlnb.profile(progress=False):
    dlnb.fit(torch.nn.Linear(2, 2), [(torch.ones(4, 2), torch.ones(4, 2))], loss="mse", chunks=2, progress=False)
print(dlnb.bincount(torch.tensor([1, 1])).tolist())
for start in (dlnb.workers.local, lambda: dlnb.fit(torch.nn.Linear(2, 2), [], loss="mse", engine="distributed")):
    try:
        start()
    except dlnb.Error as error:
        print(error)
"""


@pytest.mark.slow
def test_it_imports_and_trains_without_what_only_posix_has():
    printed = subprocess.check_output([sys.executable, "-c", ELSEWHERE], text=True, env=os.environ)
    assert printed.splitlines()[0] == "[0, 2]" and printed.count("WSL") == 2
