"""Finds slow data loading, occasional slow steps, and unbalanced pipeline stages, from the times of the steps."""

import statistics
from bisect import bisect
from typing import Any

from dlnb.core.units import format_duration, plural
from dlnb.profiler.findings.evidence import Evidence, Rated, slowdown
from dlnb.profiler.store.records import DATA, FORWARD, OTHER, PHASES, Steps

_NEIGHBOURS = 15


def data_bound(evidence: Evidence) -> Rated | None:
    total, share = evidence.total, evidence.share(DATA)
    if not evidence.trains or share < 0.2 or total.phases[DATA] < 1e-3 * total.steps:
        return None
    waits = sorted(each.phases[DATA] - each.restarts for each in evidence.steps)
    restarts = total.restarts / total.phases[DATA]
    # A few long waits are left to `slow_steps`. Not so with workers, whose batches always come in bursts.
    loader = evidence.facts.get("loader")
    if restarts < 0.5 and not (loader and loader["workers"]) and sum(waits[: -(len(waits) // 8 or 1)]) < sum(waits) / 5:
        return None
    words = f"{share:.0%} of the time goes to waiting for data: {evidence.per_step(total.phases[DATA])} of a "
    words += f"{evidence.per_step(total.seconds)} step."
    if loader and loader["workers"] and not loader["persistent"] and restarts > 0.5:
        words += f" Starting the loader's workers takes {restarts:.0%} of that."
        advice, share = "Pass persistent_workers=True to the DataLoader.", share * restarts
    else:
        has_workers = loader and loader["workers"]
        # Without a DataLoader, a batch's time is only known to be data once the forward pass begins.
        phases = (DATA,) if loader else (DATA, OTHER)
        words += evidence.costliest_line_in_workers() if has_workers else evidence.costliest_line(*phases)
        advice = _load_faster(evidence, loader)
    return slowdown("data-bound", share, words, advice)


def data_bound_in_evaluation(evidence: Evidence) -> Rated | None:
    total = evidence.history.total
    data = total.phases[DATA]
    if total.aside < 2 or "ranks" in evidence.facts or not total.phases[FORWARD] or data_bound(evidence):
        return None
    # Take off the waits of the training steps, counted at their median.
    usual = statistics.median_low(each.phases[DATA] / each.steps for each in evidence.steps) if evidence.steps else 0
    waited = min(total.aside, data - usual * total.steps)
    if (share := waited / total.seconds) < 0.2:
        return None
    words = f"{share:.0%} of the time goes to waiting for data that is not trained on: {format_duration(waited)}."
    advice = "Keep the evaluation's data in memory, or give its DataLoader num_workers."
    return slowdown("data-bound", share, words, advice)


def _load_faster(evidence: Evidence, loader: dict[str, Any] | None) -> str:
    once = "Do the slow part of loading once, and keep its result in memory or on a local disk."
    if "backend" in evidence.facts:  # Under Keras, the user has no DataLoader to change.
        return f"{once} Or give a PyDataset workers, or a tf.data map num_parallel_calls and a prefetch."
    if loader is None:
        return f"{once} Or make the batches ahead, in a DataLoader with num_workers."
    if loader["workers"] >= 4 * evidence.cores or (evidence.mean("cpu") or 0) > 0.85 * evidence.cores:
        return f"The cores are busy, so more workers would gain little. {once}"
    workers = max(2, min(evidence.cores, 8), 2 * loader["workers"])
    settings = [f"num_workers={workers}", *["persistent_workers=True"] * (not loader["persistent"])]
    settings += ["pin_memory=True"] * bool(evidence.gpus_in_use() and not loader["pinned"])
    change = f"{', '.join(settings)} to the DataLoader."
    if loader["iterable"] and not loader["workers"]:
        change += " Each worker must then read its own part of the IterableDataset, by get_worker_info()."
    if not loader["forks"] and not loader["workers"]:
        if not loader["in_cell"]:
            change += ' Workers here import the script again, so its work must be under if __name__ == "__main__".'
        elif name := loader["in_main"]:
            move = f"Move {name} into a .py file and import it, since workers here can't load what a cell defines."
            return f"{move} Then pass {change}"
    return f"Pass {change}"


def slow_steps(evidence: Evidence) -> Rated | None:
    if not evidence.trains:
        return None
    steps = [each for each in evidence.steps if each.longest]
    plain = [each for each in steps if not each.compiles] or steps
    if not plain:
        return None
    usual = _usual_seconds(plain)
    slow = {}
    for number, step in enumerate(steps):
        if step.longest > max(3 * usual, usual + 0.05):
            # Compare with its neighbours too, since a second loop may simply have longer steps.
            sides = steps[max(0, number - _NEIGHBOURS) : number], steps[number + 1 : number + 1 + _NEIGHBOURS]
            around = usual if step.compiles else max(_usual_seconds(side or [step]) for side in sides)
            if step.longest > 3 * around:
                slow[step] = step.longest - around
    share = sum(slow.values()) / evidence.total.seconds
    if len(slow) < 2 or share < 0.15:
        return None
    words = f"{len(slow):,} of {plural(evidence.total.steps, 'step')} took up to "
    words += f"{format_duration(max(step.longest for step in slow))}, where {format_duration(usual)} is usual."
    during, otherwise = _taken_by_others(evidence, list(slow))  # One taken core makes all of torch's threads wait.
    make_room = "Stop those programs, or leave them some cores by lowering torch.set_num_threads."
    if sum(lost for step, lost in slow.items() if step.compiles) > sum(slow.values()) / 2:
        words += f" torch.compile made {plural(sum(step.compiles for step in slow), 'new graph')} in them."
        advice = (
            "Pad the inputs to a few shapes, or compile with dynamic=True. "
            "torch._logging.set_logs(recompiles=True) tells what changed."
        )
    elif (taken := during - otherwise) > 0.35 * evidence.cores:
        words += f" Other programs took {taken:.1f} more of the {plural(evidence.cores, 'core')} during them."
        advice = make_room
    else:
        phase = max(range(len(PHASES)), key=lambda phase: _lost(phase, list(slow), plain))
        if phase == DATA and data_bound(evidence):
            return None
        words += f" The time is lost in the {PHASES[phase]} phase." if evidence.has_phases else ""
        words += evidence.costliest_line(phase) if phase in (DATA, OTHER) else ""
        advice = {
            "data": "Some batches load slowly. Look for large files, a remote disk, or a shuffle buffer that refills.",
            "other": "Save, log or plot less often, or do it in a thread.",
        }.get(PHASES[phase], "Some batches cost far more than the rest. Cap their size, or group them by length.")
        if PHASES[phase] not in ("data", "other") and during > 0.35 * evidence.cores:
            words += f" Other programs kept {during:.1f} of the {plural(evidence.cores, 'core')} busy."
            advice = f"{make_room} If the slow steps remain, cap the batches' size, or group them by length."
    return slowdown("slow-steps", share, words, advice)


def _usual_seconds(steps: list[Steps]) -> float:
    return statistics.median_low((each.seconds - each.aside) / each.steps for each in steps)


def _taken_by_others(evidence: Evidence, slow: list[Steps]) -> tuple[float, float]:
    """The cores that other programs used during the slow steps, and at other times."""
    own = evidence.history.samples("cpu", evidence.start, evidence.end)
    ends = [each.end for each in own]
    during: list[float] = []
    otherwise: list[float] = []
    for sample in evidence.history.samples("runnable", evidence.start, evidence.end):
        used = [each.values["cpu"] for each in own[bisect(ends, sample.start) : bisect(ends, sample.end)]]
        if used:
            busy = sum(value for name, value in sample.values.items() if name.startswith("core"))
            is_slow = any(step.start < (sample.start + sample.end) / 2 < step.end for step in slow)
            (during if is_slow else otherwise).append(busy - statistics.fmean(used))
    return (statistics.median(during), statistics.median(otherwise)) if during and otherwise else (0, 0)


def _lost(phase: int, slow: list[Steps], plain: list[Steps]) -> float:
    usual = statistics.median_low(each.phases[phase] / each.steps for each in plain)
    return sum(each.phases[phase] - usual * each.steps for each in slow)


def stage_imbalance(evidence: Evidence) -> Rated | None:
    by_thread: dict[int, float] = {}
    stages = evidence.facts.get("stages") or []
    for stage in stages:
        by_thread[stage["lane"]] = by_thread.get(stage["lane"], 0) + stage["seconds"]
    if not evidence.trains or len(by_thread) < 2:
        return None
    longest, mean = max(by_thread.values()), statistics.fmean(by_thread.values())
    share = min(1 - mean / longest, (longest - mean) * evidence.total.steps / evidence.total.seconds)
    if longest < 1.4 * mean or share < 0.15:
        return None
    worst = max(range(len(stages)), key=lambda number: (by_thread[stages[number]["lane"]], stages[number]["seconds"]))
    times = ", ".join(format_duration(stage["seconds"]) for stage in stages)
    words = f"In a step the stages work for {times}, so the others wait for stage {worst + 1}."
    advice = f"Move layers out of stage {worst + 1} with --balance. Without that flag, the planner chooses."
    if stages[worst]["layers"] == 1:
        advice = f"Stage {worst + 1} is a single layer. Split that layer, or use fewer stages."
    return slowdown("stage-imbalance", share, words, advice)
