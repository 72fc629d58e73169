"""What the side panel costs a busy kernel, and how soon the server answers it. No browser draws here."""

import contextlib
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from jupyter_client.blocking.client import BlockingKernelClient

from benchmarks.timing import in_turn, print_table, ratios, run_parts, spread
from tests.support import lab

LOOP = """
import time, torch
model = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(4)])
optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(256, 512)

def step_time(seconds):
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        steps += 1
    return (time.perf_counter() - start) / steps

step_time(1)
"""


@contextlib.contextmanager
def served_kernel() -> Iterator[tuple[Callable[[str], object], BlockingKernelClient]]:
    """A function that asks a route about the kernel, and a client of it."""
    with tempfile.TemporaryDirectory() as home, lab.server(Path(home)) as server:
        kernel = server.ask("POST", "api/kernels", {"name": "python3"})["id"]
        client = BlockingKernelClient(connection_file=f"{home}/jupyter_runtime_dir/kernel-{kernel}.json")
        client.load_connection_file()
        client.start_channels()
        client.wait_for_ready()
        client.execute(LOOP, reply=True)
        try:
            yield lambda routes: server.ask("GET", f"{routes}/kernels/{kernel}"), client
        finally:
            client.stop_channels()


def sampling() -> None:
    with served_kernel() as (ask, client):

        def step_time(shown: bool) -> float:
            samples = [threading.Timer(delay, ask, ["dlnb"]) for delay in (0.5, 1.5) if shown]
            for sample in samples:
                sample.start()
            reply = client.execute("", user_expressions={"step": "step_time(2)"}, reply=True)
            return float(json.loads(reply["content"]["user_expressions"]["step"]["data"]["text/plain"]))

        shown, hidden = in_turn({each: partial(step_time, each) for each in (True, False)}, rounds=15).values()
    row = [f"{1000 * statistics.median(hidden):.1f} ms", spread(ratios(shown, hidden))]
    print_table(["Step with the panel hidden", "With a sample each second"], [row])


def answers() -> None:
    with served_kernel() as (ask, client):

        def seconds(routes: str) -> float:
            time.sleep(0.1)
            start = time.perf_counter()
            ask(routes)
            return time.perf_counter() - start

        ask("dlnb")
        client.execute("sum(range(10**12))")  # It never lets go of Python's lock.
        ours, jupyters = in_turn({each: partial(seconds, each) for each in ("dlnb", "api")}, rounds=40).values()
    row = [spread([1000 * each for each in ours], "{:.1f} ms"), spread(ratios(ours, jupyters))]
    print_table(["A sample, while the kernel holds the GIL", "Over Jupyter's own route for a kernel's state"], [row])


if __name__ == "__main__":
    run_parts([sampling, answers], "## The extension")
