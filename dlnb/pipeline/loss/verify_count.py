"""Checks at every step that the chunks of a model's own loss were weighted by what it really divides by.

A rule that was confirmed on a few rows can fail later: a class with its own weight turns up, or an
answer outside the window. The last operations of the loss's graph hold its denominators.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

_LINEAR = ("Add", "Sub", "Mul", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Alias")
_MEAN = 1  # torch's number for that reduction.


class Term(NamedTuple):
    kind: str  # "labels" for torch's cross-entropy, "mean", "sum" or "unknown"
    divisors: tuple[Any, ...]  # Still tensors, since reading one waits for its device.


def terms(loss: Tensor) -> list[Term]:
    return list(_terms(loss.grad_fn, ()))


def correction(weights: list[float], by_chunk: list[list[Term]]) -> list[float] | None:
    """None if `weights` were right. Otherwise the right ones, or an empty list if no weights would be."""
    if len({len(found) for found in by_chunk}) > 1:
        return []
    shares: list[list[float] | None] = []
    for column in zip(*by_chunk, strict=True):
        counts = [math.prod(map(float, term.divisors)) for term in column]
        if column[0].kind == "sum":
            return []
        # A constant may be a number of heads or of terms, and say nothing about the rows.
        telling = column[0].kind == "labels" or (column[0].kind == "mean" and len(set(counts)) > 1)
        shares.append([count / sum(counts) for count in counts] if telling and sum(counts) > 0 else None)
    if all(share is None or _same(share, weights) for share in shares):
        return None
    first = shares[0]
    return first if first and all(share and _same(share, first) for share in shares) else []


def _same(first: list[float], second: list[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(first, second, strict=True))


def _terms(node: Any, divisors: tuple[Any, ...]) -> Iterator[Term]:
    name = node.name().partition("Backward")[0] if node else ""
    children = [child for child, _ in node.next_functions] if node else []
    if name in _LINEAR and (name != "Mul" or None in children or len(children) == 1):
        for child in filter(None, children):
            yield from _terms(child, divisors)
    elif name == "Div" and not any(children[1:]):
        yield from _terms(children[0], (*divisors, node._saved_other))
    elif name.startswith("NllLoss") and node._saved_reduction == _MEAN:
        yield Term("labels", (*divisors, node._saved_total_weight))
    elif name == "Mean":
        yield Term("mean", (*divisors, math.prod(node._saved_self_sym_sizes)))
    elif getattr(node, "_saved_reduction", None) == _MEAN and hasattr(node, "_saved_self"):
        yield Term("mean", (*divisors, node._saved_self.numel()))
    elif name == "Sum" or hasattr(node, "_saved_reduction"):
        yield Term("mean" if divisors else "sum", divisors)
    else:
        yield Term("unknown", ())
