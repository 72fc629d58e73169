"""What profiling costs, and how true it is: `python -m benchmarks.profiler [PART ...]`."""

import contextlib
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from jupyter_client.manager import start_new_kernel
from torch import nn
from torch.utils.data import DataLoader

import dlnb
from benchmarks.timing import Stopwatch, in_turn, print_table, run_parts, spread
from dlnb.machine.processes import SAMPLER
from dlnb.profiler import recording
from dlnb.profiler.store import file_format
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import PHASES, End, Facts, Sample, Steps
from dlnb.profiler.view import View


def train(model: nn.Module, batches: Any, optimizer: Any, after: Callable[[], Any] = lambda: None) -> None:
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        after()


@contextlib.contextmanager
def _kernel() -> Iterator[Callable[..., str]]:
    """A real kernel, whose messages are received on the same cores."""
    manager, client = start_new_kernel(extra_arguments=["--log-level=ERROR"])

    def run(code: str, hear: Callable[[Any], Any] = lambda _: None) -> str:
        printed = []

        def take(message: Any) -> None:
            hear(message)
            printed.append(message["content"]["text"] if message["content"].get("name") == "stdout" else "")

        assert client.execute_interactive(code, output_hook=take)["content"]["status"] == "ok", code
        return "".join(printed)

    try:
        run("%load_ext dlnb")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


_SETUP = """
import time, torch
from benchmarks.profiler import SelfTimed
torch.set_num_threads(1)
loop = SelfTimed(0.016)
"""


class SelfTimed:
    """A loop whose real work times itself, so that the little time around that work can be read precisely.

    A shared machine changes a step's time by far more than 1%. It changes the time around the work only in proportion.
    """

    def __init__(self, seconds: float) -> None:
        self._matrix, self._seconds, self._worked = torch.randn(512, 512), seconds / 4, 0.0
        self._model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)))
        self._model[5].register_forward_hook(self._work)
        self._model[5].weight.register_hook(self._work)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 0)
        self._optimizer.register_step_pre_hook(self._work)

    def _work(self, *_: Any) -> None:
        """Matrix products, which empty the CPU's caches as a model does. Each phase has some."""
        start = time.thread_time()
        while time.thread_time() - start < self._seconds:
            self._matrix.relu()[:16] @ self._matrix
        self._worked += time.thread_time() - start

    def overheads(self, steps: int, warm_up: int) -> list[float]:
        """CPU seconds in a step, beside the work: in the loop's thread, in other threads, and in the sampler."""
        batch = torch.randn(2, 4), torch.randint(4, (2,))
        samplers = [each for each in psutil.process_iter(["cmdline"]) if SAMPLER in (each.info["cmdline"] or ())]

        def run(count: int) -> list[float]:
            loader = DataLoader(range(count), None, collate_fn=lambda _: self._work() or batch)
            train(self._model, loader, self._optimizer)
            tasks = (path for each in samplers for path in Path(f"/proc/{each.pid}/task").glob("*/schedstat"))
            sampler = sum(int(path.read_text().split()[0]) for path in tasks) / 1e9
            return [time.thread_time() - self._worked, time.process_time() - time.thread_time(), sampler]

        before, after = [run(count) for count in (warm_up, steps)]
        return [(b - a) / steps for a, b in zip(before, after, strict=True)]


def slowdown() -> None:
    """In a real kernel, from the 5th to the 13th second of a loop. All CPU time counts, as if no core were free."""
    magics = {"none": "", "`%%dperf`": "%%dperf\n", "`%%dperf --progress off`": "%%dperf --progress off\n"}
    with _kernel() as run:
        run(_SETUP)

        def overheads(magic: str) -> Any:
            return json.loads(run(f"{magic}print(loop.overheads(500, 300))"))

        found: Any = in_turn({name: partial(overheads, magic) for name, magic in magics.items()}, 5)
    rows = []
    for name in list(magics)[1:]:
        added = [[a - b for a, b in zip(*pair, strict=True)] for pair in zip(found[name], found["none"], strict=True)]
        columns = [spread([1e6 * each for each in column], "{:.0f}") for column in zip(*added, strict=True)]
        rows.append([name, *columns, spread([sum(each) / 0.016 for each in added], "{:.2%}")])
    print_table(["µs added to a step of 16 ms", "The loop's thread", "Other threads", "The sampler", "In all"], rows)


def per_step() -> None:
    """Steps so small that the hooks' own time shows, on one thread. The sampler's and the view's work count too."""

    def row(layers: int, source: str) -> list[str]:
        model = nn.Sequential(nn.Linear(4, 4), *(nn.Identity() for _ in range(layers - 1)))
        optimizer, batch = torch.optim.SGD(model.parameters(), 1e-3), (torch.randn(2, 4), torch.randint(4, (2,)))

        def seconds(context: Callable[[], Any]) -> float:
            batches = [batch] * 1000 if source == "a list" else DataLoader([batch] * 1000, None)
            with context():
                train(model, Stopwatch(batch, 500), optimizer)
                start = time.perf_counter()
                train(model, batches, optimizer)
                return (time.perf_counter() - start) / 1000

        contexts = [contextlib.nullcontext, lambda: dlnb.profile(progress=False), torch.profiler.profile]
        plain, *others = in_turn({each: lambda each=each: seconds(each) for each in contexts}, 25).values()
        added = [spread([1e6 * (a - b) for a, b in zip(times, plain, strict=True)], "{:.0f}") for times in others]
        return [f"{layers + 1} modules, from {source}", f"{1e6 * statistics.median(plain):.0f}", *added]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rows = (row(layers, source) for layers, source in [(4, "a list"), (4, "a DataLoader"), (99, "a DataLoader")])
    print_table(["µs", "A step", "dlnb adds", "`torch.profiler` adds"], rows)
    torch.set_num_threads(threads)


