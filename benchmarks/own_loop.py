"""`%%gpipe` around Hugging Face's Trainer: its overhead, the overlap of two stages, and the largest model."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import dlnb
from benchmarks.offload import Meter, status
from benchmarks.speed import DEVICES
from benchmarks.timing import in_turn, print_table, ratios, spread

_BUDGET = 300_000_000
_NAP = 0.02  # Seconds.
_FOLDER = Path(__file__).parents[1] / ".venv"  # On a disk, which the folder for temporary files may not be.


def _llama(layers: int, width: int) -> Any:
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, num_hidden_layers=layers, **sizes))


def _text(tokens: int) -> dict[str, Tensor]:
    ids = torch.randint(2048, (tokens,))
    return {"input_ids": ids, "labels": ids}


def _train(model: Any, row: Any, options: dict[str, Any] | None, **settings: Any) -> float:
    """The seconds of `trainer.train()`, with the magic if there are `options`."""
    import transformers

    with tempfile.TemporaryDirectory(dir=_FOLDER) as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": []}
        arguments = transformers.TrainingArguments(folder, **quiet | settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=[row] * 1000)
        trainer.remove_callback(transformers.PrinterCallback)
        began = time.perf_counter()
        with nullcontext() if options is None else dlnb.pipelined(model, progress=False, **options):
            trainer.train()
        return time.perf_counter() - began


def trainer_overhead() -> None:
    model, row = _llama(6, 256), _text(128)
    train = partial(_train, model, row, max_steps=20, per_device_train_batch_size=4)
    train({})
    times = in_turn({"plain": partial(train, None), "dlnb": partial(train, {})}, 7)
    found = [f"{statistics.median(times['plain']):.1f} s", spread(ratios(times["plain"], times["dlnb"]))]
    print_table(["20 steps of the Trainer", "Speed with the magic"], [found])


class _Sleep(torch.autograd.Function):
    """Its backward pass takes twice as long as its forward pass, and neither needs a core."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        time.sleep(_NAP)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        time.sleep(2 * _NAP)
        return gradient


class _Sleeper(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _Sleep.apply(super().forward(x))


class _Sleepers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(_Sleeper(4, 4), _Sleeper(4, 4))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"loss": self.layers(x).mean()}


def trainer_overlap() -> None:
    """Without the magic, the same two layers take turns, as they do under `device_map`."""
    settings = {"max_steps": 8, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    train = partial(_train, _Sleepers(), {"x": torch.ones(4)}, **settings)
    train(two := {"devices": DEVICES})
    times = in_turn({"turns": partial(train, None), "dlnb": partial(train, two)}, 3)
    found = [f"{statistics.median(times['turns']):.1f} s", spread(ratios(times["turns"], times["dlnb"]))]
    print_table(["8 steps of 8 micro-batches, taking turns", "Speed with the magic"], [found])


def _peak(layers: int, with_magic: bool) -> None:
    """From building the model to saving a checkpoint. A small model goes first, so that imports are not counted."""
    settings = {"max_steps": 2, "per_device_train_batch_size": 1, "activation_checkpointing": True, "use_cpu": True}
    settings |= {"save_strategy": "steps", "save_steps": 2}
    for depth, width, memory in [(6, 64, 3_000_000), (layers, 512, _BUDGET)]:
        Meter()
        before = status("VmRSS")
        with dlnb.on_disk(_FOLDER) if with_magic else nullcontext():
            model = _llama(depth, width)
        options = {"memory": memory, "devices": "cpu", "offload": _FOLDER} if with_magic else None
        seconds = _train(model, _text(128 if width > 64 else 4), options, **settings)
    print(json.dumps([status("VmHWM") - before, sum(map(torch.numel, model.parameters())), seconds]))


def trainer_largest() -> None:
    """Without the magic, layers are added until the peak crosses the budget. With it, 12 times as many weights."""

    def measure(layers: int, with_magic: bool) -> Any:
        command = [sys.executable, "-m", "benchmarks.own_loop", json.dumps([layers, with_magic])]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).splitlines()[-1])

    layers, plain = 2, measure(2, False)
    while (larger := measure(layers + 1, False))[0] <= _BUDGET:
        layers, plain = layers + 1, larger
    deep = round(layers + 11 * plain[1] / (larger[1] - plain[1]))
    rows = [
        [name, count, f"{weights / 1e6:.0f}M", f"{weights / plain[1]:.1f}x", f"{peak / 1e6:.0f} MB", f"{seconds:.0f} s"]
        for name, count, (peak, weights, seconds) in [
            ("Trainer", layers, plain),
            ("Trainer, one more layer", layers + 1, larger),
            ("Trainer with the magic", deep, measure(deep, True)),
        ]
    ]
    print_table([f"Within {_BUDGET / 1e6:.0f} MB", "Layers", "Weights", "Size", "Peak", "Two steps and a save"], rows)


if __name__ == "__main__":
    _peak(*json.loads(sys.argv[1]))
