"""Training beyond memory: the real peak and the pace, beside the plain loop and DeepSpeed's ZeRO-3 on NVMe.

Each contender runs in a new process. The peak is Linux's own record of resident memory, with mapped pages. While dlnb
is timed, another process holds the rest of the RAM, so that the page cache can't stand in for the disk. Its peak is
from a run without that, since Linux would evict the libraries' pages, and the peak would look lower.
DEEPSPEED_PYTHON names the Python of an environment that has DeepSpeed. Without it, that peer is left out.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.timing import in_turn, print_table

WIDTH, LAYERS, ROWS, TOKENS = 768, 24, 8, 256
_STATE = 16 * (12 * WIDTH + 13) * WIDTH * LAYERS  # Bytes of weights, gradients and AdamW's state.
_CACHE = 400_000_000  # Bytes of RAM that are left beside a contender's own.
_IMPORTS = 450_000_000
_FOLDER = Path(__file__).parents[1] / ".venv"  # On a disk, which the folder for temporary files may not be.
_PICTURE = Path(__file__).parents[1] / "docs/offload.png"
_TINY_LLAMA = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
_BALLOON = """
import mmap, pathlib, sys
pathlib.Path("/proc/self/oom_score_adj").write_text("1000")  # If RAM runs out, Linux is to end this process.
held = mmap.mmap(-1, int(sys.argv[1]), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
print(flush=True)
sys.stdin.read()
"""


def status(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(key))


def transformer(layers: int, width: int = WIDTH) -> nn.Sequential:
    torch.manual_seed(0)
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 12, 4 * width, **options) for _ in range(layers)))


def batch(rows: int = ROWS, width: int = WIDTH) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(rows, TOKENS, width, generator=torch.Generator().manual_seed(1))
    return inputs, inputs.roll(1, 1)


class Meter:
    """Counts the peak from its making, and times the steps between fetches. The first two steps warm up."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self._before, self._fetches = status("VmRSS"), list[float]()

    def data(self, one: Any, steps: int) -> Iterator[Any]:
        for _ in range(steps):
            yield one
            self._fetches.append(time.perf_counter())

    def report(self, losses: list[float], plan: str = "") -> None:
        steps = [after - before for before, after in pairwise(self._fetches)]
        found = {
            "peak": status("VmHWM") - self._before,
            "step": statistics.mean(steps[1:] or steps or [0]),
            "plan": plan,
        }
        print(json.dumps(found | {"loss": losses[-1]}))


def _plain(steps: int) -> None:
    def train(model: nn.Module, data: Any) -> list[float]:
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
        for inputs, target in data:
            optimizer.zero_grad()
            (loss := F.mse_loss(model(inputs), target)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            losses.append(loss.item())
        return losses

    train(transformer(2, 96), [batch(2, 96)])
    one, meter = batch(), Meter()
    meter.report(train(transformer(LAYERS), meter.data(one, steps)))


def _offloaded(steps: int, memory: int, layers: int) -> None:
    import dlnb

    options = {"loss": "mse", "lr": 1e-4, "clip": 1, "devices": "cpu", "progress": False}
    with dlnb.on_disk(_FOLDER):  # A small model takes the same way first, so that imports are not counted.
        dlnb.fit(transformer(24, 96), [batch(2, 96)] * 2, memory="10MB", **options)
    one, meter = batch(), Meter()
    with dlnb.on_disk(_FOLDER):
        model = transformer(layers)
    run = dlnb.fit(model, meter.data(one, steps), memory=memory, **options)
    meter.report(run.losses, str(run.plan).replace(" ·", ","))


def _llama(folder: str, memory: int) -> None:
    import transformers

    import dlnb

    def train(name: str, tokens: int, budget: int, meter: Meter) -> Any:
        with dlnb.on_disk(folder):
            model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/{name}", dtype=torch.float32)
        ids = torch.randint(1000, (2, tokens))
        data, options = meter.data({"input_ids": ids, "labels": ids}, 3), {"devices": "cpu", "progress": False}
        run = dlnb.fit(model, data, lr=1e-5, clip=1, memory=budget, save=f"{folder}/{name}-run", **options)
        with dlnb.on_disk(folder):
            model.save_pretrained(f"{folder}/{name}")
        return run

    train("small", 8, 90_000_000, Meter())
    run = train("large", 256, memory, meter := Meter())
    meter.report(run.losses, str(run.plan).replace(" ·", ","))


def _everything(folder: str, steps: int) -> None:
    import dlnb

    def train(layers: int, width: int, memory: str) -> Any:
        torch.manual_seed(0)
        one = torch.randn(64, width), torch.randint(width, (64,))
        options = {"loss": "cross_entropy", "clip": 1, "val": [one], "best": "min:val_loss", "check": True}
        options |= {"save": f"{folder}/{width}", "resume": True, "devices": "cpu", "progress": False}
        with dlnb.on_disk(folder):
            model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(layers)))
        run = dlnb.fit(model, [one] * 4, steps=steps, memory=memory, **options)
        dlnb.load(options["save"], model)
        return run

    train(6, 256, "3MB")
    meter = Meter()
    meter.report(train(18, 2048, "150MB").losses)


