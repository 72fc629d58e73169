"""The events of a training run. They are plain data, so that they can be sent to another process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    stage: int
    action: str  # "forward", "recompute", "backward" or "weights"
    chunk: int
    start: float
    end: float


def idle_share(spans: Sequence[Span], lanes: int) -> float:
    length = max(span.end for span in spans) - min(span.start for span in spans)
    return max(0.0, 1 - sum(span.end - span.start for span in spans) / (lanes * length or 1))


@dataclass(frozen=True)
class Forecast:
    seconds: float  # For a step, with its update.
    idle: float
    memory: tuple[int, ...]  # Bytes, for each stage.
    spans: tuple[Span, ...] = field(repr=False)


@dataclass(frozen=True)
class StageSummary:
    layers: tuple[str, ...]
    device: str
    parameters: int
    lane: int
    first: str = ""  # The name of the module that begins it, where layers have names.


@dataclass(frozen=True)
class Started:
    title: str
    setup: str
    stages: tuple[StageSummary, ...]
    steps: int | None  # The run's total, where it is known.
    epochs: int | None
    forecast: Forecast | None = None
    # In a distributed run, the ranks, replica by replica. A timeline's stage numbers continue across replicas.
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Restored:
    """The history from before a resume or a restart. It replaces any history that earlier events gave."""

    losses: list[float]
    lrs: list[float]
    epochs: list[int]
    validations: dict[int, dict[str, float]]
    details: dict[str, list[float]] = field(default_factory=dict)


class Stepped(NamedTuple):
    step: int
    epoch: int
    loss: float
    lr: float
    rows: int
    elapsed: float  # Seconds since this call began to train.
    details: dict[str, float] | None = None  # The gradient's norm, and each group's learning rate.


@dataclass(frozen=True)
class Confusion:
    """A confusion matrix. Of a large matrix it holds only the rows and columns of the classes in `shown`."""

    classes: int
    shown: tuple[int, ...]
    counts: tuple[tuple[int, ...], ...]  # By true class, then by predicted.
    totals: tuple[int, ...]  # The sum of each row, over all classes.


@dataclass(frozen=True)
class Validated:
    step: int
    metrics: dict[str, float]
    confusion: Confusion | None = None


@dataclass(frozen=True)
class Timed:
    """What each stage did in one step, in seconds from the step's start."""

    step: int
    spans: tuple[Span, ...]
    seconds: float  # With the update.


@dataclass(frozen=True)
class Weighed:
    memory: tuple[int, ...]  # The most bytes that each stage held in a step.


@dataclass(frozen=True)
class Offloaded:
    """What a run keeps off its devices, and what that has cost in its latest steps."""

    in_ram: int  # Bytes.
    on_disk: int
    waiting: float  # A share of the time.
    written_per_hour: float  # Bytes.


def advice_on_waiting(share: float) -> str:
    """A step moves the same weights whatever its batch, so a larger batch gives them more time to move."""
    if share < 0.25:
        return ""
    return f"A batch {max(2, round(1 / max(0.01, 1 - share)))} times as large would hide much of the wait."


@dataclass(frozen=True)
class Saved:
    step: int
    path: str


@dataclass(frozen=True)
class Noted:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Ended:
    status: str
    elapsed: float
    error: str = ""
    best: Validated | None = None  # If `best` put back an earlier step's weights, that step's validation.


@dataclass(frozen=True)
class Printed:
    """Output of a run's processes. Each line begins with its rank."""

    text: str


class Use(NamedTuple):
    rank: int
    place: str
    cores: float
    memory: int
    gpu: float | None = None  # The share of the time that the GPU was busy.
    gpu_memory: int | None = None


@dataclass(frozen=True)
class Used:
    ranks: tuple[Use, ...]


Event = Started | Restored | Stepped | Validated | Timed | Weighed | Offloaded | Saved | Noted | Printed | Used | Ended
Emit = Callable[[Event], None]
