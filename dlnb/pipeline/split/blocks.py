"""Describes a model as a list of blocks. A block is the smallest part that can be given to a stage."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from dlnb.pipeline import skip
from dlnb.pipeline.common.cross_device import across_devices
from dlnb.pipeline.common.devices import all_tensors
from dlnb.pipeline.common.trees import map_tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.model.hooks import has_hooks
from dlnb.pipeline.plans.plan import ranges

# What one block passes to the next. The first block gets "inputs" and "keywords", and the last gives "output".
Values = dict[str, Any]


@dataclass(frozen=True)
class Block:
    index: int
    name: str  # As in the model's state_dict; "" for the whole model.
    kind: str
    module: nn.Module  # Holds the block's weights.
    call: Callable[[nn.Module, Values], Values]
    beside: tuple[torch.Tensor, ...] = ()  # Weights and buffers of the modules around it, which no block holds.

    @property
    def label(self) -> str:
        return f"layer {self.name} ({self.kind})" if self.name else f"the model ({self.kind})"

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [*all_tensors(self.module), *self.beside]


@dataclass
class Blocks:
    model: nn.Module
    items: tuple[Block, ...]
    why_unsplit: str = ""  # Why the whole model is one block, if it is.

    traced = False
    chained = True  # Each block's `call` takes what the one before returned. Otherwise the model calls the blocks.

    @property
    def are_children(self) -> bool:
        """Whether the blocks are a Sequential's layers, or the model is one block."""
        return self.chained and not self.traced

    def __len__(self) -> int:
        return len(self.items)

    def by_stage(self, balance: tuple[int, ...]) -> list[tuple[Block, ...]]:
        return [self.items[part] for part in ranges(balance)]

    def enter(self, chunks: Sequence[Batch]) -> list[Values]:
        """The first block's values for each chunk. Don't call this while a block is running."""
        return [chunk.arguments for chunk in chunks]

    def start_of(self, path: str) -> int | None:
        """The index of the block in which the module `path` is first called."""
        return [block.name for block in self.items].index(path)


def is_plain_sequential(model: nn.Module) -> bool:
    forward = getattr(model.forward, "__func__", None)
    return forward is nn.Sequential.forward and type(model).__call__ is nn.Module.__call__ and not has_hooks(model)


def children(model: nn.Module) -> Blocks:
    """A block for each child of a Sequential."""
    skips = any(isinstance(module, skip.Skippable) for module in model.modules())
    items = []
    # named_children() would list a layer that is used twice only once.
    for index, (name, layer) in enumerate(model._modules.items()):
        assert layer is not None
        call = _next_layer if index else _first_layer(layer)
        items.append(Block(index, name, type(layer).__name__, layer, partial(_with_skips, call) if skips else call))
    return Blocks(model, tuple(items))


def unsplit(model: nn.Module, why: str = "") -> Blocks:
    """The whole model as one block."""
    return Blocks(model, (Block(0, "", type(model).__name__, model, _first_layer(model)),), why)


def call_model(model: nn.Module, values: Values) -> Values:
    """Calls the model's own forward with a batch's arguments."""
    return _first_layer(model)(model, values)


def call_across_devices(model: nn.Module, values: Values) -> Values:
    with across_devices(model):
        return call_model(model, values)


def protected(values: Values) -> Values:
    """Clones the tensors. An in-place layer would fail on a leaf, spoil a recomputation, or change the user's data."""
    # A traced block clones only the inputs that it writes to.
    return dict(values if "program" in values else map_tensors(torch.clone, values))


def _next_layer(layer: nn.Module, values: Values) -> Values:
    return {"output": layer(values["output"])}


def _with_skips(call: Callable[[nn.Module, Values], Values], layer: nn.Module, values: Values) -> Values:
    with skip.carrying(dict(values.get("skips", {}))) as skips:
        return call(layer, values) | {"skips": skips}


def _first_layer(module: nn.Module) -> Callable[[nn.Module, Values], Values]:
    """The call of a layer that gets the batch. Several inputs are passed as one tuple if it takes one argument."""
    try:
        arguments = inspect.signature(module.forward).parameters
    except ValueError:  # A scripted module has no signature.
        arguments = {}  # type: ignore[assignment]
    kinds = [argument.kind for argument in arguments.values()]
    takes_one = len(kinds) == 1 and kinds[0] is not inspect.Parameter.VAR_POSITIONAL
    # A language model's cache of keys and values is for generating. In training it only takes memory.
    config = getattr(module, "config", None)
    caches = any(getattr(each, "use_cache", None) is True for each in (config, getattr(config, "text_config", None)))
    takes_flag = "use_cache" in arguments or inspect.Parameter.VAR_KEYWORD in kinds
    extra = {"use_cache": False} if caches and takes_flag else {}

    def call(layer: nn.Module, values: Values) -> Values:
        inputs = (values["inputs"],) if takes_one and len(values["inputs"]) > 1 else values["inputs"]
        return {"output": layer(*inputs, **extra | values["keywords"])}

    return call
