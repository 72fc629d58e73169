"""Finds out what a model's own loss is a mean over (rows, labelled tokens or a mask), or whether it is a sum.

The chunks' losses are weighted by that count. Many rules fit a batch without padding, so all rules that fit are kept.
Where the loss is torch's cross-entropy, its graph holds the count, and the rules are only read off that. Otherwise they
are tested on the model, and again when a batch tells them apart, or is padded in a new way.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dlnb.core.errors import BadValue
from dlnb.pipeline.common.torch_internals import LOSS_NODES, Term
from dlnb.pipeline.common.trees import copied
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.model.deterministic import without_dropout, without_graph
from dlnb.pipeline.model.index_check import checking_indices
from dlnb.pipeline.rng import per_thread
from dlnb.pipeline.rng.per_chunk import ConstantRandom
from dlnb.pipeline.split.blocks import call_across_devices

_IGNORED = -100
_ROWS = 6
_MOST_TIEBREAKS = 8
_Mask = tuple[str, int]  # (name, value) stands for the mask `batch[name] != value`.


class Uncountable(BadValue):
    """No rule describes the model's own loss."""


class _Rule(NamedTuple):
    masks: tuple[_Mask, ...] = ()  # The rule counts items where all masks are true. With no mask, it counts rows.
    shifted: bool = False  # A language model has no label for its first token.
    is_sum: bool = False

    def by_row(self, batch: Batch) -> Tensor:
        kept: Tensor | None = None
        for name, value in self.masks:
            mask = batch.keywords[name].cpu() != value if name in batch.keywords else None
            if mask is not None and (kept is None or kept.shape == mask.shape):
                kept = mask if kept is None else kept & mask
        if kept is None:
            return torch.ones(batch.rows, dtype=torch.int64, device="cpu")
        kept = kept[:, 1:] if self.shifted and kept.dim() > 1 else kept
        return kept.reshape(len(kept), -1).sum(1).expand(batch.rows)


class Count:
    def __init__(self) -> None:
        self._rules = [_Rule()]
        self._uniform_masks: list[_Mask] = []  # Masks with the same count in every row that has been tested.
        self._tiebreaks = 0
        self.is_known = self.is_readable = False
        self.rows = _ROWS  # The most rows that a test may run on.

    @property
    def is_sum(self) -> bool:
        return self._rules[0].is_sum

    def __call__(self, chunk: Batch) -> float:
        return float(self._rules[0].by_row(chunk).sum())

    def read(self, model: nn.Module, batch: Batch, terms: list[Term]) -> None:
        """Keeps the rules that give what the loss of `batch` divided by, if its `terms` are all cross-entropies."""
        counts = {float(term.divisors[-1]) if term.kind == "labels" else 0.0 for term in terms}
        count = counts.pop() if len(counts) == 1 and batch.cuttable else 0
        if count and (rules := [rule for rule in _rules(_masks(model, batch)) if rule.by_row(batch).sum() == count]):
            self._rules, self.is_known, self.is_readable = rules, True, True

    def narrow(self, chunks: list[Batch], weights: list[float]) -> bool:
        """Keeps the rules that give `chunks` these `weights`. Returns False, and keeps all, if no rule does."""

        def fits(rule: _Rule) -> bool:
            counts = [float(rule.by_row(chunk).sum()) for chunk in chunks]
            pairs = zip(counts, weights, strict=True)
            return all(math.isclose(count, weight * sum(counts), rel_tol=1e-6) for count, weight in pairs)

        rules = list(filter(fits, self._rules)) if weights and self.is_readable else []
        self._rules = rules or self._rules
        return bool(rules)

    def infer(self, model: nn.Module, batch: Batch) -> None:
        if LOSS_NODES.problem:
            raise Uncountable(f"{LOSS_NODES.problem}. Give `loss_count`, or use `chunks=1`.")
        masks = _masks(model, batch)
        labels = [mask for mask in masks if mask[1] == _IGNORED]
        self._rules, self._uniform_masks, self.is_known = [*_rules(masks), _Rule(is_sum=True)], masks, True
        try:
            if labels and batch.rows > 1:
                self._test_rules(
                    model, _with_gaps(batch.sample_rows(self.rows), [name for name, _ in labels]), synthetic=True
                )
            self._test_rules(model, batch)
        except Uncountable:
            self._rules = [_Rule()]
            raise

    def recheck(self, model: nn.Module, batch: Batch, has_graph: bool) -> None:
        """If the step `has_graph`, a wrong rule for a cross-entropy shows there, and no test is needed."""
        if not self.is_known:
            self.infer(model, batch)
        if self.is_readable and has_graph:
            return
        uneven = any(len(_Rule((mask,)).by_row(batch).unique()) > 1 for mask in self._uniform_masks)
        if uneven or (self._tiebreaks < _MOST_TIEBREAKS and not self._agree(batch)):
            self._tiebreaks += not uneven
            self._test_rules(model, batch)

    def _agree(self, batch: Batch) -> bool:
        counts = [rule.by_row(batch) for rule in self._rules] if len(self._rules) > 1 else []
        return all(torch.equal(each * counts[0].sum(), counts[0] * each.sum()) for each in counts[1:])

    def _test_rules(self, model: nn.Module, batch: Batch, synthetic: bool = False) -> None:
        """Keeps the rules by which the losses of the chunks of a few rows add up to the loss of those rows."""
        by_rule = torch.stack(
            [rule.by_row(batch) for rule in (*self._rules, *(_Rule((m,)) for m in self._uniform_masks))]
        )
        sample = batch.take(_varied(by_rule, self.rows))
        try:
            whole, pieces, values = losses_of(model, sample)
        except Exception:
            if synthetic:  # The model takes no ignored labels.
                return
            raise
        if len(pieces) < 2 or not math.isfinite(whole):
            return
        errors = []
        for rule in self._rules:
            counts = [float(rule.by_row(piece).sum()) for piece in pieces]
            weights = [1.0 if rule.is_sum else count / (sum(counts) or 1) for count in counts]
            total = sum(weight * value for weight, value in zip(weights, values, strict=True) if weight)
            errors.append(abs(total - whole) / max(abs(whole), 1e-12) if math.isfinite(total) else math.inf)
        dtypes = [torch.float32, *(weight.dtype for weight in model.parameters() if weight.is_floating_point())]
        eps = max(torch.finfo(dtype).eps for dtype in dtypes)
        noise = 1e-3 if torch.cuda.is_initialized() else 0.0  # CUDA's kernels round more, depending on batch size.
        if min(errors) > max(noise, min(0.03, 100 * eps)):
            if synthetic:
                return
            raise Uncountable(
                f"The model's loss on {sample.rows} rows, {whole:.6g}, is neither a mean over rows or labelled tokens "
                "nor a sum, so chunks would change it. Give `loss_count`, a function(chunk) for how many items it "
                "averages, or use `chunks=1`."
            )
        limit = max(4 * min(errors), min(0.004, 8 * eps))
        self._rules = [rule for rule, error in zip(self._rules, errors, strict=True) if error <= limit]
        if not synthetic:
            self._uniform_masks = [
                mask for mask in self._uniform_masks if len(_Rule((mask,)).by_row(batch).unique()) == 1
            ]


