"""The results of a check, as the user gets them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dlnb.core import public
from dlnb.tpu import view

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Finding:
    """A problem that was found: its `kind`, the name of its `layer` or None, the `evidence`, and `advice`."""

    kind: str
    layer: str | None
    evidence: str
    advice: str


@dataclass(frozen=True, repr=False)
class Report:
    """One model's training step on one target. A figure that the compiler didn't give is None.

    If `compiles` is None, `memory_bytes` and `flops` are estimates from XLA's CPU compiler.

    Attributes:
        compiles: True only if the TPU compiler said so. None if it could not be asked, and the report says why.
        fits: Whether the step fits in a device's memory. None if the compiler didn't say.
        memory_bytes: The memory that one device needs.
        flops: The operations in one step, over all devices. A loop's body counts once.
        largest_batch: The largest batch size that was shown to fit, if that was asked for.
    """

    model: str
    target: str
    devices: int
    batch_size: int
    capacity_bytes: int
    compiles: bool | None = None
    fits: bool | None = None
    memory_bytes: int | None = None
    flops: float | None = None
    step_seconds: float | None = None  # A lower bound, from the devices' peak rates.
    largest_batch: int | None = None
    findings: list[Finding] = field(default_factory=list)
    reason: str = ""
    _shown: Any = field(default=None, compare=False)

    __dir__ = public.dir_without("model", "target", "devices", "batch_size", "capacity_bytes", "step_seconds", "reason")

    def plot(self) -> "Figure":
        """Memory against capacity, as a matplotlib Figure."""
        return view.memory([self])

    def __repr__(self) -> str:
        return f"<Report: {self.model} {view.verdict(self)} on {self.target}>"

    def __str__(self) -> str:
        return view.text([self])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return view.bundle([self], self._shown, repr(self))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shown": None}


class Reports(list[Report]):
    """The reports for several targets, which are shown side by side."""

    def plot(self) -> "Figure":
        return view.memory(self)

    def __str__(self) -> str:
        return view.text(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return view.bundle(self, self[0]._shown, repr(self)) if self else {}
