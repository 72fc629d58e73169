"""Times one contender's turn: some replayed steps, with the loop's other time added."""

from typing import NamedTuple

from dlnb.profiler.tuning.loading import Loading
from dlnb.profiler.tuning.replay import Replay, Settings


class Turn(NamedTuple):
    steps: int
    loads: bool  # Whether the copy of the loader runs too. Otherwise a step waits `data` seconds for its batches.
    data: float
    rest: float  # A step's seconds outside the model, the loss, the optimizer and the loader.
    with_loss: float  # The loss makes the model's time this many times as long.
    warms_up: bool  # Whether an untimed step comes first. It is slower after a pause, or a change of threads.


class Copies(NamedTuple):
    replay: Replay
    loading: Loading | None

    def seconds(self, turn: Turn, settings: Settings, number: int) -> float:
        """A step's time in turn `number`. The replay has to have these settings already."""
        if turn.warms_up:
            self.replay.warm_up(every_shape=False)
        if self.loading and turn.loads:
            return self.loading.seconds(settings, number * turn.steps, turn.steps, turn.rest, turn.with_loss)
        return self.replay.seconds(number * turn.steps, turn.steps) * turn.with_loss + turn.rest + turn.data
