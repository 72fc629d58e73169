"""LoRA on a pretrained language model within a budget: the real peak, the time to the first step, and the pace.

Each contender runs in a new process, with the allocator as users have it. The peak is Linux's own record of it.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

import dlnb
from benchmarks.timing import in_turn, print_table

_MODEL = "HuggingFaceTB/SmolLM2-135M"
_ROOM = 925_000_000 // 3  # Beside the weights: a third of what the plain loop with checkpointing once took.


def _status(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(key))


def _lora(tiny: bool) -> Any:
    import peft
    import transformers

    config = transformers.AutoConfig.from_pretrained(_MODEL, num_hidden_layers=2, vocab_size=100)
    kind = transformers.AutoModelForCausalLM
    base = kind.from_config(config, dtype=torch.float32) if tiny else kind.from_pretrained(_MODEL, dtype=torch.float32)
    return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")).train()


def _train(model: Any, data: Any, options: dict[str, Any]) -> str:
    if "accumulate" not in options:
        return str(dlnb.fit(model, data, devices="cpu", progress=False, **options).plan).replace(" ·", ",")
    if options["checkpoint"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    for batch in data:
        optimizer.zero_grad()
        for ids in batch["input_ids"].chunk(options["accumulate"]):
            (model(input_ids=ids, labels=ids, use_cache=False).loss / options["accumulate"]).backward()
        optimizer.step()
    return ""


def _child(shapes: list[tuple[int, int]], options: dict[str, Any]) -> None:
    def batch(rows: int, tokens: int) -> dict[str, torch.Tensor]:
        ids = torch.randint(100, (rows, tokens))
        return {"input_ids": ids, "labels": ids}

    def data() -> Iterator[Any]:
        for shape in shapes:
            yield batch(*shape)
            ends.append(time.perf_counter())

    room, ends = options.pop("room", None), list[float]()
    # A tiny model takes the same way first, so that imports and the libraries' code are not counted.
    _train(
        _lora(tiny=True), [batch(2, 8)], options if "accumulate" in options else {"chunks": 2, "recompute": "always"}
    )
    model = _lora(tiny=False)
    weights = sum(weight.nbytes for weight in model.parameters())
    folder = tempfile.TemporaryDirectory()
    if options.pop("saves", False):
        options |= {"val": [batch(32, 64)], "best": "min:val_loss", "save": folder.name}
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _status("VmRSS"), time.perf_counter()
    plan = _train(model, data(), options | ({"memory": weights + room} if room else {}))
    steps = [after - earlier for earlier, after in pairwise(ends)]
    found = {"added": _status("VmHWM") - before, "weights": weights, "first": ends[0] - start, "plan": plan}
    print(json.dumps(found | {"step": statistics.median(steps or [0])}))


def _measure(options: dict[str, Any], shapes: Any = ((8, 64),) * 4) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.fine_tuning", json.dumps([shapes, options])]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL).splitlines()[-1])


def lora() -> None:
    contenders: dict[str, dict[str, Any]] = {
        "plain loop": {"accumulate": 1, "checkpoint": False},
        **{f"checkpointing, accumulating {n}": {"accumulate": n, "checkpoint": True} for n in (1, 2, 4, 8)},
        "dlnb": {},
        "dlnb, `stages=2`": {"stages": 2},
        f"dlnb, weights + {_ROOM / 1e6:.0f} MB": {"room": _ROOM},
    }
    found: dict[str, list[dict[str, Any]]] = in_turn(
        {name: lambda o=options: _measure(o) for name, options in contenders.items()}, 2
    )  # type: ignore
    plain = statistics.median(each["step"] for each in found["plain loop"])
    rows = [
        [
            name,
            runs[0]["plan"],
            f"{max(each['added'] for each in runs) / 1e6:.0f} MB",
            f"{statistics.median(each['step'] for each in runs) / plain:.2f}",
            f"{statistics.median(each['first'] for each in runs) / plain:.1f}",
        ]
        for name, runs in found.items()
    ]
    print_table(
        [
            "8 x 64 tokens",
            "Plan",
            "Peak above the weights",
            f"A step, in plain steps of {plain:.1f} s",
            "To the end of step 1",
        ],
        rows,
    )


def budgets() -> None:
    cases: list[tuple[str, int, dict[str, Any], list[tuple[int, int]]]] = [
        ("8 x 64 tokens", 150, {}, [(8, 64)] * 3),
        ("8 x 64 tokens", 800, {}, [(8, 64)] * 3),
        ("with `check`", 300, {"check": True}, [(8, 64)] * 2),
        ("with `val`, `best` and `save`", 300, {"saves": True}, [(8, 64)] * 2),
        ("`stages=2`", 400, {"stages": 2}, [(8, 64)] * 3),
        ("4 rows of 16, 64 and 256 tokens", 400, {}, [(4, 16), (4, 64), (4, 256)]),
        ("1 x 1,024 tokens", 400, {}, [(1, 1024)] * 2),
    ]

    def rows() -> Iterator[list[object]]:
        for name, megabytes, options, shapes in cases:
            found = _measure(options | {"room": megabytes * 10**6}, shapes)
            share = (found["weights"] + found["added"]) / (found["weights"] + megabytes * 1e6)
            yield [name, f"{megabytes} MB", f"{found['added'] / 1e6:.0f} MB", f"{share:.2f}x", found["plan"]]

    print_table(
        ["Run", "Budget above the weights", "Peak above the weights", "Peak against `memory`", "Last plan"], rows()
    )


if __name__ == "__main__":
    _child(*json.loads(sys.argv[1]))
