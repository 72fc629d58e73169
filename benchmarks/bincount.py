"""`bincount` beside torch, NumPy and one read: `python -m benchmarks.bincount [PART ...]`."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import dlnb
from benchmarks.counting_cases import CASES, SIX, Case
from benchmarks.timing import in_turn, print_table, ratios, run_parts, spread

_SIZES = [10**power for power in range(2, 9)]
_ROUNDS = 9
_SAMPLE = 0.02  # Seconds. Shorter calls are repeated for this long.


def _measure(
    contenders: dict[str, Callable[[], Any]], wait: Callable[[], None] = lambda: None
) -> dict[str, list[float]]:
    def seconds(call: Callable[[], Any], repeats: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        return (time.perf_counter() - start) / repeats

    def timer(call: Callable[[], Any]) -> Callable[[], float]:
        call()
        return functools.partial(seconds, call, max(1, min(2000, round(_SAMPLE / seconds(call, 1)))))

    return in_turn({name: timer(call) for name, call in contenders.items()}, _ROUNDS)


def _on_cpu(case: Case, count: int) -> dict[str, list[float]]:
    arrays = case.make(np.random.default_rng(0), count)
    tensors = [torch.from_numpy(array) for array in arrays]
    np.testing.assert_allclose(case.dlnb(*arrays), case.numpy(*arrays), rtol=1e-6)
    times = _measure(
        {
            "torch": lambda: case.torch(*tensors),
            "tensors": lambda: case.dlnb(*tensors),
            "NumPy": lambda: case.numpy(*arrays),
            "arrays": lambda: case.dlnb(*arrays),
            "torch's read": lambda: [tensor.max() for tensor in tensors],
            "NumPy's read": lambda: [array.max() for array in arrays],
        }
    )
    faster = functools.partial(min, key=statistics.median)
    return times | {
        "dlnb": max(times["tensors"], times["arrays"], key=statistics.median),
        "peer": faster(times["torch"], times["NumPy"]),
        "read": faster(times["torch's read"], times["NumPy's read"]),
    }


def six() -> None:
    """20 million values. dlnb's time is the slower of its two, on tensors and on arrays."""
    rows, gains = [], []
    for name in SIX:
        times = _on_cpu(CASES[name], 20_000_000)
        gains.append(ratios(times["peer"], times["dlnb"]))
        medians = [f"{1000 * statistics.median(times[key]):.1f}" for key in ("torch", "NumPy", "dlnb", "read")]
        rows.append([name, *medians, spread(gains[-1]), spread(ratios(times["dlnb"], times["read"]))])
    rows.append(
        ["Geometric mean", *[""] * 4, spread(list(map(statistics.geometric_mean, zip(*gains, strict=True)))), ""]
    )
    print_table(
        ["ms", "torch", "NumPy", "dlnb", "One read", "Against the faster of the two", "dlnb's time / one read"], rows
    )


def sizes() -> None:
    """The worse of two: tensors against torch, and arrays against NumPy. Where dlnb is slower, what it adds."""

    def cell(case: Case, count: int) -> str:
        times = _on_cpu(case, count)
        pairs = [(times["torch"], times["tensors"]), (times["NumPy"], times["arrays"])]
        gain = min(statistics.median(ratios(peer, ours)) for peer, ours in pairs)
        added = max(statistics.median(ours) - statistics.median(peer) for peer, ours in pairs)
        return f"{gain:.1f}x" if gain >= 1 else f"{1e6 * added:+,.1f} µs"

    print_table(_header(), ([name, *(cell(case, count) for count in _SIZES)] for name, case in CASES.items()))


def cuda() -> None:
    """Against torch on the same card."""

    def cell(case: Case, count: int) -> str:
        tensors = [torch.from_numpy(array).cuda() for array in case.make(np.random.default_rng(0), count)]
        contenders = {
            "torch": lambda: case.torch(*tensors),
            "dlnb": lambda: case.dlnb(*tensors),
            "read": lambda: [tensor.max() for tensor in tensors],
        }
        times = _measure(contenders, torch.cuda.synchronize)
        gain, reads = ratios(times["torch"], times["dlnb"]), ratios(times["dlnb"], times["read"])
        return f"{statistics.median(gain):.1f}x, {statistics.median(reads):.1f} reads"

    if torch.cuda.is_available():
        print(f"\nOn {torch.cuda.get_device_name()}")
        print_table(_header(), ([name, *(cell(case, count) for count in _SIZES)] for name, case in CASES.items()))


def _header() -> list[str]:
    return ["Values", *(f"10^{len(str(count)) - 1}" for count in _SIZES)]


def temporaries() -> None:
    """The most that NumPy had allocated during a call on 20 million values, besides the result."""

    def extra(call: Callable[..., Any], *arrays: Any) -> str:
        call(*arrays)
        tracemalloc.start()
        result = call(*arrays)
        peak = tracemalloc.get_traced_memory()[1] - result.nbytes
        tracemalloc.stop()
        return f"{peak / sum(array.nbytes for array in arrays):.1%}"

    rng, count = np.random.default_rng(0), 20_000_000
    rows = []
    for name, case in CASES.items():
        arrays = case.make(rng, count)
        rows.append([name, extra(case.numpy, *arrays), extra(case.dlnb, *arrays)])
    strided = rng.integers(0, 256, 2 * count).astype(">i4")[::2]
    rows.append(["strided and big-endian", extra(np.bincount, strided), extra(dlnb.bincount, strided)])
    print_table(["Extra memory, as a share of the input", "NumPy", "dlnb"], rows)


_FIRST = """
import sys, time, numpy as np, dlnb
from benchmarks.counting_cases import CASES
case = CASES[sys.argv[1]]
arrays = case.make(np.random.default_rng(0), 2_000_000)
start = time.perf_counter()
case.dlnb(*arrays)
print(time.perf_counter() - start)
"""


def first_call() -> None:
    """In a new process, with Numba's import."""

    def seconds(name: str) -> list[float]:
        with tempfile.TemporaryDirectory() as cache:
            command, env = [sys.executable, "-c", _FIRST, name], os.environ | {"NUMBA_CACHE_DIR": cache}
            return [float(subprocess.check_output(command, env=env)) for _ in range(2)]

    def row(name: str) -> list[str]:
        return [name, *(spread(times, "{:.2f}") for times in zip(*(seconds(name) for _ in range(3)), strict=True))]

    print_table(["First large call, in seconds", "Empty cache", "Cached"], map(row, CASES))


if __name__ == "__main__":
    run_parts(
        [six, sizes, cuda, temporaries, first_call], f"torch {torch.__version__}, {torch.get_num_threads()} threads"
    )
