"""The cases. Each runs in a process of its own, on the first GPU or else on the CPU."""

import json
import math
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

import dlnb
from dlnb.app.self_test.models import RATE, Checkpointed, Recurrent, batches, mlp, plain_loop, updates
from dlnb.core.errors import one_line
from dlnb.core.units import format_duration, format_size
from dlnb.machine.gpus import Gpus

Outcome = tuple[str, str]
CARDS = torch.cuda.device_count()
DEVICE = torch.device("cuda", 0) if CARDS else torch.device("cpu")
_ONE_STAGE: dict[str, Any] = {"stages": 1, "chunks": 1, "recompute": "always"}


def _outcome(passed: bool, detail: str) -> Outcome:
    return "passed" if passed else "FAILED", detail


def _fit(model: nn.Module, data: Any, **options: Any) -> Any:
    usual: dict[str, Any] = {"loss": "cross_entropy", "optimizer": "sgd", "lr": RATE, "devices": DEVICE}
    return dlnb.fit(model, data, progress=False, **usual | options)


def _compare(expected: list[torch.Tensor], actual: list[torch.Tensor], limit: float = 2e-3, note: str = "") -> Outcome:
    errors = [float((a - b).norm() / a.norm()) for a, b in zip(expected, actual, strict=True)]
    worst = math.nan if any(map(math.isnan, errors)) else max(errors)
    return _outcome(worst < limit, f"{note}The gradients of {len(errors)} tensors differ by at most {worst:.1e}.")


def _like_the_plain_loop(build: Callable[[], nn.Module], data: Any = None, note: str = "", **options: Any) -> Outcome:
    data = data or batches()
    expected = updates(build, lambda model: plain_loop(model, data, DEVICE))
    return _compare(expected, updates(build, lambda model: _fit(model, data, **options)), note=note)


def _in_own_loop(build: Callable[[], nn.Module]) -> Outcome:
    """`pipelined` keeps the plain loop's dropout masks, so the two can be compared with dropout on."""

    def train(model: nn.Module) -> None:
        with dlnb.pipelined(model, devices=DEVICE, recompute="always", progress=False):
            plain_loop(model, batches(), DEVICE)

    return _compare(updates(build, lambda model: plain_loop(model, batches(), DEVICE)), updates(build, train))


def _without_dropout(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.LSTM):
            setattr(module, "p" if isinstance(module, nn.Dropout) else "dropout", 0.0)
    return model


def _with_dropout(build: Callable[[], nn.Module]) -> Outcome:
    """Chunks draw other masks than the plain loop. So with dropout, `fit` is compared with itself."""
    layout: dict[str, Any] = {"stages": 2, "chunks": 2, "devices": [DEVICE] * 2, "seed": 1}

    def fitted(make: Callable[[], nn.Module], recompute: str) -> list[torch.Tensor]:
        return updates(make, lambda model: _fit(model, batches(), recompute=recompute, **layout))

    if (first := _in_own_loop(build))[0] != "passed":
        return first
    plain = updates(lambda: _without_dropout(build()), lambda model: plain_loop(model, batches(), DEVICE))
    kept = fitted(build, "never")
    if _compare(plain, kept)[0] == "passed":
        return "FAILED", "Dropout had no effect."
    actual = fitted(lambda: _without_dropout(build()), "always") + fitted(build, "always")
    return _compare(plain + kept, actual)


def machine() -> Outcome:
    if not CARDS and (unused := Gpus().cards) and "CUDA_VISIBLE_DEVICES" not in os.environ:
        words = f"torch {torch.__version__} can't use the {unused[0].name}, so every case ran on the CPU."
        return "FAILED", f"{words} Install a build of torch for your driver's CUDA."
    cards = ", ".join(torch.cuda.get_device_name(number) for number in range(CARDS))
    where = f"CUDA {torch.version.cuda}, {cards}." if CARDS else "and no GPU, so every case ran on the CPU."
    return "passed", f"torch {torch.__version__}, {where}"


def recomputation() -> Outcome:
    return _with_dropout(mlp)


def checkpointing() -> Outcome:
    return _with_dropout(lambda: nn.Sequential(mlp()[0], Checkpointed(), Checkpointed(), *mlp(depth=1)))


def lstm() -> Outcome:
    return _with_dropout(lambda: nn.Sequential(mlp()[0], Recurrent(), *mlp(depth=1)))


def own_loop() -> Outcome:
    def build() -> nn.Module:
        layers = (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(3))
        return nn.Sequential(nn.Unflatten(1, (4, 16)), *layers, nn.Flatten(), mlp()[-1])

    return _in_own_loop(build)


def half_precision() -> Outcome:
    is_old = bool(CARDS) and not torch.cuda.is_bf16_supported(including_emulation=False)
    name, dtype = ("fp16", torch.float16) if is_old else ("bf16", torch.bfloat16)
    expected = updates(lambda: mlp(dropout=0), lambda model: plain_loop(model, batches(), DEVICE, dtype))
    seen = set[torch.dtype]()

    def train(model: Any) -> None:
        model[-1].register_forward_hook(lambda *call: seen.add(call[-1].dtype))
        _fit(model, batches(), precision=name, **_ONE_STAGE)

    actual = updates(lambda: mlp(dropout=0), train)
    if dtype not in seen:  # The limit below is wide enough for float32.
        return "FAILED", f"The model did not run in {name}."
    return _compare(expected, actual, 0.03, f"In {name}. ")


