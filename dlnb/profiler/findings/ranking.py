"""Runs all the rules on a history, and sorts their findings, worst first."""

import dataclasses

from dlnb.profiler.findings import cpu_rules, gpu_rules, loop_rules, memory_rules, parts
from dlnb.profiler.findings.evidence import Finding, Rated
from dlnb.profiler.findings.out_of_memory import out_of_memory
from dlnb.profiler.store.history import History

_RULES = (
    memory_rules.growth,
    loop_rules.data_bound,
    loop_rules.data_bound_in_evaluation,
    loop_rules.slow_steps,
    loop_rules.stage_imbalance,
    cpu_rules.oversubscribed,
    cpu_rules.other_programs,
    cpu_rules.cores_idle,
    gpu_rules.unused,
    gpu_rules.host_sync,
    gpu_rules.starved,
    gpu_rules.throttled,
)
# Each of these findings is only a symptom, and is left out if one of its causes was found.
_CAUSES = {
    "cores-idle": {
        "data-bound",
        "slow-steps",
        "stage-imbalance",
        "gpu-unused",
        "gpu-starved",
        "host-sync",
        "other-programs",
    },
    "gpu-starved": {"data-bound", "slow-steps", "stage-imbalance", "host-sync"},
    "host-sync": {"data-bound"},
    "slow-steps": {"other-programs"},
    "near-memory-limit": {"out-of-memory"},
}


def diagnose(history: History) -> list[Finding]:
    rated = _without_symptoms([out_of_memory(history), memory_rules.near_limit(history)])
    for evidence, where, share in parts.of(history):
        for weight, finding in _without_symptoms([rule(evidence) for rule in _RULES]):
            words = f"In {where}: {finding.evidence}" if where else finding.evidence
            rated.append(Rated(weight if weight >= 1 else weight * share, dataclasses.replace(finding, evidence=words)))
    return [finding for _, finding in sorted(rated, key=lambda each: -each.weight)]


def _without_symptoms(found: list[Rated | None]) -> list[Rated]:
    kinds = {each.finding.kind for each in found if each}
    return [each for each in found if each and not kinds & _CAUSES.get(each.finding.kind, set())]
