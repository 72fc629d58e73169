"""What the notebook's side costs: the live view, drawing a long run, and loading the extension."""

import json
import math
import statistics
import tempfile
import time
from functools import partial

from benchmarks.timing import in_turn, print_table, ratios, spread
from dlnb.core import events
from dlnb.ui.content.training import TrainingBoard
from dlnb.ui.drawing import static_output
from dlnb.ui.live.frames import Frames
from tests.support import kernel as kernels

VIEW = """
%load_ext dlnb
import json, torch
from torch import nn
from benchmarks.timing import Stopwatch, in_turn

model = nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Tanh())])

def step_time(rows, progress, steps=40):
    data = Stopwatch((torch.randn(rows, 256), torch.randn(rows, 256)), steps)
    %gpipe model data --loss mse --balance 4,4 --chunks 4 --schedule 1f1b --progress {progress}
    return data.seconds_per_step

rows = 512
for _ in range(6):
    rows = round(rows * 0.020 / step_time(rows, False))
times = in_turn({"on": lambda: step_time(rows, True), "off": lambda: step_time(rows, False)}, rounds=200)
print(json.dumps(times))
"""


def view() -> None:
    """In a real kernel, whose messages this process receives as a server would."""
    with kernels.start(".") as kernel:
        times = json.loads(kernel.run(VIEW, timeout=900).text)
    # One round's noise is several times the effect, so this gives the median's 95% confidence interval.
    costs = sorted(ratio - 1 for ratio in ratios(times["on"], times["off"]))
    edge = round(len(costs) / 2 - 0.98 * math.sqrt(len(costs))) - 1
    cost = f"{statistics.median(costs):+.1%} ({costs[edge]:+.1%} to {costs[-1 - edge]:+.1%})"
    step = f"{1000 * statistics.median(times['off']):.1f} ms"
    print_table(["Step without the view", "The live view adds"], [[step, cost]])


def drawing() -> None:
    def board_after(steps: int) -> TrainingBoard:
        board = TrainingBoard()
        for step in range(1, steps + 1):
            board.apply(events.Stepped(step, 1, 2 + math.sin(step), 0.1, 32, step / 50))
        return board

    def seconds(draw: partial[object]) -> float:
        start = time.perf_counter()
        draw()
        return time.perf_counter() - start

    boards = {steps: board_after(steps) for steps in (1000, 1_000_000)}
    ways = {"A full frame": lambda board: json.dumps(Frames().next(board)), "The saved picture": static_output.picture}
    rows = []
    for name, draw in ways.items():
        short, long = in_turn({n: partial(seconds, partial(draw, board)) for n, board in boards.items()}, 15).values()
        rows.append([name, f"{1000 * statistics.median(long):.1f} ms", spread(ratios(long, short))])
    print_table(["Drawing", "After a million steps", "Relative to after a thousand steps"], rows)


def loading() -> None:
    def in_new_kernel(line: str) -> float:
        with tempfile.TemporaryDirectory() as folder, kernels.start(folder) as kernel:
            return float(kernel.run(f"import time; t = time.perf_counter()\n{line}\ntime.perf_counter() - t").text)

    times = in_turn({line: partial(in_new_kernel, line) for line in ("%load_ext dlnb", "import torch")}, rounds=5)
    print_table(["In a new kernel", "Seconds"], [[f"`{line}`", spread(each, "{:.3f}")] for line, each in times.items()])
