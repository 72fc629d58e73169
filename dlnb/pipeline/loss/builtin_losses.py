"""The losses of torch that dlnb knows, and how each of them splits over the chunks of a batch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dlnb.core.errors import BadType, BadValue, one_of
from dlnb.pipeline.model.hooks import has_hooks

Loss = Callable[[Any, Any], Any]

_CLASSES: dict[Callable[..., Any], type[nn.Module]] = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    F.kl_div: nn.KLDivLoss,
    F.poisson_nll_loss: nn.PoissonNLLLoss,
    F.soft_margin_loss: nn.SoftMarginLoss,
}
_NAMES = {function.__name__.removesuffix("_loss"): kind for function, kind in _CLASSES.items()} | {
    "mae": nn.L1Loss,
    "bce": nn.BCELoss,
    "bce_with_logits": nn.BCEWithLogitsLoss,
}
BY_CLASS = (nn.CrossEntropyLoss, nn.NLLLoss)


def resolve(loss: Any) -> Loss:
    """The `loss` argument as a callable. torch's functions become their modules, whose settings can be read."""
    if loss is None:
        return models_own_loss
    if isinstance(loss, str):
        return _NAMES[one_of("loss", loss.removesuffix("_loss"), _NAMES)]()
    if isinstance(loss, type):
        raise BadType(f"`loss` is the class {loss.__name__}. Pass an instance: {loss.__name__}().")
    if not callable(loss):
        raise BadType(
            f"`loss` must be a name or a function(output, target); got a {type(loss).__name__}. "
            "In a notebook, a variable may be hiding the name."
        )
    function, keywords = loss, {}
    if isinstance(loss, functools.partial) and not loss.args:
        function, keywords = loss.func, loss.keywords
    for known, kind in _CLASSES.items():
        if function is known:
            loss = kind(**keywords)
    if is_builtin(loss) and loss.reduction == "none":
        raise BadValue("`loss` has reduction='none', and training needs one number. Use 'mean' or 'sum'.")
    return loss  # type: ignore[no-any-return]


def models_own_loss(output: Any, _target: Any) -> Tensor:
    """The loss of a model that returns it: alone, as `loss`, or first in a tuple."""
    value = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(value, tuple | list) and value:
        value = value[0]
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise BadValue(
            "The model returned no loss for a batch that is a mapping. Put the labels into the batch; or give "
            "`loss`, with `prepare` to turn the batch into (*inputs, target)."
        )
    return value


def logits(output: Any) -> Any:
    """The part of a model's output that torch's losses and metrics take."""
    for name in () if isinstance(output, Tensor) else ("logits", "sample"):  # As transformers and diffusers call it.
        if isinstance(
            found := output.get(name) if isinstance(output, Mapping) else getattr(output, name, None), Tensor
        ):
            return found
    return output


def is_builtin(loss: Any) -> bool:
    """Whether `loss` is an unchanged loss of torch. A subclass or a hook could compute anything."""
    return type(loss) in _CLASSES.values() and not has_hooks(loss) and "forward" not in vars(loss)


def splits(loss: Any, output: Any, target: Any) -> bool:
    """Whether the batch's loss is known to be a weighted sum of its chunks' losses."""
    if not (is_builtin(loss) and isinstance(output, Tensor) and isinstance(target, Tensor) and target.dim()):
        return False
    if isinstance(loss, BY_CLASS):
        # With smoothing, a chunk whose labels all weigh nothing adds to the sum and not to the count.
        weightless = getattr(loss, "label_smoothing", 0) and loss.weight is not None and not loss.weight.all()
        return output.dim() > 1 and not weightless
    # Unequal shapes broadcast each row against every other. A weight with the target's dimensions has its own rows.
    by_row = any(weight.dim() >= target.dim() and weight.dim() and len(weight) > 1 for weight in loss.buffers())
    return output.shape == target.shape and not by_row


def count(loss: Any, target: Tensor) -> float:
    """What torch's mean loss divides by, up to a factor that is the same for all chunks."""
    if isinstance(loss, BY_CLASS) and not target.is_floating_point():
        kept = target != loss.ignore_index
        if loss.weight is None:
            return float(kept.sum())
        weight, labels = loss.weight.cpu().double(), target[kept].cpu().long()
        return float(weight[labels.clamp(0, len(weight) - 1)].sum())  # The loss reports a label out of range.
    return len(target) if loss.reduction == "batchmean" else target.numel()