def first_frame() -> None:
    """In a new kernel, from sending the cell."""

    def seconds() -> tuple[float, float]:
        seen: dict[str, float] = {}

        def hear(message: Any) -> None:
            if message["msg_type"] == "display_data" or "CPU, in cores" in str(message["content"])[:100_000]:
                seen.setdefault(message["msg_type"], time.perf_counter() - start)

        with _kernel() as run:
            start = time.perf_counter()
            run("%%dperf\nimport time; time.sleep(1.5)", hear)
        return seen["display_data"], seen["comm_msg"]

    columns = zip(*(seconds() for _ in range(9)), strict=True)
    print_table(["Seconds until the view appears", "Until it has curves"], [[spread(c, "{:.2f}") for c in columns]])


def shares() -> None:
    """Sleeps are planted in each phase, and time themselves."""

    def row(milliseconds: tuple[int, ...], source: str) -> list[str]:
        slept = dict.fromkeys(PHASES, 0.0)

        def sleep(phase: str) -> None:
            start = time.perf_counter()
            time.sleep(milliseconds[PHASES.index(phase)] / 1000)
            slept[phase] += time.perf_counter() - start

        def fetch(_: Any = None) -> Any:
            sleep("data")
            return torch.ones(2, 4), torch.zeros(2, dtype=torch.long)

        model = nn.Linear(4, 4)
        model.register_forward_hook(lambda *_: sleep("forward"))
        model.weight.register_hook(lambda _: sleep("backward"))
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        optimizer.register_step_pre_hook(lambda *_: sleep("optimizer"))
        batches = DataLoader(range(100), collate_fn=fetch) if source == "DataLoader" else map(fetch, range(100))
        with dlnb.profile(progress=False) as rec:
            train(model, batches, optimizer, lambda: sleep("other"))
        planted, found = ([100 * each[name] / sum(each.values()) for name in PHASES] for each in (slept, rec.phases))
        cells = [f"{a:.1f} / {b:.1f}" for a, b in zip(planted, found, strict=True)]
        return [source, *cells, f"{max(abs(a - b) for a, b in zip(planted, found, strict=True)):.1f}"]

    cases = [((4, 8, 12, 4, 2), "DataLoader"), ((20, 3, 3, 1, 10), "DataLoader"), ((10, 5, 5, 2, 10), "iterator")]
    print_table(["Slept / reported, in %", *PHASES, "Largest error, in points"], (row(*case) for case in cases))


def day() -> None:
    """A day on 16 cores, with ten samples and five steps a second, and one spike of memory that lasts one sample."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # Its heap has no freed memory to hide growth in.
        print_table(["In memory", "In the notebook", "As a file", "The 9 GB spike is drawn at"], [pool.apply(_day)])


def _day() -> list[str]:
    rng, history, view = random.Random(0), History(), View(progress=False)

    def records(second: int) -> Iterator[Any]:
        for start in (second + tenth / 10 for tenth in range(10)):
            memory = 9e9 if start == 40_000 else rng.uniform(2e9, 3e9)
            yield Sample(start, start + 0.1, "fast", {"cpu": rng.uniform(0, 16), "memory": memory, "held": memory})
        for start in (second, second + 0.5):
            names = [*(f"core{number}" for number in range(16)), "free", "read", "written", "received", "sent"]
            yield Sample(start, start + 0.5, "slow", {name: rng.random() * (1, 1e9)[name[0] != "c"] for name in names})
        for start in (second + fifth / 5 for fifth in range(5)):
            yield Steps(start, start + 0.2, 1, tuple(rng.uniform(0, 0.08) for _ in PHASES), 32, 0, 0.2)

    before = psutil.Process().memory_info().rss
    for second in range(86_400):
        new = [
            *records(second),
            *[Facts({"cores": 16})] * (second == 0),
            *[End(86_400, "finished")] * (second == 86_399),
        ]
        for record in new:
            history.add(record)
        view.show(new, None)
        with view._live.current():
            pass
    held = psutil.Process().memory_info().rss - before
    with tempfile.TemporaryDirectory() as folder:
        file_format.write(path := Path(folder, "day"), history)
        size = path.stat().st_size
    rec = recording.Recording(history, view)
    drawn = rec.plot().axes[2].collections[0].get_paths()[0].vertices[:, 1].max()
    output = len(json.dumps(rec._repr_mimebundle_()))
    return [f"{held / 1e6:.0f} MB", f"{output / 1e3:.0f} kB", f"{size / 1e6:.1f} MB", f"{drawn / 1e9:g} GB"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["DLNB_HOME"] = home
        run_parts([slowdown, per_step, first_frame, shares, day], f"torch {torch.__version__}")
