"""Makes blocks from any model: the modules that its own forward calls, in the order of their first calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from dlnb.pipeline.common.devices import all_tensors, own_tensors
from dlnb.pipeline.split.blocks import Block, Blocks, call_model


@dataclass
class CalledBlocks(Blocks):
    calls: tuple[str, ...] = ()  # The names of the blocks that a trial saw called, in order and with repeats.

    chained = False

    @classmethod
    def of(cls, model: nn.Module, paths: Sequence[str], calls: Sequence[str] = ()) -> "CalledBlocks":
        """A block for each of `paths`. One that LayerDrop has left out of `calls` follows the one defined before."""
        everything = dict(model.named_modules(remove_duplicate=False))
        modules, wanted = dict[nn.Module, str](), set(paths)
        for path in filter(wanted.__contains__, everything):
            modules.setdefault(everything[path], path)
        order, defined = list(dict.fromkeys(calls)), list(modules.values())
        for before, path in zip(["", *defined], defined, strict=False):
            if path not in order:
                order.insert(order.index(before) + 1 if before else 0, path)
        beside = _loose_tensors(everything, order)
        items = (
            Block(index, path, type(everything[path]).__name__, everything[path], call_model, tuple(beside[path]))
            for index, path in enumerate(order)
        )
        return cls(model, tuple(items), calls=tuple(calls))

    def start_of(self, path: str) -> int | None:
        inside = set(self.model.get_submodule(path).modules())
        found = [block for block in self.items if block.module in inside or path.startswith(f"{block.name}.")]
        if not found:  # It has no weights, so the stage begins at the next block that is defined.
            paths = [name for name, _ in self.model.named_modules(remove_duplicate=False)]
            found = [block for name in paths[paths.index(path) :] for block in self.items if block.name == name]
        return found[0].index if found else None


def _loose_tensors(everything: dict[str, nn.Module], order: list[str]) -> dict[str, list[Tensor]]:
    """Gives each tensor that is in no block, such as a class token, to the first block among its closest relatives."""
    held = {tensor for path in order for tensor in all_tensors(everything[path])}
    found: dict[str, list[Tensor]] = {path: [] for path in order}
    for path, module in everything.items():
        if loose := [tensor for _, tensor in own_tensors(module) if tensor not in held]:
            while path and not any(name.startswith(f"{path}.") for name in order):
                path = path.rpartition(".")[0]
            found[next(name for name in order if not path or name.startswith(f"{path}."))] += loose
            held.update(loose)
    return found
