"""The order of work in one step, as data. Three stages and four chunks, with time to the right:

    gpipe         stage 1   F1 F2 F3 F4 .. .. .. .. B1 B2 B3 B4
                  stage 2   .. F1 F2 F3 F4 .. .. B1 B2 B3 B4 ..
                  stage 3   .. .. F1 F2 F3 F4 B1 B2 B3 B4 .. ..

    1f1b          stage 1   F1 F2 F3 .. .. B1 F4 B2 .. B3 .. B4
                  stage 2   .. F1 F2 .. B1 F3 B2 F4 B3 .. B4 ..
                  stage 3   .. .. F1 B1 F2 B2 F3 B3 F4 B4 .. ..

    zero-bubble   stage 1   F1 F2 F3 .. .. B1 W1 F4 B2 W2 B3 W3 B4 W4
                  stage 2   .. F1 F2 .. B1 F3 B2 W1 F4 B3 W2 B4 W3 W4
                  stage 3   .. .. F1 B1 F2 B2 F3 B3 W1 F4 B4 W2 W3 W4

F is a chunk's forward pass and B its backward pass. gpipe and 1f1b idle for the same time, but 1f1b holds fewer chunks
at once. zero-bubble computes the inputs' gradients first (B), and fills the gaps with the weights' gradients (W).

A *lane* is the thread or process that runs a stage. interleaved gives each lane several shorter stages, round-robin,
so that the pipeline fills sooner.

`BREADTH_FIRST` has one lane, and takes all chunks through one stage before the next.

Every stage takes its chunks in order, so gradients add up in the same order under any schedule.
"""

from collections import Counter
from functools import lru_cache
from typing import Literal, NamedTuple

NAMES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
BREADTH_FIRST = "breadth-first"


class Task(NamedTuple):
    # No schedule lists "recompute": a backward task recomputes when it has to.
    action: Literal["forward", "backward", "weights", "recompute"]
    stage: int
    chunk: int


Schedule = tuple[tuple[Task, ...], ...]  # For each lane, its tasks in order.


@lru_cache(maxsize=64)
def build(name: str, stages: int, chunks: int, lanes: int) -> Schedule:
    """Stage s runs in lane s % lanes. Only interleaved has fewer lanes than stages."""
    if name == BREADTH_FIRST:
        forward = [Task("forward", stage, chunk) for stage in range(stages) for chunk in range(chunks)]
        return ((*forward, *(Task("backward", stages - 1 - stage, chunk) for _, stage, chunk in forward)),)
    if lanes < stages:
        return tuple(_interleaved(lane, stages, chunks, lanes) for lane in range(lanes))

    def lane(stage: int) -> tuple[Task, ...]:
        ahead = chunks if name == "gpipe" else min(chunks, stages - stage)
        tasks = [Task("forward", stage, chunk) for chunk in range(ahead)]
        for turn in range(chunks + stage):
            tasks.append(Task("backward", stage, turn))
            if name == "zero-bubble":
                tasks.append(Task("weights", stage, turn - stage))
            tasks.append(Task("forward", stage, turn + ahead))
        return tuple(task for task in tasks if 0 <= task.chunk < chunks)

    return tuple(map(lane, range(stages)))


def forward_only(schedule: Schedule) -> Schedule:
    return tuple(tuple(task for task in lane if task.action == "forward") for lane in schedule)


def held(schedule: Schedule) -> dict[int, int]:
    """For each stage, the most chunks that it has in flight at once: past their forward pass, and not finished."""
    last = "weights" if any(task.action == "weights" for task in schedule[0]) else "backward"
    now, most = Counter[int](), dict[int, int]()
    for task in (task for lane in schedule for task in lane):
        now[task.stage] += (task.action == "forward") - (task.action == last)
        most[task.stage] = max(most.get(task.stage, 0), now[task.stage])
    return most


def _interleaved(lane: int, stages: int, chunks: int, lanes: int) -> tuple[Task, ...]:
    """Builds the order with stages and chunks rounded up to multiples of `lanes`. Dropping the extra adds no wait."""
    own = range(lane, -(-stages // lanes) * lanes, lanes)
    groups = [range(first, first + lanes) for first in range(0, chunks, lanes)]
    forward = [Task("forward", stage, chunk) for group in groups for stage in own for chunk in group]
    backward = [Task("backward", stage, chunk) for group in groups for stage in reversed(own) for chunk in group]
    ahead = 2 * (lanes - lane - 1) + (len(own) - 1) * lanes + 1
    tasks = forward[:ahead]
    for number, task in enumerate(backward):
        tasks += [task, *forward[ahead + number : ahead + number + 1]]
    return tuple(task for task in tasks if task.stage < stages and task.chunk < chunks)
