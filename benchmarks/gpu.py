"""A Llama of TinyLlama's shape on one GPU, in budgets from ample to a small part of its state.

The peak is the most that torch's allocator has reserved, weights included.
"""

import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

import dlnb
from benchmarks.timing import in_turn, print_table

DEVICE = "cuda:0"
SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
ROWS, TOKENS, STEPS, ROUNDS = 8, 1024, 6, 2
_RATE, _T4 = 1e-4, 15 * 10**9


class _Result(NamedTuple):
    losses: list[float]
    plan: str
    peak: int
    first: float
    step: float


def _llama(lora: bool, **shape: int) -> Any:
    import peft
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE | shape, use_cache=False)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if lora else torch.float32)
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return (peft.get_peft_model(model, adapters) if lora else model).train()


def _batches(tick: Callable[[], None]) -> Iterator[dict[str, torch.Tensor]]:
    for ids in torch.randint(1000, (STEPS, ROWS, TOKENS), generator=torch.Generator().manual_seed(0)):
        yield {"input_ids": ids, "labels": ids}
        tick()


def _adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], _RATE)


def _plain(model: Any, tick: Callable[[], None], checkpoint: bool = False) -> tuple[list[float], Any]:
    if checkpoint:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer, losses = _adamw(model.to(DEVICE)), []
    for batch in _batches(tick):
        optimizer.zero_grad()
        with torch.autocast(torch.device(DEVICE).type, torch.bfloat16):
            loss = model(**{name: value.to(DEVICE) for name, value in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    return losses, ""


def _fit(model: Any, tick: Callable[[], None], **options: Any) -> tuple[list[float], Any]:
    options |= {"optimizer": _adamw(model), "precision": "bf16", "clip": 1}
    run = dlnb.fit(model, _batches(tick), devices=DEVICE, progress=False, **options)
    return list(run.losses), run.plan


def _trainer(model: Any, tick: Callable[[], None], magic: bool = True, **options: Any) -> tuple[list[float], Any]:
    import transformers

    class Ticks(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: Any = (), **__: Any) -> None:
            if "loss" in logs:
                tick()

    rows = [{"input_ids": ids, "labels": ids} for batch in _batches(lambda: None) for ids in batch["input_ids"]]
    settings = {"per_device_train_batch_size": ROWS, "max_steps": STEPS, "learning_rate": _RATE, "bf16": True}
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    magic_line = dlnb.pipelined(model, devices=DEVICE, progress=False, **options) if magic else nullcontext()
    with tempfile.TemporaryDirectory() as folder, magic_line as run:
        arguments = transformers.TrainingArguments(folder, use_cpu=DEVICE == "cpu", **settings, **quiet)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Ticks()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], run.plan if run else ""


def _measure(lora: bool, train: Callable[..., Any]) -> _Result:
    """The model starts in RAM, as `from_pretrained` leaves it."""

    def tick() -> None:
        torch.cuda.synchronize()
        times.append(time.perf_counter())

    model, times = _llama(lora).cpu(), list[float]()
    dlnb.fit(torch.nn.Linear(1, 1), [(torch.ones(1, 1),) * 2], loss="mse", progress=False)  # Replaces `last_run()`.
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    tick()
    losses, plan, *taken = train(model, tick)
    first, *steps = (after - earlier for earlier, after in pairwise(times[: STEPS + 1]))
    peak = torch.cuda.max_memory_reserved() - before - sum(taken)
    return _Result(losses, str(plan).replace(" ·", ","), peak, first, statistics.median(steps))


def _compare(title: str, lora: bool, contenders: dict[str, Any]) -> None:
    """The first contender is the oracle for the losses, and the unit of speed."""
    if not torch.cuda.is_available():
        return
    next(iter(contenders.values()))(_llama(lora, num_hidden_layers=1), lambda: None)  # Loads CUDA's libraries.
    found: dict[str, list[Any]] = in_turn({n: partial(_measure, lora, each) for n, each in contenders.items()}, ROUNDS)
    plain = next(iter(found.values()))

    def row(name: str, runs: list[_Result]) -> list[str]:
        error = max(abs(a / b - 1) for run in runs for a, b in zip(run.losses, plain[0].losses, strict=True))
        speed = statistics.median(theirs.step / ours.step for ours, theirs in zip(runs, plain, strict=True))
        first, step = (statistics.median(getattr(run, key) for run in runs) for key in ("first", "step"))
        peak = f"{max(run.peak for run in runs) / 1e9:.1f} GB"
        return [name, runs[0].plan, peak, f"{step:.2f} s", f"{speed:.2f}x", f"{first:.1f} s", f"{error:.0e}"]

    print(f"\nOn {torch.cuda.get_device_name()}")
    header = [title, "Plan", "Peak", "A step", "Speed", "To the end of step 1", "Losses differ by"]
    print_table(header, (row(name, runs) for name, runs in found.items()))


def _on_a_small_card(train: Callable[..., Any], model: Any, tick: Callable[[], None]) -> Any:
    """No budget is given, and another tensor takes all of the card but what a T4 has."""
    taken = torch.empty(max(0, torch.cuda.mem_get_info()[0] - _T4), dtype=torch.uint8, device=DEVICE)
    losses, plan = train(model, tick)
    return losses, plan, taken.nbytes


def _in_budgets(train: Callable[..., Any], *budgets: str) -> dict[str, Any]:
    free = {"dlnb": train, "dlnb, 15 GB free": partial(_on_a_small_card, train)}
    return free | {f'dlnb, `memory="{budget}"`': partial(train, memory=budget) for budget in budgets}


def gpu_full() -> None:
    peers = {"plain loop": _plain, "checkpointing": partial(_plain, checkpoint=True)}
    _compare("All weights", False, peers | _in_budgets(_fit, "24GB", "3GB"))


def gpu_lora() -> None:
    peers = {"plain loop": _plain, "checkpointing": partial(_plain, checkpoint=True)}
    _compare("LoRA", True, peers | _in_budgets(_fit, "4GB", "1.5GB"))


def gpu_trainer() -> None:
    _compare("Trainer", False, {"Trainer": partial(_trainer, magic=False)} | _in_budgets(_trainer, "24GB"))
