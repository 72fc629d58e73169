"""Notices when a run starts from weights that an earlier run has trained, as after running a cell a second time."""

from torch import nn

_SAMPLED, _ENTRIES = 8, 64
_TRAINED_BY: dict[int, str] = {}


def fingerprint(model: nn.Module) -> int:
    """Of a few entries of a few weights, so that it takes no time. A copy of the model has the same."""
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight.is_floating_point()]
    sample = weights[:: max(1, len(weights) // _SAMPLED) | 1]  # An odd step, so that it meets both weights and biases.
    return hash(tuple(tuple(each.detach().to_dense().flatten()[:_ENTRIES].tolist()) for each in sample))


def remember(model: nn.Module, at_start: int, name: str) -> None:
    if (now := fingerprint(model)) != at_start:
        _TRAINED_BY[now] = name


def origin(at_start: int) -> list[str]:
    if name := _TRAINED_BY.get(at_start):
        return [f"This run goes on from the weights that {name} trained. To start afresh, make the model again."]
    return []
