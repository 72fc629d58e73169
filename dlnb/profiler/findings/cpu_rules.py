"""Finds cores that are idle or oversubscribed."""

import statistics

from dlnb.core.units import plural
from dlnb.profiler.findings.evidence import Evidence, Rated, slowdown
from dlnb.profiler.store.records import BACKWARD, FORWARD, OPTIMIZER, OTHER

_LONG = 10  # Seconds. Work without steps gets a finding only if it is longer, since imports alone take several.


def oversubscribed(evidence: Evidence) -> Rated | None:
    cores, threads = evidence.cores, evidence.facts.get("threads", 0)
    counts = [each.values["runnable"] for each in evidence.history.samples("runnable", evidence.start, evidence.end)]
    cpu = evidence.mean("cpu") or 0
    if evidence.end - evidence.start < (1 if evidence.trains else 3) or not counts:
        return None
    waiting = statistics.fmean(counts)
    # torch's threads sleep while they wait for each other, so only some samples show that there are too many.
    too_many = threads >= 2 * cores + 1 and evidence.trains and evidence.share(FORWARD, BACKWARD, OPTIMIZER) > 0.5
    # Their sleep also leaves the cores partly idle, the more so on a virtual machine, where waking takes long.
    if cpu < (0.3 if too_many and max(counts) > cores + 1 else 0.6) * cores:
        return None
    if not too_many and statistics.median_low(counts) < 2 * cores + 2:
        return None
    share = 1 - cores / max(waiting, threads if too_many else 0)
    words = f"{waiting:.1f} threads on average, and up to {max(counts):.0f}, compete for {plural(cores, 'core')}."
    workers = evidence.facts.get("loader", {}).get("workers", 0)
    if threads > cores:
        words += f" torch uses {threads} threads."
        advice = f"Call torch.set_num_threads({cores})."
    elif workers > cores:
        advice = f"Lower the DataLoader's num_workers from {workers} to {cores}."
    else:
        advice = f"Run at most {cores} threads over all processes: lower n_jobs, a pool's size or OMP_NUM_THREADS."
    return slowdown("oversubscribed", share, words, advice)


def other_programs(evidence: Evidence) -> Rated | None:
    """The cores are full, and this work's threads wait for them."""
    cpu, others, wanted = evidence.mean("cpu"), evidence.others(), evidence.mean("runnable")
    count = len(evidence.history.by_core())
    if evidence.end - evidence.start < (1 if evidence.trains else 3) or cpu is None or not others or not wanted:
        return None
    share = 1 - cpu / min(wanted, evidence.cores)
    if others < 0.3 * count or cpu + others < 0.85 * count or wanted < 0.7 or share < 0.25:
        return None
    words = f"Other programs keep {others:.1f} of the {plural(count, 'core')} busy, and leave this work {cpu:.1f}."
    if programs := evidence.facts.get("programs"):
        words += f" The busiest: {', '.join(f'{name} (process {pid})' for name, pid in programs)}."
    advice = "Stop those programs, such as other kernels."
    if evidence.trains and evidence.facts.get("threads", 0) > (free := max(1, round(count - others))):
        advice += f" Or call torch.set_num_threads({free}), since torch's threads wait for each other."
    return slowdown("other-programs", share, words, advice)


def cores_idle(evidence: Evidence) -> Rated | None:
    cores, cpu, threads = evidence.cores, evidence.mean("cpu"), evidence.facts.get("threads", 0)
    if cpu is None or cores < 2 or cpu > 0.6 * cores or evidence.gpus_in_use() or "ranks" in evidence.facts:
        return None
    words = f"The work uses {cpu:.1f} of {plural(cores, 'core')}"
    compute = evidence.share(FORWARD, BACKWARD, OPTIMIZER)
    if not evidence.trains:
        if evidence.history.total.steps or evidence.end - evidence.start < _LONG:
            return None
        if not 0.7 < cpu < 1.2 or not _are_free(evidence, cpu):
            return None
        words, share = f"{words}, as a loop in Python does.", 1 - cpu / cores
        words += evidence.costliest_line(OTHER)
        advice = "Work on whole arrays with NumPy or torch, or spread the items over processes with joblib.Parallel."
    elif evidence.total.seconds < 2e-3 * evidence.total.steps or not evidence.has_phases:
        return None
    elif 0 < threads <= cores / 2 and compute > 0.6 and cpu > 0.6 * threads and _are_free(evidence, cpu):
        # On many machines half of the cores are hyperthreads, which torch rightly leaves unused.
        if threads >= (usable := min(cores, evidence.facts.get("physical") or cores)):
            return None
        words, share = f"{words}, and torch has {plural(threads, 'thread')}.", compute * (1 - threads / usable)
        advice = f"Call torch.set_num_threads({usable}). OMP_NUM_THREADS may have set it lower."
    elif statistics.median(each.phases[OTHER] / (each.seconds or 1) for each in evidence.steps) > 0.5:
        share = evidence.share(OTHER)
        words += f", and {share:.0%} of the time is spent outside the data, the model and the optimizer."
        words += evidence.costliest_line(OTHER)
        advice = "Log, score or plot less often, and move any work on the batch into a DataLoader's workers."
    else:
        return None
    return slowdown("cores-idle", share, words, advice)


def _are_free(evidence: Evidence, own: float) -> bool:
    """Whether other programs leave enough of the cores free that this work could use more."""
    by_core = evidence.history.by_core()
    return sum(by_core) - own < 0.6 * (len(by_core) - own) if by_core else True
