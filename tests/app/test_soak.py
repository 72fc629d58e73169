"""200 mixed cells, many of them interrupted at a random moment, leave the kernel as they found it."""

import ast
import os
import random
from collections import Counter
from importlib.util import find_spec

import pytest
from ipykernel.iostream import IOPubThread

from tests.support import kernel as kernels

pytestmark = pytest.mark.slow

TOOLS = """
# A traceback with context makes IPython keep each of its files, parsed, which is some MB for one of JAX's.
%xmode Plain
import asyncio, collections, contextlib, ctypes, gc, os, re, signal, sys, threading, psutil, zmq
zmq.Frame(bytes(2**17))  # pyzmq starts a thread for the first large message, whenever that comes.
# Before Python 3.13, an interrupt inside is_alive marks the thread as ended. ipykernel then garbles its messages.
sys.stdout.pub_thread.thread.is_alive = lambda: True
pair, spare = dlnb.workers.local(2, name="soak"), dlnb.workers.local(name="spare")
opt = torch.optim.SGD(model.parameters(), 0.01)
labels = torch.randint(5, (1000,))
rows = torch.randn(8, 6).numpy()

def loop(steps):
    for x, y in (data * steps)[:steps]:
        nn.functional.cross_entropy(model(x), y).backward()
        opt.step()
        opt.zero_grad()

@contextlib.contextmanager
def interrupted_after(seconds):
    # As Jupyter does it, to this kernel's own group.
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(os.getpid(), signal.SIGINT))
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)

def handles():
    links = ["/proc/self/fd/" + name for name in os.listdir("/proc/self/fd")]
    targets = [os.path.realpath(link) for link in links if os.path.islink(link)]
    # Sockets, pipes and nameless files are counted by kind, since a connection that is made again has other inodes.
    return collections.Counter(re.sub(":.[0-9]+.$|#[0-9]+ [(]deleted[)]", "", target) for target in targets)

def children():
    found = set()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found.add((child.pid, child.name()))
    return found

def end_the_panel_and_the_form():
    get_ipython().run_line_magic("ec2", "attach spare --out spare")
    spare.terminate()
    for thread in threading.enumerate():
        if thread.name in ("dlnb-panel", "dlnb-form"):
            thread.join(30)

def views():
    return sum(type(each).__name__ in ("Board", "Form", "Panel") for each in gc.get_objects())

def census():
    end_the_panel_and_the_form()
    get_ipython().displayhook.flush()  # Out keeps every cell's value.
    pair.run(lambda: None)  # An interrupt may have cost it its connections, which are kept for the next call.
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # glibc keeps some tens of MB that were freed, by chance.
    # ipykernel keeps a socket for each thread that has shown something, and closes ended threads' every ten seconds.
    output = sys.stdout.pub_thread
    asyncio.run_coroutine_threadsafe(output._event_pipe_gc(), output.io_loop.asyncio_loop).result()
    me, before, earlier = psutil.Process(), handles(), children()
    time.sleep(0.2)  # Only what stays open counts.
    return {
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "processes": dict(collections.Counter(name for _, name in earlier & children())),
        "files": dict(before & handles()),
        "widgets": len(get_ipython().kernel.comm_manager.comms),
        "listed": [run.title for run in dlnb.core.run_registry.inherited().entries() if not run.ended],
        "kept": len(os.listdir(os.environ["DLNB_ROSTER"])),
        "hooks": len(torch.nn.modules.module._global_forward_hooks) + len(dlnb.core.broadcast._listeners),
        "callbacks": sum(map(len, get_ipython().events.callbacks.values())),
        "modes": (torch.is_grad_enabled(), torch._C._len_torch_dispatch_stack(), torch.get_num_threads()),
        "views": views(),
        "memory": me.memory_info().rss,
    }
"""
TRAIN = "%gpipe model data --loss cross_entropy --optimizer opt --stages 2 --chunks 2"
NET = "import keras\nnet = keras.Sequential([keras.Input((6,)), keras.layers.Dense(4)])\nnet.compile('sgd', 'mse')"
# Each with how often it comes. A picture takes a third of a second, so those that draw one are fewer.
CELLS = {
    f"run = {TRAIN} --steps 4": 2,
    f"run = {TRAIN} --steps 4 --progress off --val data": 4,
    f"run = {TRAIN} --steps 3 --progress plain": 1,
    f"try:\n    {TRAIN} --steps 9999 --background --progress off\nfinally:\n    dlnb.last_run().stop()": 2,
    "%%gpipe model --stages 2 --recompute always --progress off\nloop(5)": 2,
    "%gpipe model data --loss mse": 1,
    "%%dperf\nloop(5)": 3,
    f"%%dperf --progress off\n{TRAIN} --steps 2 --progress off": 2,
    "%dperf 1 / 0": 1,
    "try:\n    %dperf on\n    loop(2)\nfinally:\n    %dperf off": 1,
    "spread = %bincount labels": 1,
    "spread = %bincount data --progress off": 2,
    "%%remote pair --out r\ntime.sleep(0.1)\nr = 1": 4,
    f"%%tpu --target v5e-1 --batch-size 8\n{NET}": 1,
    "tpu_model.fit(rows, rows[:, :4], batch_size=4, epochs=3)": 1,
    "%ec2 attach spare --out spare": 1,
    "%ec2 --out spare": 1,
    "%ec2 list": 1,
    "%reload_ext dlnb": 1,
}
if not find_spec("keras"):
    CELLS = {code: share for code, share in CELLS.items() if "tpu" not in code}