@contextmanager
def _rest_of_ram_taken(budget: int) -> Iterator[None]:
    size = psutil.virtual_memory().available - budget - _IMPORTS - _CACHE
    with subprocess.Popen([sys.executable, "-c", _BALLOON, str(size)], stdin=-1, stdout=-1) as balloon:
        assert balloon.stdout and balloon.stdout.readline()
        yield
        assert balloon.poll() is None, "RAM ran out, so the page cache was not kept small."


def _measure(*arguments: Any, budget: int = 0, python: str = sys.executable, module: str = "offload") -> dict[str, Any]:
    command = [python, "-m", f"benchmarks.{module}", json.dumps(arguments)]
    with _rest_of_ram_taken(budget) if budget else nullcontext():
        lines = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).splitlines()
    return next(json.loads(line) for line in reversed(lines) if line.startswith('{"peak'))


def offload_speed() -> None:
    contenders: dict[str, Any] = {"plain loop, no limit": lambda: _measure("plain", 4)}
    peaks = {}
    for name, share in [("a tenth", 0.1), ("half", 0.5), ("all", 1.0)]:
        size = int(share * _STATE)
        contenders[f"dlnb, {name} of the state"] = partial(_measure, "offloaded", 4, size, LAYERS, budget=size)
        peaks[f"dlnb, {name} of the state"] = _measure("offloaded", 3, size, LAYERS)["peak"]
    if python := os.environ.get("DEEPSPEED_PYTHON"):
        for tuning in ("lean", "fast"):  # It bypasses the page cache by itself.
            contenders[f"DeepSpeed, {tuning}"] = partial(_measure, 4, tuning, python=python, module="deepspeed_peer")
    found: dict[str, list[Any]] = in_turn(contenders, 2)
    steps = {name: statistics.median(each["step"] for each in runs) for name, runs in found.items()}
    points = {
        name: (peaks.get(name) or max(each["peak"] for each in runs), steps["plain loop, no limit"] / steps[name])
        for name, runs in found.items()
    }
    rows = [
        [
            name,
            f"{peak / 1e6:,.0f} MB",
            f"{steps[name]:.1f} s",
            f"{speed:.2f}x",
            f"{found[name][0]['loss']:.5f}",
            found[name][0]["plan"],
        ]
        for name, (peak, speed) in points.items()
    ]
    print_table([f"{_STATE / 1e6:,.0f} MB of state", "Peak", "A step", "Speed", "Loss of step 4", "Plan"], rows)
    _plot(points)


def _plot(points: dict[str, tuple[float, float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    ours = [(peak / 1e9, speed) for name, (peak, speed) in points.items() if name.startswith("dlnb")]
    axes.plot(*zip(*ours, strict=True), "o-", label="dlnb")
    for name, (peak, speed) in points.items():
        if not name.startswith("dlnb"):
            axes.plot(peak / 1e9, speed, "s", label=name)
    axes.set(xlim=0, ylim=(0, 1.1), xlabel="peak resident memory (GB)", ylabel="speed against the plain loop")
    axes.set_title("170M weights, float32 AdamW with clipping, two CPU cores", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", bbox_to_anchor=(0.9, 0))
    figure.savefig(_PICTURE, dpi=120)


def offload_depth() -> None:
    budget = _STATE // 10
    found = {layers: _measure("offloaded", 2, budget, layers) for layers in (12, 120)}
    rows = [
        [n, f"{each['peak'] / 1e6:.0f} MB", f"{each['peak'] / found[12]['peak']:.2f}x", each["plan"]]
        for n, each in found.items()
    ]
    print_table([f"Layers, in {budget / 1e6:.0f} MB", "Peak", "Against 12 layers", "Plan"], rows)


def offload_budget() -> None:
    with tempfile.TemporaryDirectory(dir=_FOLDER) as folder:
        peaks = [f"{_measure('everything', folder, steps)['peak'] / 1e6:.0f} MB" for steps in (2, 4)]
    print_table(["1.2 GB of state in 150 MB, with `check`, `val`, `best`, `save` and `load`", "Resumed"], [peaks])


def offload_llama() -> None:
    import transformers

    small = {"vocab_size": 8192, "hidden_size": 128, "intermediate_size": 512, "num_key_value_heads": 4}
    with tempfile.TemporaryDirectory(dir=_FOLDER) as folder:
        for name, shape in [("small", small), ("large", _TINY_LLAMA)]:
            config = transformers.LlamaConfig(num_hidden_layers=22, num_attention_heads=32, **shape)
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
                f"{folder}/{name}"
            )
        found = _measure("llama", folder, 1_100_000_000)
    print_table(["1.1B weights in 1,100 MB: peak", "Plan"], [[f"{found['peak'] / 1e6:,.0f} MB", found["plan"]]])


if __name__ == "__main__":
    contender, *rest = json.loads(sys.argv[1])
    {"plain": _plain, "offloaded": _offloaded, "llama": _llama, "everything": _everything}[contender](*rest)  # type: ignore[operator]
