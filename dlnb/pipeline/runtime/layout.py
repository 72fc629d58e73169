"""Says for each block where it runs and whether it is recomputed, and records what blocks turn out to need."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.model.hooks import has_hooks
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.plans.plan import Plan, ranges
from dlnb.pipeline.rng.per_chunk import cudnn_dropout_weights
from dlnb.pipeline.split.blocks import Block, Blocks

BETWEEN = -1  # In place of a block's index: the model's own code between its blocks.


class RunAgain(Exception):
    """The pass has shown that a block needs something that it didn't get. The next pass will give it that."""


@dataclass
class Needs:
    """What trials and steps have found out about the blocks, which are given by their indices."""

    # A careful pass assumes that every block needs everything, and notes which really do. That costs some time.
    careful: bool = True
    kept: dict[int, str] = field(default_factory=dict)  # Blocks that can't be recomputed, with the reason.
    stateful: set[int] = field(default_factory=set)  # Their attributes or buffers change between their two runs.
    mix_devices: set[int] = field(default_factory=set)  # They use tensors of other devices beside their arguments.
    streams: set[int] = field(default_factory=set)  # See `chunk_generators`.
    inner_gradients: bool = False  # The model calls autograd.grad, so a tied weight's copy must stay in the graph.
    surprises: int = 0  # How often a pass that was not careful has had to run again.
    all_logits: bool = False  # The model fails if its logits are lazy.
    one_at_a_time: str = ""  # Why chunks can't be in the model at once, if they can't.


class Layout:
    def __init__(self, blocks: Blocks, plan: Plan) -> None:
        self.blocks, self.plan = blocks, plan
        self.devices = [torch.device(name) for name in plan.devices]
        self.stage_of = [stage for stage, count in enumerate(plan.balance) for _ in range(count)]
        self.off_cpu, self.several_devices = set(self.devices) != {CPU}, len(set(self.devices)) > 1
        self.segment_of: dict[int, int] = {}  # For each block that may be recomputed, the first block of its segment.
        for part, sizes in zip(ranges(plan.balance), plan.segments, strict=False):
            for segment in ranges(sizes):
                indices = range(part.start + segment.start, part.start + segment.stop)
                self.segment_of |= dict.fromkeys(indices, indices[0])
        rnn_weights = cudnn_dropout_weights(blocks.model) if self.off_cpu else set()
        on_gpus = (block for block in blocks.items if rnn_weights and self.device_of(block).type == "cuda")
        self.in_cudnn = {block.index for block in on_gpus if rnn_weights.intersection(block.tensors)}

    @classmethod
    def of(cls, blocks: Blocks, plan: Plan) -> "Layout":
        """Under breadth-first, the chunks take turns at every block, so each block becomes a stage."""
        if plan.schedule != schedule.BREADTH_FIRST:
            return cls(blocks, plan)
        segments = tuple((1,) * (index < sum(plan.segments[0])) for index in range(len(blocks)))
        return cls(
            blocks, replace(plan, balance=(1,) * len(blocks), devices=plan.devices * len(blocks), segments=segments)
        )

    @classmethod
    def for_trial(
        cls, blocks: Blocks, recompute: bool, interleave: bool, offloaded: dict[Tensor, torch.device]
    ) -> "Layout":
        """Each block is a stage of its own. It runs where its weights are, or where they are `offloaded` from."""
        devices = [next((offloaded.get(each, each.device) for each in block.tensors), None) for block in blocks.items]
        device, names = next(filter(None, devices), CPU), []
        for own in devices:
            names.append(str(device := own or device))
        ones, order = (1,) * len(blocks), schedule.BREADTH_FIRST if interleave else "1f1b"
        plan = Plan(ones, tuple(names), 1, order, "always" if recompute else "never", 1, segments=((1,),) * len(blocks))
        return cls(blocks, plan)

    def device_of(self, block: Block) -> torch.device:
        return self.devices[self.stage_of[block.index]]


def with_own_code(module: nn.Module) -> list[nn.Module]:
    """The parts of `module` whose attributes a call might change. torch's own layers change none."""
    parts = module.modules()
    return [part for part in parts if not type(part).__module__.startswith("torch.nn.") or has_hooks(part)]
