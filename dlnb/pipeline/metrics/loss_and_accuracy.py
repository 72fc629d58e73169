"""Accumulates a validation's loss, accuracy and confusion matrix over its batches."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlnb.pipeline.loss.builtin_losses import BY_CLASS, logits
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.metrics.concat_batches import IGNORED
from dlnb.pipeline.metrics.confusion import ConfusionCounter

_OVER_CLASSES = {"cross_entropy", "nll_loss", "log_softmax", "softmax"}


class LossAndAccuracy:
    """A loss that splits into chunks gets its exact value on all rows. Any other loss is averaged by rows."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._loss = self._count = 0.0
        self._correct = self._labelled = 0
        self.matrix = ConfusionCounter()
        self.padding = IGNORED  # The label that the loss skips.

    def add(self, output: Any, target: Any, count: float) -> None:
        if not count:
            return
        loss, scores = self._objective.loss, logits(output)
        with _SoftmaxDetector(scores) as detector:
            value = float(self._objective(output, target))
        self._loss += value * (1 if self._objective.is_sum else count)
        self._count += count
        self.padding = detector.padding
        # A classifier with its own loss has logits, and one whole number for each row.
        classifies = self._objective.is_own and scores is not output and getattr(target, "dtype", None) is torch.int64
        output, target = scores, target if detector.target is None else detector.target
        if isinstance(output, Tensor) and isinstance(target, Tensor):
            if isinstance(loss, BY_CLASS) or detector.seen or (classifies and output.shape[-1] > 1):
                self._add_classes(output, target, getattr(loss, "ignore_index", detector.ignored))
            elif isinstance(loss, nn.BCELoss | nn.BCEWithLogitsLoss) and output.shape == target.shape:
                predicted = output > (0.5 if isinstance(loss, nn.BCELoss) else 0)
                # A multi-label output has no confusion matrix, since a row has no single class.
                self._add_hits(target > 0.5, predicted, 2 if output.shape[1:2] in ((), (1,)) else 0)

    def result(self) -> dict[str, float]:
        divisor = 1 if self._objective.is_sum else self._count
        metrics = {"val_loss": self._loss / divisor if divisor else float("nan")}
        if self._labelled:
            metrics["val_accuracy"] = self._correct / self._labelled
        return metrics

    def _add_classes(self, output: Tensor, target: Tensor, ignored: int) -> None:
        # A loss of the user's own may shift or reshape a sequence's labels, and we can't know how.
        if output.dim() < 2 or (output.dim() > 2 and not isinstance(self._objective.loss, BY_CLASS)):
            return
        predicted = output.argmax(1)
        if target.is_floating_point():
            if target.shape == output.shape:
                self._add_hits(target.argmax(1), predicted, output.shape[1])
        elif predicted.shape == target.shape:
            counted = target != ignored
            self._add_hits(target[counted], predicted[counted], output.shape[1])

    def _add_hits(self, target: Tensor, predicted: Tensor, classes: int) -> None:
        self._correct += int((predicted == target).sum())
        self._labelled += target.numel()
        self.matrix.add(target, predicted, classes)


class _SoftmaxDetector(TorchFunctionMode):
    """Recognises a classifier by a softmax over its outputs. Labels alone would not do: embeddings have them too."""

    def __init__(self, output: Any) -> None:
        super().__init__()
        self._output = output
        self._normalised: Any = None
        self.seen, self.ignored = False, IGNORED
        self.padding = IGNORED  # The label that any cross-entropy in the loss skips, even on reshaped outputs.
        self.target: Any = None  # The labels that the loss gave to torch. It may have renumbered them.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        self.padding = (kwargs or {}).get("ignore_index", self.padding)
        if name in _OVER_CLASSES and args and (args[0] is self._output or args[0] is self._normalised):
            self.seen, self.ignored = True, (kwargs or {}).get("ignore_index", self.ignored)
            if name == "log_softmax":
                self._normalised = result
            # A float target may be a teacher's prediction, and not a label.
            elif self.target is None and len(args) > 1 and getattr(args[1], "dtype", None) is torch.int64:
                self.target = args[1]
        if func is torch.Tensor.float and args[0] is self._output:
            self._output = result
        return result
