"""Checks at every step that the chunks of a model's own loss were weighted by what it really divides by.

A rule that was confirmed on a few rows can fail later, as when a class with its own weight first appears, or an answer
lies outside a question-answering model's window. The last nodes of the loss's graph hold the real denominators.
"""

import math

from dlnb.pipeline.common.torch_internals import Term


def correction(weights: list[float], by_chunk: list[list[Term]]) -> list[float] | None:
    """None if the chunks' `weights` were right. Otherwise the right weights, or [] if no weights would be right."""
    if len({len(found) for found in by_chunk}) > 1:
        return []
    shares: list[list[float] | None] = []
    for column in zip(*by_chunk, strict=True):
        counts = [math.prod(map(float, term.divisors)) for term in column]
        if column[0].kind == "sum":
            return []
        # A divisor that is equal in all chunks may count heads or terms, and so says nothing about the rows.
        informative = column[0].kind == "labels" or (column[0].kind == "mean" and len(set(counts)) > 1)
        shares.append([count / sum(counts) for count in counts] if informative and sum(counts) > 0 else None)
    if all(share is None or _same(share, weights) for share in shares):
        return None
    first = shares[0]
    return first if first and all(share and _same(share, first) for share in shares) else []


def _same(first: list[float], second: list[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(first, second, strict=True))
