"""`GPipe`: a pipeline as an nn.Module, for the user's own training loop and `backward()`."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from dlnb.core.checks import whole
from dlnb.core.errors import BadType, BadValue, TooFew, one_of
from dlnb.pipeline import skip
from dlnb.pipeline.common import devices as known_devices
from dlnb.pipeline.common.autograd_graphs import nodes
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS, number_of, set_number
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.data.batch import join
from dlnb.pipeline.model.batchnorm import Statistics
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.model.hooks import runs_only_torch_code
from dlnb.pipeline.plans.plan import RECOMPUTE, Plan, ranges
from dlnb.pipeline.rng import per_thread
from dlnb.pipeline.rng.chunk_generators import Seeds
from dlnb.pipeline.rng.per_chunk import is_random
from dlnb.pipeline.runtime import pipeline, recompute
from dlnb.pipeline.runtime.batch_pass import Pass
from dlnb.pipeline.runtime.chunk_threads import ChunkThreads
from dlnb.pipeline.runtime.layout import Layout, Needs, RunAgain
from dlnb.pipeline.runtime.timeline import Timeline
from dlnb.pipeline.split.blocks import children

_PER_CHUNK = 1 << 40  # Numbers of autograd nodes.
_CANNOT_MOVE = "A GPipe's stages stay on their devices. To move them, make it again with other `devices`."


def is_checkpointing() -> bool:
    """Whether this is a first forward pass, whose activations are not kept."""
    return recompute.phase() == "checkpointing"


def is_recomputing() -> bool:
    """Whether this forward pass repeats an earlier one, for the backward pass."""
    return recompute.phase() == "recomputing"


class GPipe(nn.Module):
    """Runs a Sequential as a pipeline, with the interface of torchgpipe 0.0.7.

    Args:
        module: The nn.Sequential. Its layers are moved to their devices.
        balance: The number of layers in each stage.
        devices: One for each stage. By default the GPUs, or the CPU if there is none.
        chunks: The number of micro-batches that each batch is cut into.
        checkpoint: "always", "except_last" or "never": which chunks are recomputed in the backward pass.
        deferred_batch_norm: Update BatchNorm's running statistics once, from the whole batch.
    """

    _kept: tuple[tuple[int, str], ...] = ()  # The partitions that can't be recomputed, with the reason.

    def __init__(
        self,
        module: nn.Sequential,
        balance: Iterable[int] | None = None,
        *,
        devices: Iterable[torch.device | int | str] | None = None,
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        BLOCK_CALLS.require()
        if balance is None:
            raise BadValue("`balance` is required. dlnb.pipeline.balance.balance_by_time can find one.")
        self.chunks = whole("chunks", int(chunks))
        self.checkpoint = one_of("checkpoint", str(checkpoint), RECOMPUTE)
        if not isinstance(module, nn.Sequential):
            raise BadType(
                f"`module` must be an nn.Sequential; got a {type(module).__name__}. dlnb.fit takes any model."
            )
        skip.verify_skippables(module)
        self.balance = [whole("balance", count) for count in balance]
        if sum(self.balance) != len(module):
            raise BadValue(f"`balance` adds up to {sum(self.balance)}, and the module has {len(module)} layers.")
        if devices is None:
            devices = known_devices.available() if torch.cuda.device_count() else ["cpu"] * len(self.balance)
        given = list(devices)[: len(self.balance)]
        if len(given) < len(self.balance):
            raise TooFew(f"There are {len(self.balance)} stages and only {len(given)} `devices`. Give one for each.")
        self.devices = list(known_devices.resolve(given)) if given else []
        layers: list[Any] = list(module._modules.items())
        partitions = [nn.Sequential(OrderedDict(layers[part])) for part in ranges(tuple(self.balance))]
        self.partitions = nn.ModuleList(partitions)
        known_devices.Placement([self], None).place(
            zip(map(known_devices.all_tensors, partitions), self.devices, strict=True)
        )
        self._deferred = deferred_batch_norm

    def __len__(self) -> int:
        return sum(self.balance)

    def __iter__(self) -> Iterator[nn.Module]:
        return (layer for partition in self.partitions for layer in partition._modules.values() if layer is not None)

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def cuda(self, device: Any = None) -> Self:
        raise BadType(_CANNOT_MOVE)

    def cpu(self) -> Self:
        raise BadType(_CANNOT_MOVE)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Changes the dtype. A change of device is refused."""
        if kwargs.keys() & {"device", "tensor"} or (args and not isinstance(args[0], torch.dtype)):
            raise BadType(_CANNOT_MOVE)
        return super().to(*args, **kwargs)

    def forward(self, input: Any) -> Any:
        parts = (input,) if isinstance(input, Tensor) else input
        if not isinstance(parts, tuple) or not all(isinstance(part, Tensor) for part in parts):
            raise BadType(f"A GPipe takes a Tensor or a tuple of Tensors; got a {type(input).__name__}.")
        if not self.balance:
            return input
        pieces = zip(*(part.chunk(self.chunks) for part in parts), strict=True)
        inputs = [{"inputs": (piece[0] if isinstance(input, Tensor) else piece,), "keywords": {}} for piece in pieces]
        upstream, outputs = [part.grad_fn for part in tensors(inputs)], None
        while outputs is None:
            outputs = self._run(inputs)
        # Autograd runs the nodes with the highest numbers first, and each thread has numbered its own. With the chunks
        # in order, the backward pass recomputes one at a time on each device, and the devices overlap.
        for number, output in enumerate(outputs if len(outputs) > 1 else ()):
            for node in nodes((tensor.grad_fn for tensor in tensors(output)), upstream):
                if not hasattr(node, "variable"):
                    set_number(node, number_of(node) % _PER_CHUNK + number * _PER_CHUNK)
        return join(outputs)

    def _run(self, inputs: list[Any]) -> list[Any] | None:
        """None if a partition has turned out not to be recomputable. It keeps its activations from then on."""
        shared, trains = self._pass(len(inputs)), torch.is_grad_enabled() and self.training
        buffers = Buffers(self.modules() if trains and self.checkpoint != "never" else ())
        try:
            deferred = shared.statistics.deferred() if shared.statistics else nullcontext()
            with closing(shared.threads), per_thread.routing(everywhere=False), deferred:
                return pipeline.forward(shared, inputs, lambda _, output: output, trains)
        except RunAgain:
            buffers.restore()
            self._kept = tuple(shared.needs.kept.items())
            return None

    def _pass(self, chunks: int) -> Pass:
        stages, kind = len(self.partitions), self.devices[0].type
        ones, names = (1,) * stages, tuple(map(str, self.devices))
        plan = Plan(ones, names, chunks, "gpipe", self.checkpoint, stages, segments=((1,),) * stages)
        layout = Layout(children(nn.Sequential(*self.partitions)), plan)
        # The backward pass can't run again, so a partition gets at once whatever it may need.
        own_code = {index for index, partition in enumerate(self.partitions) if not runs_only_torch_code(partition)}
        borrowing = {
            index
            for index, (partition, device) in enumerate(zip(self.partitions, self.devices, strict=True))
            if any(tensor.device != device for tensor in known_devices.all_tensors(partition))
        }
        is_seeded = own_code or any(map(is_random, self.modules()))
        seeds = Seeds(int(torch.randint(2**62, (), device="cpu")) if is_seeded else 0, 0, set(range(stages)))
        return Pass(
            layout,
            Needs(careful=False, kept=dict(self._kept), mix_devices=borrowing),
            seeds,
            ChunkThreads(),
            Timeline(self.devices, enabled=False),
            when="",
            precision=torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
            statistics=Statistics(self) if self._deferred else None,
            users_backward=True,
        )
