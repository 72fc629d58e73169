"""Runs all the rules on a history, and sorts their findings, worst first."""

from dlnb.profiler.findings import cpu_rules, gpu_rules, loop_rules, memory_rules
from dlnb.profiler.findings.evidence import Evidence, Finding
from dlnb.profiler.store.history import History

_RULES = (
    memory_rules.growth,
    memory_rules.near_limit,
    loop_rules.data_bound,
    loop_rules.data_bound_in_evaluation,
    loop_rules.slow_steps,
    loop_rules.stage_imbalance,
    cpu_rules.oversubscribed,
    cpu_rules.cores_idle,
    gpu_rules.unused,
    gpu_rules.host_sync,
    gpu_rules.starved,
    gpu_rules.throttled,
)
# Each of these findings is only a symptom, and is left out if one of its causes was found.
_CAUSES = {
    "cores-idle": {"data-bound", "slow-steps", "stage-imbalance", "gpu-unused", "gpu-starved", "host-sync"},
    "gpu-starved": {"data-bound", "slow-steps", "stage-imbalance", "host-sync"},
    "host-sync": {"data-bound"},
}


def diagnose(history: History) -> list[Finding]:
    evidence = Evidence(history)
    rated = sorted(filter(None, (rule(evidence) for rule in _RULES)), key=lambda each: -each.weight)
    kinds = {finding.kind for _, finding in rated}
    return [finding for _, finding in rated if not kinds & _CAUSES.get(finding.kind, set())]
