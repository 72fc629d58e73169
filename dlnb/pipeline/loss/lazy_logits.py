"""Computes a language model's cross-entropy a slice of tokens at a time, so that all its logits never exist at once.

The model's head returns a `LazyLogits`, which only records the casts, reshapes and scalings that the model applies to
it. If the model does anything else with it than a cross-entropy, it becomes the real tensor, and nothing is saved.
"""

import weakref
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlnb.core.errors import Unusable
from dlnb.pipeline.common.torch_internals import LAZY_TENSORS
from dlnb.pipeline.common.trees import map_tensors, tensors
from dlnb.pipeline.model.hooks import has_hooks

_FEWEST_WORDS, _FEWEST_TOKENS = 8192, 16
_ATTRIBUTES = [
    getattr(Tensor, name) for name in ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "requires_grad")
]
_QUESTIONS = {"size", "dim", "numel", "is_floating_point", "element_size", "__len__", "__hash__"}
_CASTS = {"float", "double", "half", "bfloat16", "to", "contiguous"}
_BY_A_NUMBER = {"mul", "div", "true_divide", "__mul__", "__rmul__", "__truediv__"}
Step = Callable[[Tensor], Tensor]


def is_head(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module) or has_hooks(module) or LAZY_TENSORS.problem:
        return False
    return module.out_features >= max(_FEWEST_WORDS, 6 * module.in_features) and type(module.weight) is nn.Parameter


