"""Keeps track of the models that the cell calls, and cuts them into blocks."""

from dataclasses import replace

from torch import nn

from dlnb.pipeline.planning import device_maps
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.partition import partition
from dlnb.pipeline.split.blocks import Block, Blocks
from dlnb.pipeline.split.called_blocks import CalledBlocks
from dlnb.pipeline.split.cut_points import CutPoints


class Models:
    """The user's model, and any other that is called beside it, such as a reference model, a teacher or a VAE."""

    def __init__(self, model: nn.Module) -> None:
        self.roots = [model]
        self.known = set(model.modules())  # Also the wrappers around the roots, as PEFT makes them.
        self.called: dict[nn.Module, None] = {}  # The blocks, in the order of their first calls.
        self.changed = True  # Since the last `cut`, a model has come, or has got other layers or weights.

    def add(self, module: nn.Module) -> bool:
        """Returns whether `module` has weights. Otherwise it is left alone."""
        if next(module.parameters(), None) is None:
            return False
        if self.changed:
            self._update_known()
        if module not in self.known and self.known.isdisjoint(module.modules()):
            self.roots.append(module)
            self.known.update(module.modules())
            self.changed = True
        elif module not in self.known:
            self.known.add(module)
            for child in module.children():
                self.add(child)
        return True

    def note_change(self, module: nn.Module, *_: object) -> None:
        self.changed |= module in self.known

    def cut(self, fixed: PlanOptions, stages: int, largest: float) -> tuple[Blocks, list[int]]:
        """The blocks of all models, and the stage of each. A block has up to `largest` bytes, if it can be cut so."""
        self._update_known()
        items: dict[nn.Module, Block] = {}
        stage_of: list[int] = []
        for root in self.roots:
            is_first = root is self.roots[0]
            blocks = self._blocks_of(root, fixed.starts if is_first else (), stages if is_first else 1, largest)
            balance = device_maps.balance(blocks, fixed) if is_first else None
            balance = balance or partition(list(map(_work, blocks.items)), min(stages, len(blocks)))
            own = (stage for stage, count in enumerate(balance) for _ in range(count))
            stages = len(balance) if is_first else stages
            for block, stage in zip(blocks.items, own, strict=True):
                if block.module not in items:
                    items[block.module] = replace(block, index=len(items))
                    stage_of.append(stage)
        holder = nn.ModuleList(self.roots)
        self.changed = False
        return CalledBlocks(holder, tuple(items.values())), stage_of

    def _blocks_of(self, root: nn.Module, starts: tuple[str, ...], stages: int, largest: float) -> Blocks:
        points = CutPoints(root, starts)

        def is_too_large(path: str) -> bool:
            part = root.get_submodule(path)
            return sum(weight.nbytes for weight in part.parameters()) > largest and any(part.children())

        while (len(points.paths) < stages or any(map(is_too_large, points.paths))) and points.refine():
            pass
        paths = {root.get_submodule(path): path for path in reversed(points.paths)}
        return CalledBlocks.of(root, points.paths or [""], [paths[each] for each in self.called if each in paths])

    def _update_known(self) -> None:
        inside = {part for root in self.roots for part in root.modules() if part is not root}
        self.roots[1:] = [root for root in self.roots[1:] if root not in inside]
        self.known |= inside


def _work(block: Block) -> float:
    """A layer's time is about proportional to its weights. An embedding takes memory, but hardly any time."""
    parts = ((part, weight) for part in block.module.modules() for weight in part.parameters(recurse=False))
    return sum(weight.numel() * (0.25 if isinstance(part, nn.Embedding) else 1) for part, weight in parts)
