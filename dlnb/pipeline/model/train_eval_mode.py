"""Sets train and eval mode through each module's own `train`, which may keep a BatchNorm frozen or merge weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

Modes = dict[nn.Module, bool]  # Each module's `training`, parents before their children.


def modes_of(model: nn.Module) -> Modes:
    return {module: module.training for module in model.modules()}


def set_modes(modes: Modes) -> None:
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
    for module, training in modes.items():  # A layer with two parents was set by both, and must end as given.
        module.training = training


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    modes = modes_of(model)
    try:
        yield
    finally:
        set_modes(modes)


def start_training(model: nn.Module) -> list[str]:
    """Calls `model.train()`. If the model was in train mode already, layers that the user put in eval mode stay so.

    Returns a warning if a pretrained part will be trained in eval mode, since the user may not have meant that.
    """
    # `from_pretrained` returns a model in eval mode, and PEFT wraps that in a new module, which is in train mode.
    whole = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    before = modes_of(model) if model.training and whole.training else {}
    model.train()
    asked = modes_of(model)
    set_modes({module: training and before.get(module, True) for module, training in asked.items()})
    return [
        f"{name} is trained in eval mode, as from_pretrained leaves it, so its dropout is off. "
        "To turn dropout on, call model.train() first."
        for name, part in model.named_modules()
        if asked[part] and not part.training and hasattr(type(part), "from_pretrained") and "config" in vars(part)
        if any(weight.requires_grad for weight in part.parameters())
    ][:1]
