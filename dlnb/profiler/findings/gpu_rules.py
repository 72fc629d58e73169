"""Finds GPUs that are unused, starved or throttled. A reading that is unavailable never leads to a finding."""

from dlnb.profiler.findings.evidence import Evidence, Rated, cards, slowdown
from dlnb.profiler.store.records import BACKWARD, FORWARD, OPTIMIZER

_REASONS = {
    "hot": ("it is too hot", "Improve its cooling, or move to another machine."),
    "braked": ("its hardware slowed it", "Check its power supply and cooling, or move to another machine."),
    "capped": ("it is at its power limit", "If the limit was lowered, raise it with nvidia-smi --power-limit."),
}


def unused(evidence: Evidence) -> Rated | None:
    shown = cards(evidence.history)
    if not evidence.trains or not shown or evidence.gpus_in_use() or "ranks" in evidence.facts:
        return None
    # Only torch reports its GPU memory. With another backend, the GPUs count as unused only if they are idle.
    by_torch = evidence.facts.get("backend", "torch") == "torch" and "no_torch_memory" not in evidence.facts
    uses = [evidence.mean(f"{card['key']}.use") for card in shown]
    if not by_torch and any(use is None or use > 0.02 for use in uses):
        return None
    share = evidence.share(FORWARD, BACKWARD, OPTIMIZER) if evidence.has_phases else 1
    words = f"{evidence.total.steps:,} steps of {evidence.per_step(evidence.total.seconds)} ran on the CPU, "
    words += f"and this work has nothing on {shown[0]['label']} ({shown[0]['name']})."
    move = 'the model and each batch there with .to("cuda").'
    advice = f"Move {move}"
    if not by_torch:
        advice = f"Install {evidence.facts.get('backend', 'torch')} with its CUDA support."
    elif evidence.facts.get("cpu_build"):
        advice = f"This torch was built without CUDA, so install a build with it. Then move {move}"
    return slowdown("gpu-unused", min(share, 0.99), words, advice)


def starved(evidence: Evidence) -> Rated | None:
    label, use = _busiest(evidence)
    if use is None or use > 0.6:
        return None
    words = f"{label} works only {use:.0%} of the time, and waits for Python to give it more."
    advice = 'Use a larger batch, or torch.compile(model, mode="reduce-overhead").'
    return slowdown("gpu-starved", 1 - use, words, advice)


def host_sync(evidence: Evidence) -> Rated | None:
    label, use = _busiest(evidence)
    lines = [line for line in evidence.facts.get("syncs", ()) if line[2] >= 1]
    if use is None or use > 0.8 or not lines:
        return None
    places = "; ".join(f"{count:.3g}x at {place}: {text}" for place, text, count in lines[:3])
    words = f"{label} works only {use:.0%} of the time. In each step, Python waits for the GPU: {places}"
    advice = (
        "Keep sums on the device, and read them every hundred steps or so. Copy batches with non_blocking=True, from "
        "a DataLoader with pin_memory=True."
    )
    return slowdown("host-sync", 1 - use, words, advice)


def throttled(evidence: Evidence) -> Rated | None:
    found = []
    for card in evidence.gpus_in_use() if evidence.end - evidence.start >= 1 else ():
        clock = evidence.mean(f"{card['key']}.clock")
        for name, (reason, advice) in _REASONS.items():
            time = evidence.mean(f"{card['key']}.{name}") or 0
            # A GPU under full load is at its power limit by design, so only a much lower clock counts there.
            if clock is not None and time >= 0.2 and clock < (0.6 if name == "capped" else 0.9):
                words = f"{card['label']} ran at {clock:.0%} of its top clock. For {time:.0%} of the time, {reason}."
                found.append(slowdown("throttled", 1 - clock, words, advice))
    return max(found, key=lambda rated: rated.weight, default=None)


def _busiest(evidence: Evidence) -> tuple[str, float | None]:
    uses = [(card["label"], evidence.mean(f"{card['key']}.use")) for card in evidence.gpus_in_use()]
    if not evidence.trains or not uses or any(use is None for _, use in uses):
        return "", None
    return max(uses, key=lambda each: each[1] or 0)
