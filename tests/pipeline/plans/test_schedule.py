import collections
import itertools
import threading
import weakref
from collections import defaultdict
from queue import SimpleQueue

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dlnb
from dlnb.pipeline.distributed.rank.p2p_order import to_actions
from dlnb.pipeline.plans import schedule
from tests.support.plain import Apply, batches, fit, mlp


@st.composite
def shapes(draw):
    name, stages = draw(st.sampled_from(schedule.NAMES)), draw(st.integers(1, 64))
    return name, stages, draw(st.integers(1, 256)), draw(st.integers(1, stages)) if name == "interleaved" else stages


def ticks(lanes, stages):
    """How long the schedule takes if every task takes one tick. Fails on a deadlock."""
    waiting, done, tick = [collections.deque(lane) for lane in lanes], set(), 0

    def needs(action, stage, chunk):
        if action == "forward":
            return [(action, stage - 1, chunk)] if stage else []
        if action == "weights":
            return [("backward", stage, chunk)]
        return [("forward", stage, chunk), *([(action, stage + 1, chunk)] if stage + 1 < stages else [])]

    while any(waiting):
        ready = [lane.popleft() for lane in waiting if lane and done.issuperset(needs(*lane[0]))]
        assert ready
        done.update(ready)
        tick += 1
    return tick


@settings(max_examples=150)
@given(shapes())
@example(("gpipe", 64, 256, 64))
@example(("1f1b", 64, 256, 64))
@example(("zero-bubble", 64, 256, 64))
@example(("interleaved", 64, 256, 32))
@example(("interleaved", 63, 255, 31))
@example(("interleaved", 64, 1, 5))
def test_a_schedule_is_complete_cannot_deadlock_and_idles_as_its_theory_says(shape):
    name, stages, chunks, count = shape
    lanes, actions = schedule.build(*shape), ["backward", "forward", *["weights"] * (name == "zero-bubble")]
    assert sorted(itertools.chain(*lanes)) == list(itertools.product(actions, range(stages), range(chunks)))
    assert all(task.stage % count == number for number, lane in enumerate(lanes) for task in lane)
    assert all(sorted(lane, key=lambda task: task[:2]) == sorted(lane) for lane in lanes)  # Chunks keep their order.
    length = ticks(lanes, stages)
    assert ticks(schedule.forward_only(lanes), stages) < length
    if name == "zero-bubble" and chunks >= stages:
        assert length == 3 * chunks + stages - 1
    elif name != "zero-bubble" and (count == stages or stages % count == chunks % count == 0):
        assert length == 2 * (chunks * stages // count + count - 1)


@pytest.mark.parametrize(("name", "held"), [("gpipe", [8] * 4), ("1f1b", [4, 3, 2, 1]), ("zero-bubble", [4] * 4)])
def test_how_many_chunks_a_schedule_holds(name, held):
    assert list(schedule.held(schedule.build(name, 4, 8, 4)).values()) == held


def in_training(action):
    """A layer that calls `action(number of the call, input)`, but not in the trials before the run."""
    before, calls = dlnb.last_run(), SimpleQueue()  # A layer with a plain counter would not be recomputed.
    return Apply(lambda x: x if dlnb.last_run() is before else (action(calls.qsize(), x), calls.put(None), x)[2])


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "zero-bubble"])
def test_three_stages_work_at_the_same_time(name):
    barrier, met = threading.Barrier(3, timeout=30), []

    def meet_at(chunk):
        return in_training(lambda call, _: call == chunk and met.append(barrier.wait()))

    fit(mlp(meet_at(2), meet_at(1), meet_at(0)), batches(8), balance=[3, 1, 4], chunks=4, schedule=name)
    assert sorted(met) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "recompute", "passes", "most"),
    [("gpipe", "never", 6, 6), ("1f1b", "never", 6, 2), ("gpipe", "always", 12, 1), ("gpipe", "except_last", 11, 2)],
)
def test_how_many_chunks_activations_the_first_stage_holds(name, recompute, passes, most):
    alive, counts = SimpleQueue(), SimpleQueue()  # What a recomputation adds to a list is taken back.

    def count(_, activation):
        alive.put(None)
        weakref.finalize(activation.untyped_storage(), alive.get)
        counts.put(alive.qsize())

    fit(mlp(in_training(count)), batches(12), balance=[5, 1], chunks=6, schedule=name, recompute=recompute)
    seen = [counts.get() for _ in range(counts.qsize())]
    assert (len(seen), max(seen)) == (passes, most)


@given(
    st.sampled_from(["gpipe", "1f1b", "interleaved", "zero-bubble"]), st.integers(2, 4), st.integers(1, 9), st.data()
)
def test_under_nccl_no_rank_waits_for_ever(name, lanes, chunks, data):
    """NCCL pairs messages by their order alone, and each waits for its match. All peers may share a queue."""
    stages = data.draw(st.integers(lanes, 3 * lanes)) if name == "interleaved" else lanes
    tasks = schedule.build(name, stages, chunks, lanes)
    for whole in (tasks, schedule.forward_only(tasks)):
        queues = defaultdict(list)
        for lane, actions in to_actions(whole, True).items():
            for stage, kind, chunk, *_ in actions:
                if kind.name[:4] in ("SEND", "RECV"):
                    peer = stage + (1 if kind.name in ("SEND_F", "RECV_B") else -1)
                    queues[lane].append((kind.name[-1], min(stage, peer), chunk))
        assert sum(map(len, queues.values())) >= 2 * (stages - 1) * chunks
        while heads := [queue[0] for queue in queues.values() if queue]:
            matched = [queue for queue in queues.values() if queue and heads.count(queue[0]) == 2]
            assert matched, heads
            for queue in matched:
                del queue[0]
