"""Whether the advice of `%%dperf` is right: `python -m benchmarks.advice [PART ...]`."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from benchmarks.timing import in_turn, print_table, ratios, run_parts, spread
from tests.support import kernel as kernels
from tests.support import memory_faults
from tests.support.slow_loops import LOOP, SETUP, pasted

_SGD, _ADAM = "opt = torch.optim.SGD(model.parameters(), 1e-3)", "opt = torch.optim.Adam(model.parameters(), 1e-4)"
_FUSED = "opt = torch.optim.Adam(model.parameters(), 1e-4, fused=True)"
_CONVOLUTIONS = """model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2),
    nn.Conv2d(32, 32, 3, groups=32), nn.ReLU(), nn.MaxPool2d(2),
    nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))
"""
_TRAINER = """
import transformers
class Texts(Rows):
    def __getitem__(self, index):
        return {{"input_ids": torch.arange(32), "labels": super().__getitem__(index)[1] % 2}}
config = transformers.BertConfig(
    vocab_size=99, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=256)
model, data = transformers.BertForSequenceClassification(config), Texts({rows}, 1, {wait})
args = transformers.TrainingArguments("out", per_device_train_batch_size=16, num_train_epochs=1, report_to=[],
    save_strategy="no", disable_tqdm=True, use_cpu=True, dataloader_pin_memory=False)
"""
_LIGHTNING = """
import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(256, 3)
    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)
lit, data = Lit(), DataLoader(Rows(2560, 256, 0.001), 32)
"""
_TRAIN = "transformers.Trainer(model, args, train_dataset=data).train();"
_FIT = "lightning.Trainer(max_epochs=1, barebones=True).fit(lit, data)"


def _loop(model: str, optimizer: str, loader: str, epochs: int = 1, threads: int = 0) -> tuple[str, str]:
    setup = [model, optimizer, f"loader = {loader}", *[f"torch.set_num_threads({threads})"] * bool(threads)]
    return "\n".join(setup), LOOP.format(epochs=epochs)


_FAULTY = {
    "Reading from a slow disk": _loop("model = mlp(512, 3)", _SGD, "DataLoader(Rows(2560, 512, 0.001), 32, True)"),
    "Decoding in Python": _loop("model = mlp(128, 2)", _SGD, "DataLoader(Rows(5120, 128, work=40_000), 32)"),
    "Workers start in every short epoch": _loop(
        "model = mlp(128, 2)", _SGD, "DataLoader(Rows(256, 128, 0.0005), 32, num_workers=2)", 20
    ),
    "Workers for data that is in RAM": _loop(
        "model = mlp(32, 1)", _SGD, "DataLoader(Rows(8000, 32), 4, num_workers=4)"
    ),
    "One thread": _loop("model = mlp(1024, 3)", _SGD, "tensors(60, 256, 1024)", threads=1),
    "32 threads": _loop("model = mlp(256, 6)", _SGD, "tensors(250, 128, 256)", threads=32),
    "Adam on large weights": _loop("model = mlp(1536, 4)", _ADAM, "tensors(60, 8, 1536)"),
    "Convolutions, channels first": _loop(_CONVOLUTIONS, _SGD, "tensors(40, 32, 3, 64, 64)"),
    "The Trainer, with a slow disk": (_TRAINER.format(rows=1280, wait=0.002), _TRAIN),
    "Lightning, with a slow disk": (_LIGHTNING, _FIT),
}
_HEALTHY = {
    "A small MLP": _loop("model = mlp(64, 2)", _FUSED, "tensors(4000, 32, 64)", threads=1),
    "A wide MLP in bfloat16": _loop(
        "model = mlp(1024, 3).bfloat16()", _FUSED, "[(x.bfloat16(), y) for x, y in tensors(150, 256, 1024)]"
    ),
    "Convolutions, channels last": _loop(
        _CONVOLUTIONS + "model.to(memory_format=torch.channels_last)", _FUSED, "tensors(80, 32, 3, 64, 64)"
    ),
    "Workers that keep up": _loop(
        "model = mlp(1024, 3)", _FUSED, "DataLoader(Rows(6400, 1024, 0.0001), 64, num_workers=2)"
    ),
    "The Trainer": (_TRAINER.format(rows=3200, wait=0), _TRAIN),
}


@contextmanager
def _kernel(*cells: str) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder, kernels.start(folder) as kernel:
        for cell in cells:
            kernel.run(cell)
        yield kernel


def _seconds(kernel: Any, cell: str) -> float:
    start, done = time.perf_counter(), kernel.run(cell, timeout=600)
    assert done.status == "ok", done.text
    return time.perf_counter() - start


def _trials(kernel: Any, cell: str) -> list[dict[str, Any]]:
    _seconds(kernel, f"%%dperf --out rec --tune\n{cell}")
    return eval(kernel.run("print([vars(each) for each in rec.trials])").text)


def _real_gains(plain: Any, setup: str, cell: str, code: str) -> list[float]:
    """The whole cell's time in the kernel as it is, over that in a new kernel with the lines pasted."""
    before, edited = pasted(code, cell)
    if "# Give TrainingArguments: bf16=True" in before:
        setup = setup.replace("use_cpu=True", "use_cpu=True, bf16=True")
    if '# Give the Trainer: precision="bf16-mixed"' in before:
        edited = edited.replace("max_epochs=1", 'max_epochs=1, precision="bf16-mixed"')
    with _kernel(SETUP, setup) as changed:
        _seconds(changed, f"{before}\n{edited}")  # Compiles, and starts the workers that stay.
        times = in_turn({"plain": partial(_seconds, plain, cell), "pasted": partial(_seconds, changed, edited)}, 4)
    return ratios(times["plain"], times["pasted"])


