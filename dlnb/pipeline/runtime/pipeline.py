"""Runs a batch's chunks through the user's own model in this process, in the order of the plan's schedule."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.core.patches import Patches
from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common.autograd_graphs import Gradients
from dlnb.pipeline.common.compare_tensors import close
from dlnb.pipeline.common.devices import threads_each
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS, RANDOM_OPS, intercept
from dlnb.pipeline.memory.guard import MemoryGuard
from dlnb.pipeline.offload.streaming import WeightWatch
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.plans.schedule import Schedule, Task
from dlnb.pipeline.runtime import chunk as chunks
from dlnb.pipeline.runtime import late_weight_gradients
from dlnb.pipeline.runtime.batch_pass import Pass
from dlnb.pipeline.runtime.chunk import Chunk
from dlnb.pipeline.runtime.layout import RunAgain
from dlnb.pipeline.runtime.recompute import Unrepeatable
from dlnb.pipeline.split.blocks import Block, Values

WITH_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
Start = Callable[[], tuple[Sequence[Tensor], Gradients]]  # Gives the roots of a backward pass, and their gradients.


def forward(shared: Pass, inputs: list[Values], finish: Callable[[Chunk, Any], Any], trains: bool = False) -> list[Any]:
    """Runs every chunk forward, and returns what `finish(chunk, output)` makes of each, in the order of the chunks."""
    results, plan = [], shared.layout.plan

    def work(number: int) -> None:
        chunk = Chunk(shared, number, len(inputs), trains)
        results.append(finish(chunk, chunk.forward(inputs[number])))
        chunk.leave()

    with _in_control(shared, backward=False):
        if _overlap(shared, inputs):
            tasks = schedule.forward_only(schedule.build(plan.schedule, plan.stages, len(inputs), plan.lanes))
            is_breadth_first = plan.schedule == schedule.BREADTH_FIRST
            _in_threads(shared, tasks, work, len(inputs), len(inputs) if is_breadth_first else plan.lanes + 1)
        else:
            shared.threads.run_here(partial(_each, work, range(len(inputs))))
    return results


def train(shared: Pass, inputs: list[Values], after_forward: Callable[[Chunk, Any], Start]) -> None:
    """Adds the chunks' gradients to the weights. `after_forward(chunk, output)` says how a backward pass will start."""
    plan, overlap = shared.layout.plan, _overlap(shared, inputs)
    splits_backward = overlap and plan.schedule == "zero-bubble" and not shared.stream

    def begin(number: int) -> Callable[[], None]:
        chunk = Chunk(shared, number, len(inputs), trains=True)
        return partial(chunk.backward, after_forward(chunk, chunk.forward(inputs[number])))

    def all_forward_first() -> None:
        waiting = list(map(begin, range(len(inputs))))
        while waiting:
            waiting.pop(0)()

    def work(number: int) -> None:
        begin(number)()

    with torch.enable_grad(), _in_control(shared, backward=True, splits_backward=splits_backward):
        if overlap:
            tasks = schedule.build(plan.schedule, plan.stages, len(inputs), plan.lanes)
            _in_threads(shared, tasks, work, len(inputs), schedule.held(tasks)[0])
        elif plan.schedule == "gpipe":
            shared.threads.run_here(all_forward_first)
        else:
            shared.threads.run_here(partial(_each, work, range(len(inputs))))
        for block, first, second in shared.comparisons:
            if not close(first, second, shared.precision or torch.float64, slack=10):
                raise Unrepeatable(block, "gives another result when it is run again")
        for sums in shared.late_sums:
            late_weight_gradients.add_gradients(sums)
        shared.tied.add_gradients()


def _each(work: Callable[[int], None], numbers: range) -> None:
    for number in numbers:
        work(number)


def _overlap(shared: Pass, inputs: list[Values]) -> bool:
    """Whether several chunks are in the model at once."""
    plan = shared.layout.plan
    at_once = plan.lanes > 1 or plan.schedule == schedule.BREADTH_FIRST
    return at_once and shared.overlaps and len(inputs) > 1 and not (shared.needs.one_at_a_time or RANDOM_OPS.problem)


