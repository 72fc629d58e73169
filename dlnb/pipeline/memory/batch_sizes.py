"""Tells from a batch's shapes whether it is sure to fit, given batches that have been measured."""

from dlnb.pipeline.common.trees import tensors


class FittingSizes:
    def __init__(self) -> None:
        self._measured: list[tuple[int, list[float], float]] = []
        self._fitting: set[object] = set()

    def add(self, batch: object, rows: int, chunks: int, spare: float) -> None:
        """`spare` is how many times the activations of `batch`, in `chunks`, would fit."""
        self._measured.append((-(-rows // chunks), _per_row(batch, rows), spare))

    def include(self, batch: object, rows: int, chunks: int) -> bool:
        key = rows, chunks, *(tensor.numel() for tensor in tensors(batch))
        if key not in self._fitting:
            sizes = _per_row(batch, rows)
            if not any(-(-rows // chunks) / n * _growth(sizes, known) <= spare for n, known, spare in self._measured):
                return False
            self._fitting = {key} if len(self._fitting) > 1000 else self._fitting | {key}
        return True


def _per_row(batch: object, rows: int) -> list[float]:
    return [tensor.numel() / rows for tensor in tensors(batch)]


def _growth(sizes: list[float], known: list[float]) -> float:
    """At most how many times a row's activations are those of a known row. Attention grows with the square."""
    pairs = zip(sizes, known, strict=True) if len(sizes) == len(known) else [(sum(sizes), sum(known))]
    ratio = max((size / before for size, before in pairs if before), default=1.0)
    return max(ratio, ratio**2)