class Head:
    """One call of a head. `slice_bytes` is about the size of a slice's logits."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, slice_bytes: int) -> None:
        self.inputs, kind = (hidden, weight, bias), hidden.device.type
        self.precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.autocast = partial(torch.autocast, kind, self.precision, bool(self.precision), cache_enabled=False)
        self.tokens = max(_FEWEST_TOKENS, slice_bytes // (4 * len(weight)))
        self.slice_bytes = 4 * len(weight) * self.tokens
        self.nbytes = hidden.shape[:-1].numel() * len(weight) * max(4, hidden.element_size())  # Losses cast to float32.
        self.is_real, self._grad = False, torch.is_grad_enabled()
        self.requires_grad = self._grad and any(each.requires_grad for each in tensors(self.inputs))
        self.is_sliced = False  # A loss has been computed without the logits.
        self.made: list[weakref.ref[LazyLogits]] = []

    def logits(self) -> Tensor:
        hidden, weight, _ = self.inputs
        rows = torch.arange(hidden.shape[:-1].numel(), device=hidden.device).view(hidden.shape[:-1])
        dtype = self.precision if self.precision and hidden.dtype is not torch.float64 else hidden.dtype
        return LazyLogits(self, self._compute, rows, (), (*rows.shape, len(weight)), dtype)

    def before_use(self) -> None:
        """A hook for subclasses. The weights are about to be read."""

    def _compute(self) -> Tensor:
        self.before_use()
        self.is_real = True
        with self.autocast(), torch.set_grad_enabled(self._grad):
            return functional.linear(*self.inputs)


class LazyLogits(Tensor):
    """`rows` has the token's number for each row of logits, and `steps` are the functions of each logit so far."""

    @staticmethod
    def __new__(cls, head: Head, compute: Any, rows: Any, steps: Any, shape: Any, dtype: torch.dtype) -> "LazyLogits":
        device, trains = head.inputs[0].device, head.requires_grad
        return cast(LazyLogits, LAZY_TENSORS.make(cls, shape, dtype=dtype, device=device, requires_grad=trains))

    def __init__(
        self, head: Head, compute: Callable[[], Tensor], rows: Tensor, steps: tuple[Step, ...], shape: Any, dtype: Any
    ) -> None:
        self._head, self._compute, self._rows, self._steps = head, compute, rows, steps
        self._real: Tensor | None = None
        self._is_transposed = False  # From (rows, tokens, words) to (rows, words, tokens).
        head.made.append(weakref.ref(self))
        if head.requires_grad:  # A custom autograd function takes this tensor without asking it.
            with LAZY_TENSORS.as_plain():
                self.register_hook(_refuse)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _QUESTIONS or (name == "__get__" and func.__self__ in _ATTRIBUTES):
            with LAZY_TENSORS.as_plain():
                return func(*args, **kwargs)
        if args and isinstance(first := args[0], cls) and not first._head.is_real:
            if name in ("register_hook", "retain_grad") and first._head.is_sliced:
                _refuse(None)
            if func is functional.cross_entropy:
                result = first._cross_entropy(*args[1:], **kwargs)
            elif name == "argmax":
                result = first._argmax(*args[1:], **kwargs)
            else:
                result = None if tensors((args[1:], kwargs)) else first._record(name, func, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = map_tensors(lambda each: each.as_real() if isinstance(each, cls) else each, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse(None)

    @property
    def hidden(self) -> Tensor:
        """The head's input."""
        return self._head.inputs[0]

    def as_real(self) -> Tensor:
        """All logits of this call of the head become real at once, since one of them may be overwritten next."""
        if self._real is None:
            for each in (reference() for reference in self._head.made):
                if each is not None and each._real is None:
                    with torch.set_grad_enabled(self._head.requires_grad):
                        each._real = each._compute()
        return cast(Tensor, self._real)

    def _record(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "LazyLogits | None":
        """The result of an operation that leaves each token's logits together, or else None."""
        rows, steps, shape, dtype, words = self._rows, self._steps, self.shape, self.dtype, self.shape[-1]
        transposes = name == "transpose" and self.dim() == 3 and not kwargs and {each % 3 for each in args} == {1, 2}

        def step(value: Tensor) -> Tensor:
            return cast(Tensor, func(value, *args, **kwargs))

        if self._is_transposed or torch.is_grad_enabled() != self._head._grad:
            return None
        if name in _CASTS or name in _BY_A_NUMBER or name == "tanh":
            with torch.no_grad():
                sample = step(torch.zeros(1, dtype=dtype, device=self.device))
            if sample.device != self.device or not sample.is_floating_point():
                return None
            steps, dtype = (*steps, step), sample.dtype
        elif name in ("view", "reshape", "flatten") and not any(isinstance(each, torch.dtype) for each in args):
            if (shape := step(torch.empty(shape, device="meta")).shape)[-1:] != (words,) or len(shape) < 2:
                return None
            rows = rows.reshape(shape[:-1])
        elif name == "__getitem__" and (index := _of_tokens(args[0], self.dim())) is not None:
            shape = torch.Size([*(rows := rows[index]).shape, words])
        elif transposes:
            shape = torch.Size([shape[0], words, shape[1]])
        else:
            return None
        made = LazyLogits(self._head, lambda: step(self.as_real()), rows, steps, shape, dtype)
        made._is_transposed = transposes
        return made

    def _argmax(self, dim: int | None = None, **others: Any) -> Tensor | None:
        if others or self._is_transposed or dim not in (-1, self.dim() - 1) or not self.numel():
            return None
        self._head.before_use()
        (hidden, weight, bias), found = self._head.inputs, []
        with torch.no_grad():
            for rows in self._rows.flatten().split(self._head.tokens):
                with self._head.autocast():
                    logits = functional.linear(hidden.flatten(0, -2)[rows], weight, bias)
                found.append(reduce(lambda value, step: step(value), self._steps, logits).argmax(-1))
        return torch.cat(found).view(self._rows.shape)

    def _cross_entropy(
        self, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
    ) -> Any:
        is_plain = all(value is None for value in others.values()) and target.dtype is torch.int64
        if not (is_plain and target.shape == self._rows.shape and (self._is_transposed or self.dim() == 2)):
            return None
        labels = target.flatten()
        (kept,) = (labels != ignore_index).nonzero(as_tuple=True)
        if not len(kept):
            return None
        self._head.before_use()
        self._head.is_sliced = True
        loss = partial(_slice_loss, self._steps, label_smoothing)
        losses = _InSlices.apply(loss, self._head, self._rows.flatten()[kept], labels[kept], *self._head.inputs)
        if reduction == "none":
            return losses.new_zeros(len(labels)).index_put((kept,), losses).view(target.shape)
        # torch's own mean, since `loss_terms` reads the number of labels from it.
        return functional.nll_loss(-losses[:, None], torch.zeros_like(kept), reduction=reduction)


def _refuse(_: object) -> None:
    """After this error, `fit` runs the pass again with real logits. Only under their own loop does a user see it."""
    raise Unusable('To save memory the logits were never computed whole, and this needs them. Use `recompute="never"`.')


def _of_tokens(index: Any, dimensions: int) -> tuple[slice, ...] | None:
    """An index of slices, without its last dimension. None unless it takes all words."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(part is ... or isinstance(part, slice) for part in parts):
        return None
    at = parts.index(...) if ... in parts else len(parts)
    given = [part for part in parts if part is not ...]
    full = [*given[:at], *[slice(None)] * (dimensions - len(given)), *given[at:]]
    return tuple(full[:-1]) if full[-1] == slice(None) else None


def _slice_loss(steps: tuple[Step, ...], smoothing: float, logits: Tensor, labels: Tensor) -> Tensor:
    for step in steps:
        logits = step(logits)
    return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)


class _InSlices(torch.autograd.Function):
    """Each token's loss. The backward pass computes each slice's logits again."""

    @staticmethod
    def forward(ctx: Any, loss: Any, head: Head, rows: Tensor, labels: Tensor, hidden: Tensor, *weights: Any) -> Any:
        ctx.loss, ctx.tokens, ctx.autocast = loss, head.tokens, head.autocast
        ctx.save_for_backward(rows, labels, hidden, *weights)
        flat, pairs = hidden.flatten(0, -2), zip(rows.split(head.tokens), labels.split(head.tokens), strict=True)
        with head.autocast():
            return torch.cat([loss(functional.linear(flat[own], *weights), wanted) for own, wanted in pairs])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        rows, labels, *inputs = ctx.saved_tensors
        (hidden, weight, bias), flat = inputs, inputs[0].flatten(0, -2)
        needs = zip((flat, weight, bias), ctx.needs_input_grad[4:], strict=True)
        of_hidden, of_weight, of_bias = (torch.zeros_like(each) if wanted else None for each, wanted in needs)
        for own, wanted, start in zip(*(each.split(ctx.tokens) for each in (rows, labels, gradient)), strict=True):
            with ctx.autocast():
                logits = functional.linear(flat[own], weight, bias).requires_grad_()
                with torch.enable_grad():
                    losses = ctx.loss(logits, wanted)
            (slope,) = torch.autograd.grad(losses, logits, start)
            del logits, losses
            if of_hidden is not None:
                of_hidden.index_add_(0, own, (slope @ weight.to(slope.dtype)).to(flat.dtype))
            if of_weight is not None and of_weight.dtype == slope.dtype:
                of_weight.addmm_(slope.T, flat[own].to(slope.dtype))  # In place, since it is as large as the weight.
            elif of_weight is not None:
                of_weight.add_(slope.T @ flat[own].to(slope.dtype))
            if of_bias is not None:
                of_bias.add_(slope.sum(0))
        return None, None, None, None, None if of_hidden is None else of_hidden.view(hidden.shape), of_weight, of_bias