def _in_threads(shared: Pass, tasks: Schedule, work: Callable[[int], None], count: int, in_flight: int) -> None:
    """Chunks end in their order, so a thread can take every `in_flight`-th of them."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def some_chunks(first: int) -> None:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            _each(work, range(first, count, in_flight))

    def weight_gradients(own: list[Task]) -> None:
        for task in own:
            shared.threads.take(task)
            began, waiting = shared.timeline.now(task.stage), shared.postponed.pop(task, [])
            with torch.no_grad():
                while waiting:
                    waiting.pop(0)(shared.late_sums[task.stage])
            shared.timeline.add(task.stage, task.action, task.chunk, began)
            shared.threads.finish(task)

    jobs = [partial(some_chunks, first) for first in range(min(count, in_flight))]
    late = ([task for task in lane if task.action == "weights"] for lane in tasks)
    jobs += [partial(weight_gradients, own) for own in late if own]
    devices = shared.layout.devices
    shared.threads.run(jobs, tasks, devices, threads_each(devices[: len(tasks)]))


@contextmanager
def _in_control(shared: Pass, backward: bool, splits_backward: bool = False) -> Iterator[None]:
    """Inside, a chunk's thread gets control at each block. Raises RunAgain if the pass has found a new need."""
    layout, needs, blocks = shared.layout, shared.needs, shared.layout.blocks
    on_gpu = any(device.type == "cuda" for device in layout.devices)
    try:
        with Patches() as patches, torch.cuda.device(torch.cuda.current_device() if on_gpu else -1):
            for layer in late_weight_gradients.layers(blocks.model) if splits_backward else ():
                intercept(patches, layer, partial(_call_late, layer))
            for layer in blocks.model.modules() if (shared.guard or shared.stream) and not BLOCK_CALLS.problem else ():
                if isinstance(layer, WITH_FAST_PATHS) and not layer.training:
                    intercept(patches, layer, partial(call_fast_path, layer))
            if shared.stream:
                patches.enter_context(shared.stream.running(backward))
            for block in () if blocks.chained else blocks.items:
                intercept(patches, block.module, partial(_call_block, blocks.items, block))
            yield
    except Unrepeatable as error:
        if error.block.index in needs.kept:
            raise
        if (
            needs.careful or shared.users_backward
        ):  # Blocks of one class tend to fail alike, and each failure costs a pass.
            alike = [each for each in blocks.items if type(each.module) is type(error.block.module)]
            needs.kept |= {each.index: error.reason for each in (alike if not blocks.chained else [error.block])}
        needs.careful, needs.surprises = True, needs.surprises + (not needs.careful)
        raise RunAgain from None
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, RunAgain) or shared.users_backward:
            raise
        if isinstance(error, RuntimeError) and layout.off_cpu and not needs.careful:
            needs.careful = True  # A block may have begun to use a tensor of another device.
        elif isinstance(error, RuntimeError | TypeError | AttributeError) and shared.has_lazy_logits:
            needs.all_logits = True
        else:
            raise
        raise RunAgain from None
    if shared.seeds.outdated and torch.is_grad_enabled():  # Otherwise no backward pass has to repeat the numbers.
        raise RunAgain


def _call_block(items: tuple[Block, ...], block: Block, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    chunk = chunks.current()
    return chunk.call(block, call, args, kwargs) if chunk and chunk.runs(items) else call(*args, **kwargs)


def call_fast_path(layer: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """In eval mode torch's transformer layers have fused kernels, with other results at padded positions.

    They don't use those under a function mode, so dlnb's modes do their part beforehand and step aside.
    """
    if not isinstance(mode := BLOCK_CALLS.function_mode(), MemoryGuard | WeightWatch):
        return call(*args, **kwargs)
    mode.before_fast_path(layer, next(iter((*args, *kwargs.values()))))
    with BLOCK_CALLS.without_function_mode():
        return call(*args, **kwargs)


def _call_late(layer: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    chunk = chunks.current()
    if chunk and len(args) == 1 and not kwargs:
        return late_weight_gradients.call(layer, call, args[0], chunk.postpone)
    return call(*args, **kwargs)