def losses_of(model: nn.Module, sample: Batch) -> tuple[float, list[Batch], list[float]]:
    """Returns the model's own loss on `sample`, some chunks of `sample`, and the loss on each chunk."""
    device = next(model.parameters()).device

    def loss(part: Batch) -> float:
        return float(
            builtin_losses.models_own_loss(call_across_devices(model, copied(part.arguments, device))["output"], None)
        )

    pieces = sample.chunks(3, 2 if sample.rows > 3 else 1)
    checking = checking_indices(weight.device for weight in model.parameters())
    with per_thread.apart(), without_dropout(model), ConstantRandom(), checking, without_graph():
        return loss(sample), pieces, list(map(loss, pieces))


def _rules(masks: list[_Mask]) -> list[_Rule]:
    """The rules that count with these masks, the most usual first."""
    labels = [mask for mask in masks if mask[1] == _IGNORED]
    groups = [*((mask,) for mask in labels), (), *((mask,) for mask in masks if mask not in labels)]
    groups += [(label, mask) for label in labels for mask in masks if mask not in labels]
    return [_Rule(group, shifted) for group in groups for shifted in ((False, True) if group else (False,))]


def _masks(model: nn.Module, batch: Batch) -> list[_Mask]:
    pad = getattr(getattr(model, "config", None), "pad_token_id", None)
    found: list[_Mask] = []
    for name, value in batch.keywords.items():
        if isinstance(value, Tensor) and value.shape[:1] == (batch.rows,):
            if value.dtype is torch.bool or "mask" in name:
                found.append((name, 0))
            elif not value.is_floating_point():
                is_label = value is batch.target or any(word in name for word in ("label", "target")) or name == "y"
                values = [*([_IGNORED, -1, 255] if is_label else []), 0, *([pad] if isinstance(pad, int) else [])]
                found += [(name, each) for each in dict.fromkeys(values)]
    return found


def _varied(counts: Tensor, most: int) -> list[int]:
    """Picks a few rows whose `counts` differ as much as possible, ordered so that similar rows share a chunk."""
    columns = counts.T.tolist()
    chosen = {int(row) for each in counts if each.min() != each.max() for row in (each.argmin(), each.argmax())}
    chosen = set(sorted(chosen)[:most])
    for row in range(len(columns)):
        if len(chosen) < most:
            chosen.add(row)
    return sorted(chosen, key=columns.__getitem__)


def _with_gaps(sample: Batch, names: list[str]) -> Batch:
    """`sample` with most labels of its first rows ignored, as heavy padding would leave them."""
    keywords = dict(sample.keywords)
    for name in names:
        labels = keywords[name] = keywords[name].clone(memory_format=torch.contiguous_format)
        if labels.dim() == 1:
            labels[0] = _IGNORED
        else:
            rows = labels.view(len(labels), -1)[: max(1, len(labels) // 3)]
            rows[(rows != _IGNORED).cumsum(1) > 2] = _IGNORED
    return Batch((), keywords[names[0]], sample.rows, keywords)
