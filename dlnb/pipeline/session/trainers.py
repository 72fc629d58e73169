"""Points a user to `%%gpipe` if `fit` is given something that has a training step of its own."""

from typing import Any

from torch import nn

from dlnb.core.errors import BadType

_LINE = "To train with those, put `%%gpipe {}` above the cell that calls {}, or call that inside dlnb.pipelined."


def check(model: Any, loss: Any) -> list[str]:
    """Returns warnings. A LightningModule with a `loss` is trained as the plain module that it also is."""
    if not isinstance(model, nn.Module):
        if type(model).__name__.endswith("Trainer") or hasattr(model, "training_step"):
            line = _LINE.format("model", "trainer.train()" if hasattr(model, "train") else "trainer.fit()")
            raise BadType(f"`model` is a {type(model).__name__}, which has its own step and optimizer. {line}")
        return []
    owner = next((kind for kind in type(model).__mro__ if "training_step" in vars(kind)), None)
    if owner is None or owner.__name__ == "LightningModule":
        return []
    line = _LINE.format("model", "trainer.fit()")
    text = f"This would ignore the training_step and configure_optimizers of {type(model).__name__}. {line}"
    if loss is None:
        raise BadType(text)
    return [text.replace("would ignore", "run ignores")]
