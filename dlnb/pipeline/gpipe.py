"""`GPipe`: a pipeline as an nn.Module, for the user's own training loop and `backward()`."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from dlnb.core.checks import whole
from dlnb.core.errors import BadType, BadValue, TooFew, one_of
from dlnb.pipeline import skip
from dlnb.pipeline.common import devices as known_devices
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.common.trees import detach, map_tensors, tensors, to_device, with_tensors
from dlnb.pipeline.data.batch import join
from dlnb.pipeline.model.batchnorm import Statistics
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.model.hooks import runs_only_torch_code
from dlnb.pipeline.plans.plan import RECOMPUTE, ranges, recomputes
from dlnb.pipeline.rng import generators
from dlnb.pipeline.rng.per_chunk import ChunkRng, RngMode, cudnn_dropout_weights, is_random
from dlnb.pipeline.runtime.stage import Stage, StageContext
from dlnb.pipeline.runtime.stage_threads import StageThreads
from dlnb.pipeline.runtime.tied_weights import with_stand_ins
from dlnb.pipeline.split.blocks import Values, children

_HERE = threading.local()
_CANNOT_MOVE = "A GPipe's stages stay on their devices. To move them, make it again with other `devices`."


def is_checkpointing() -> bool:
    """Whether this is a first forward pass of a GPipe, whose activations are not kept."""
    return getattr(_HERE, "phase", None) == "checkpointing"


def is_recomputing() -> bool:
    """Whether this forward pass of a GPipe repeats an earlier one, for the backward pass."""
    return getattr(_HERE, "phase", None) == "recomputing"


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

    _exclusive: frozenset[int] = frozenset()  # The partitions in which a layer draws inside its own checkpointing.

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
        known_devices.Placement([self], None).place(zip(self.partitions, self.devices, strict=True))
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
        threads, statistics = StageThreads(self.devices), Statistics(self)
        modes = [RngMode.NONE if _is_deterministic(partition) else RngMode.PRIVATE for partition in self.partitions]
        seed = generators.derive_seed(int(torch.randint(2**62, (), device="cpu"))) if RngMode.PRIVATE in modes else 0
        try:
            while True:  # Runs again, once, if a layer turns out to draw inside its own checkpointing.
                rng = self._rng(seed, modes)
                buffers = Buffers(self.modules() if RngMode.PRIVATE in rng.rng_modes else ())
                with statistics.deferred() if self._deferred else nullcontext():
                    outputs = self._run(self._stages(rng, statistics, threads), threads, inputs)
                if not rng.upgrades:
                    return join(outputs)
                self._exclusive |= {index for index, mode in enumerate(rng.rng_modes) if mode is RngMode.EXCLUSIVE}
                buffers.restore()
                del outputs
        finally:
            threads.close()

    def _rng(self, seed: int, modes: list[RngMode]) -> ChunkRng:
        rng = ChunkRng(seed, modes)
        for index, (partition, device) in enumerate(zip(self.partitions, self.devices, strict=True)):
            if index in self._exclusive or (device.type == "cuda" and cudnn_dropout_weights(partition)):
                rng.rng_modes[index] = RngMode.EXCLUSIVE
        return rng

    def _stages(self, rng: ChunkRng, statistics: Statistics, threads: StageThreads) -> list[Stage]:
        partitions = []
        for partition, device in zip(self.partitions, self.devices, strict=True):
            # A weight that is tied to an earlier stage is copied here, and its gradient flows back through the copy.
            copies = {t: t.to(device) for t in (*partition.parameters(), *partition.buffers()) if t.device != device}
            partitions.append(with_stand_ins(partition, copies) if copies else partition)
        blocks, kind = children(nn.Sequential(*partitions)).items, self.devices[0].type
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        context = StageContext(rng, precision, statistics, frozenset(), threads.check)
        return [Stage([block], device, context, 0) for block, device in zip(blocks, self.devices, strict=True)]

    def _run(self, stages: Sequence[Stage], threads: StageThreads, inputs: list[Values]) -> list[Any]:
        outputs: list[Any] = []
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

        def work(index: int) -> None:
            stage = stages[index]
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                for chunk, first in enumerate(inputs):
                    values = to_device(threads.receive(index, chunk) if index else first, stage.device)
                    with located(f"in stage {index + 1} of {len(stages)}"):
                        if grad and self.training and recomputes(self.checkpoint, chunk, len(inputs)):
                            values = _checkpointed(stage, chunk, values)
                        else:
                            values = stage.run(chunk, values)
                    if index + 1 < len(stages):
                        threads.send(index + 1, chunk, values)
                    else:
                        outputs.append(values["output"])

        threads.run(work)
        return outputs


def _is_deterministic(layer: nn.Module) -> bool:
    return runs_only_torch_code(layer) and not any(map(is_random, layer.modules()))


@contextmanager
def _phase(name: str) -> Iterator[None]:
    outer, _HERE.phase = getattr(_HERE, "phase", None), name
    try:
        yield
    finally:
        _HERE.phase = outer


def _checkpointed(stage: Stage, chunk: int, values: Values) -> Values:
    given, made = tensors(values), list[Values]()
    structure = map_tensors(lambda _: torch.empty(0), values)

    def run(flat: Iterable[Tensor]) -> Values:
        return stage.run(chunk, with_tensors(structure, flat))

    modules = [part for block in stage.blocks for part in block.module.modules()]
    trains = any(weight.requires_grad for block in stage.blocks for weight in block.module.parameters())
    # If no input requires a gradient, only this dummy input makes autograd call `backward` for the weights.
    results = _Recomputed.apply(run, Buffers(modules), made, torch.empty(0, requires_grad=trains), *given)
    return with_tensors(made.pop(), results)  # type: ignore[no-any-return]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, buffers: Buffers, made: list[Values], _: Tensor, *given: Tensor) -> Any:
        ctx.run, ctx.buffers = run, buffers
        ctx.save_for_backward(*given)
        ctx.set_materialize_grads(False)
        # With gradients on, so that layers take the same path as in the recomputation. The graph is dropped at once.
        with torch.enable_grad(), _phase("checkpointing"):
            made.append(map_tensors(Tensor.detach, run(map(detach, given))))
        return tuple(tensors(made[0]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        given = list(map(detach, ctx.saved_tensors))
        with torch.enable_grad(), _phase("recomputing"), ctx.buffers.replayed():
            outputs = tensors(ctx.run(given))
        pairs = [(o, g) for o, g in zip(outputs, gradients, strict=True) if g is not None and o.requires_grad]
        if pairs:
            # The graph may begin at the copy of a shared weight, which the other chunks need too.
            torch.autograd.backward([o for o, _ in pairs], [g for _, g in pairs], retain_graph=True)
        return None, None, None, None, *(tensor.grad for tensor in given)