def _chosen(cases: dict[str, Any]) -> list[str]:
    return [name for name in cases if any(word in name for word in os.environ.get("CASES", "").split(","))]


def faults() -> None:
    def row(name: str) -> list[str]:
        setup, cell = _FAULTY[name]
        with _kernel(SETUP, setup) as kernel:
            if not (best := _trials(kernel, cell)[-1])["change"].startswith("best"):
                return [name, "none", "", "", "no"]
            gains = _real_gains(kernel, setup, cell, best["code"])
        error = statistics.median(gains) / best["speedup"] - 1
        verdict = f"{'yes' if abs(error) <= 0.2 else 'no'} ({error:+.0%})"
        return [name, best["change"].partition(": ")[2], f"{best['speedup']:.2f}x", spread(gains), verdict]

    print_table(["Fault", "Best combination", "Claimed", "From pasting", "Within 20%"], map(row, _chosen(_FAULTY)))


def healthy() -> None:
    def rows(name: str) -> Iterator[list[str]]:
        setup, cell = _HEALTHY[name]
        with _kernel(SETUP, setup) as kernel:
            claims = {each["code"]: each for each in _trials(kernel, cell) if each["helps"]}
            yield from [[name, "none", "", ""]] * (not claims)
            for code, claim in claims.items():
                gains = spread(_real_gains(kernel, setup, cell, code))
                yield [name, claim["change"].rpartition(": ")[2], f"{claim['speedup']:.2f}x", gains]

    print_table(
        ["Loop", "Change that helps", "Claimed", "From pasting"], (x for n in _chosen(_HEALTHY) for x in rows(n))
    )


def holders() -> None:
    def row(name: str, kind: str, fault: memory_faults.Fault) -> list[str]:
        with _kernel(memory_faults.SETUP, *fault.before, f"%%dperf --out rec\n{fault.cell}", "limit()") as kernel:
            evidence = kernel.run(f"print(*(each.evidence for each in rec.findings if each.kind == {kind!r}))").text
        return [name, f"`{kind}`", "yes" if memory_faults.names_the_holder(kind, evidence, fault) else "no"]

    kinds = {"out-of-memory": memory_faults.RUNNING_OUT, "memory-growth": memory_faults.LEAKS}
    rows = (row(name, kind, fault) for kind, cases in kinds.items() for name, fault in cases.items())
    print_table(["Cause", "Finding", "The right holder comes first"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["DLNB_HOME"] = home
        run_parts([faults, healthy, holders], f"torch {torch.__version__}")
