"""Findings about GPUs. A reading that is unavailable supports none."""

from dlnb.profiler.findings.evidence import Evidence, Finding, Rated, cards, gain
from dlnb.profiler.store.records import BACKWARD, FORWARD, OPTIMIZER

_REASONS = {
    "hot": ("it is too hot", "Improve its cooling, or move to another machine."),
    "braked": ("its hardware slowed it", "Check its power supply and cooling, or move to another machine."),
    "capped": ("it is at its power limit", "If the limit was lowered, raise it with nvidia-smi --power-limit."),
}


def unused(evidence: Evidence) -> Rated | None:
    shown = cards(evidence.history)
    if not evidence.trains or not shown or evidence.gpus_in_use():
        return None
    # Only torch tells what it holds, so another backend is judged by the cards being idle.
    by_torch = evidence.facts.get("backend", "torch") == "torch" and "no_torch_memory" not in evidence.facts
    uses = [evidence.mean(f"{card['key']}.use") for card in shown]
    if not by_torch and any(use is None or use > 0.02 for use in uses):
        return None
    share = evidence.share(FORWARD, BACKWARD, OPTIMIZER) if evidence.is_split else 1
    words = f"{evidence.total.steps:,} steps of {evidence.per_step(evidence.total.seconds)} ran on the CPU, "
    words += f"and this work has nothing on {shown[0]['label']} ({shown[0]['name']})."
    advice = 'Move the model and each batch there with .to("cuda").'
    if not by_torch:
        advice = f"Install {evidence.facts.get('backend', 'torch')} with its CUDA support."
    elif evidence.facts.get("cpu_build"):
        advice = f"This torch was built without CUDA, so install a build with it. Then m{advice[1:]}"
    return Rated(min(share, 0.99), Finding("gpu-unused", words, f"{advice} {gain(share)}"))


def starved(evidence: Evidence) -> Rated | None:
    label, use = _busiest(evidence)
    if use is None or use > 0.6:
        return None
    words = f"{label} works only {use:.0%} of the time, and waits for Python to give it more."
    advice = 'Use a larger batch, or torch.compile(model, mode="reduce-overhead").'
    return Rated(1 - use, Finding("gpu-starved", words, f"{advice} {gain(1 - use)}"))


def host_sync(evidence: Evidence) -> Rated | None:
    label, use = _busiest(evidence)
    lines = [line for line in evidence.facts.get("syncs", ()) if line[2] >= 1]
    if use is None or use > 0.8 or not lines:
        return None
    places = "; ".join(f"{count:.3g} at {place}: {text}" for place, text, count in lines[:3])
    words = f"{label} works only {use:.0%} of the time. Waits for it in each step: {places}"
    advice = (
        "Keep sums on the device, and read them every hundred steps or so. Copy batches with non_blocking=True, from "
        "a DataLoader with pin_memory=True."
    )
    return Rated(1 - use, Finding("host-sync", words, f"{advice} {gain(1 - use)}"))


def throttled(evidence: Evidence) -> Rated | None:
    found = []
    for card in evidence.gpus_in_use() if evidence.end - evidence.start >= 1 else ():
        clock = evidence.mean(f"{card['key']}.clock")
        for name, (reason, advice) in _REASONS.items():
            time = evidence.mean(f"{card['key']}.{name}") or 0
            # A card under full load is at its power limit by design, with a somewhat lower clock.
            if clock is not None and time >= 0.2 and clock < (0.6 if name == "capped" else 0.9):
                words = f"{card['label']} ran at {clock:.0%} of its top clock. For {time:.0%} of the time, {reason}."
                found.append(Rated(1 - clock, Finding("throttled", words, f"{advice} {gain(1 - clock)}")))
    return max(found, key=lambda rated: rated.weight, default=None)


def _busiest(evidence: Evidence) -> tuple[str, float | None]:
    uses = [(card["label"], evidence.mean(f"{card['key']}.use")) for card in evidence.gpus_in_use()]
    if not evidence.trains or not uses or any(use is None for _, use in uses):
        return "", None
    return max(uses, key=lambda each: each[1] or 0)