MISTAKES = ("%gpipe model data --loss mse", "%dperf 1 / 0")


@pytest.mark.skipif(not hasattr(IOPubThread, "_event_pipe_gc"), reason="this ipykernel leaks a socket for each thread")
def test_soak(tmp_path):
    (tmp_path / "roster").mkdir()
    chance = random.Random(0)
    env = {"DLNB_ROSTER": str(tmp_path / "roster"), "DLNB_HOME": str(tmp_path / "state"), "KERAS_BACKEND": "jax"}
    with kernels.start(tmp_path, env=os.environ | env) as kernel:

        def run(count):
            assert kernel.run("spare = dlnb.workers.local(name='spare')").status == "ok"
            for code in chance.choices(list(CELLS), list(CELLS.values()), k=count):
                delay = chance.uniform(0.001, 0.25) if chance.random() < 0.5 else 0
                cell = kernel.run(f"with interrupted_after({delay}):\n    exec(get_ipython().transform_cell({code!r}))")
                assert cell.status == "ok" or code in MISTAKES or "KeyboardInterrupt" in cell.text, code + cell.text
                interrupts.append("KeyboardInterrupt" in cell.text)
                if "finally:" in code:  # The interrupt may have come within it.
                    assert kernel.run(code.partition("finally:")[2].strip() + "\nNone").status == "ok"
            return ast.literal_eval(kernel.run("census()").text)

        interrupts = []
        try:
            assert kernel.run(kernels.SETUP + TOOLS).status == "ok"
            for code in CELLS:
                kernel.run(code)
            counts = [run(0), run(100), run(100)]
        finally:
            kernel.run("pair.terminate(), spare.terminate()")
    assert [each["listed"] for each in counts] == [[], [], []]
    memory = [each.pop("memory") for each in counts]
    assert max(each.pop("views") for each in counts) <= 5  # Those of `run`, `spread`, last_run and the last error.
    assert max(each.pop("kept") for each in counts) <= 20  # Ended runs, for the side panel.
    for kind in ("files", "processes"):  # One that was still ending at the first count is no leak.
        first, second, third = (Counter(each.pop(kind)) for each in counts)
        assert not second - first and not third - first
    assert counts[0] == counts[1] == counts[2]
    assert counts[0]["widgets"] == 0
    assert sum(interrupts) > 20
    assert memory[2] - memory[1] < 0.05 * memory[1], memory
