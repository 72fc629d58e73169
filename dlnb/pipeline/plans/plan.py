"""How a model is trained: where it is cut, where the stages run, and in what order."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from dlnb.core import public
from dlnb.core.events import Forecast, Noted, StageSummary, Started
from dlnb.core.units import format_duration, plural

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RECOMPUTE = ("always", "except_last", "never")


@dataclass(frozen=True)
class Offload:
    """What a plan keeps off its devices. The sets hold the indices of blocks."""

    weights: frozenset[int]  # With their gradients.
    state: frozenset[int]  # The optimizer's.
    inputs: frozenset[int]  # Those from which a block is recomputed.
    window: int  # The most bytes of offloaded weights that are in use at once.
    slice_bytes: int  # The bytes of a weight that are updated at once.
    # The rest is predicted: bytes, bytes written to the disk in a step, and the seconds that a step waits.
    in_ram: int = field(default=0, compare=False)
    on_disk: int = field(default=0, compare=False)
    written: int = field(default=0, compare=False)
    waiting: float = field(default=0.0, compare=False)


@dataclass(frozen=True, repr=False)
class Plan:
    """What `dlnb.plan` returns, and `run.plan`.

    Attributes:
        stages: The number of stages.
        balance: How many layers each stage has.
        chunks: The number of micro-batches in a batch, over all replicas.
    """

    balance: tuple[int, ...]
    devices: tuple[str, ...]
    chunks: int
    schedule: str
    recompute: str
    lanes: int  # How many threads or processes run the stages. Only the interleaved schedule has fewer than stages.
    ranks: tuple[int, ...] = ()  # The ranks of a distributed run: `lanes` of them for each replica in turn.
    # For each stage, the lengths of the runs of layers that are recomputed together. Later layers are not.
    segments: tuple[tuple[int, ...], ...] = field(default=(), compare=False)
    forecast: Forecast | None = field(default=None, compare=False)
    layers: tuple[StageSummary, ...] = field(default=(), compare=False)
    notes: tuple[Noted, ...] = field(default=(), compare=False)
    offload: Offload | None = field(default=None, compare=False)

    __dir__ = public.dir_without(
        "devices",
        "replicas",
        "lanes",
        "ranks",
        "segments",
        "forecast",
        "layers",
        "notes",
        "engine",
        "is_plain_loop",
        "offload",
    )

    @property
    def stages(self) -> int:
        return len(self.balance)

    @property
    def replicas(self) -> int:
        return len(self.ranks) // self.lanes or 1

    @property
    def is_plain_loop(self) -> bool:
        return self.stages == self.chunks == 1 and self.recompute != "always" and not self.offload

    @property
    def engine(self) -> str:
        return "distributed" if self.ranks else "threads"

    def plot(self) -> "Figure":
        """The predicted timeline of a step, as a matplotlib Figure."""
        from dlnb.pipeline import view

        return view.planned(self._started(), self.notes).figure()

    def __str__(self) -> str:
        parts = [plural(self.stages, "stage"), *[f"{self.replicas} replicas"] * (self.replicas > 1)]
        parts += [plural(self.chunks, "chunk"), self.schedule, f"recompute {self.recompute}"]
        return " · ".join(parts + ["distributed"] * bool(self.ranks) + ["offload"] * bool(self.offload))

    def __repr__(self) -> str:
        pace = f", about {format_duration(self.forecast.seconds)} a step" if self.forecast else ""
        return f"<Plan {self}, balance {list(self.balance)}{pace}>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from dlnb.pipeline import view

        return view.bundle(view.planned(self._started(), self.notes))

    def _started(self, steps: int | None = None, epochs: int | None = None) -> Started:
        return Started("gpipe", str(self), self.layers, steps, epochs, self.forecast, self.ranks)


def ranges(balance: tuple[int, ...]) -> list[slice]:
    """For each stage, the slice of the blocks that it runs."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(balance, initial=0))]


def recomputes(recompute: str, chunk: int, chunks: int) -> bool:
    return recompute == "always" or (recompute == "except_last" and chunk < chunks - 1)