def offloading() -> Outcome:
    """The weights and their gradients take 540 MB, or 134 MB on a CPU."""
    width, memory, runs = 2048 if CARDS else 1024, "300MB" if CARDS else "60MB", []
    data = batches(width=width, count=2)

    def build() -> nn.Module:
        model = mlp(width, 16, 0)
        for weight in (each for each in model.parameters() if each.dim() == 2):
            nn.init.normal_(weight, std=1.4 / math.sqrt(width))  # So that gradients reach the first layer.
        return model

    expected = updates(build, lambda model: plain_loop(model, data, DEVICE))
    actual = updates(build, lambda model: runs.append(_fit(model, data, memory=memory)))
    if "offload" not in str(runs[0].plan):
        return "FAILED", f"The plan for {memory} offloads nothing."
    return _compare(expected, actual, note=f"In {memory}. ")


def _on_two(note: str, **options: Any) -> Outcome:
    if CARDS == 1:
        return "skipped", "It needs two GPUs."
    devices = ["cuda:0", "cuda:1"] if CARDS else ["cpu", "cpu"]
    return _like_the_plain_loop(lambda: mlp(dropout=0), None, note, devices=devices, stages=2, chunks=4, **options)


def two_devices() -> Outcome:
    return _on_two("Two stages in threads. ")


def two_processes() -> Outcome:
    return _on_two(f"Over {'NCCL' if CARDS else 'gloo'}. ", engine="distributed")


def peak() -> Outcome:
    """The plain loop's activations alone would take 800 MB."""
    budget, process, done = 400e6, psutil.Process(), threading.Event()
    _fit(mlp(), batches(), stages=2, chunks=2, devices=[DEVICE] * 2)  # Loads torch's code, which no budget covers.
    data, sizes, reserved = batches(16_384, 256, 2), [process.memory_info().rss], 0
    if CARDS:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(DEVICE)
        reserved = torch.cuda.memory_reserved(DEVICE)

    def sample() -> None:
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    _fit(mlp(256, 16), data, memory=int(budget))
    done.set()
    used = torch.cuda.max_memory_reserved(DEVICE) - reserved if CARDS else max(sizes) - sizes[0]
    return _outcome(used < 1.05 * budget, f"{format_size(used)} of {format_size(budget)}.")


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if CARDS:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def step_time() -> Outcome:
    width, rows = (2048, 1024) if CARDS else (512, 256)
    model, (batch,), times = mlp(width, 8).to(DEVICE), batches(rows, width, 1), []

    def data() -> Iterator[Any]:
        yield from [batch] * 3
        _seconds(lambda: None)
        start = time.perf_counter()
        yield from [batch] * 20
        times.append((_seconds(lambda: None) + time.perf_counter() - start) / 20)

    for _ in range(3):
        plain_loop(model, data(), DEVICE)
        _fit(model, data(), lr=1e-3)
    plain, own = min(times[::2]), min(times[1::2])
    return _outcome(own < 2 * plain, f"{format_duration(own)}, and {format_duration(plain)} in the plain loop.")


def counting() -> Outcome:
    generator, ratios = torch.Generator().manual_seed(0), []
    for bins in (3, 1000, 1_000_000):
        values = torch.randint(bins, (5_000_000,), generator=generator).to(DEVICE)
        weights = torch.rand(len(values), generator=generator, dtype=torch.float64).to(DEVICE)
        if not torch.equal(dlnb.bincount(values), torch.bincount(values)):
            return "FAILED", f"The counts for {bins:,} bins are not torch's."
        if not torch.allclose(dlnb.bincount(values, weights), torch.bincount(values, weights), rtol=1e-9):
            return "FAILED", f"The weighted counts for {bins:,} bins are not torch's."
        best = [min(_seconds(lambda: each(values)) for _ in range(5)) for each in (torch.bincount, dlnb.bincount)]  # noqa: B023
        ratios.append(best[0] / best[1])
    return "passed", f"The same counts as torch, {statistics.median(ratios):.1f}x as fast."


def recording() -> Outcome:
    def slowly(rows: Any) -> Any:
        time.sleep(0.05)
        return rows[0]

    plain_loop(model := mlp(), batches(), DEVICE)
    data: Any = batches(count=30)
    with dlnb.profile(progress=False) as rec:
        plain_loop(model, DataLoader(data, collate_fn=slowly), DEVICE)
    kinds, sees_gpu = [each.kind for each in rec.findings], "cuda:0" in str(rec)
    passed = rec.steps == 30 and "data-bound" in kinds and rec.phases["data"] > 1.3 and sees_gpu == bool(CARDS)
    return _outcome(
        passed, f"{rec.steps} of 30 steps, {', '.join(kinds) or 'no finding'}{', the GPU is read' * sees_gpu}."
    )


def main(name: str, answer: str) -> None:
    torch.backends.cudnn.allow_tf32 = False
    try:
        outcome = globals()[name]()
    except Exception as error:
        outcome = "FAILED", one_line(error)[:300]
    Path(answer).write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
