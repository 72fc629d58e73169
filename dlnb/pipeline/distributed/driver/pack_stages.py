"""Pickles the stages of each rank, finds the tensors they need, and refuses what processes would train differently."""

import copy
import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlnb.core.errors import BadType, BadValue, Error
from dlnb.pipeline.common.torch_internals import OPTIMIZER_HOOKS, SCHEDULERS_WRAPPER, STEPPED, RunningStatsNorm
from dlnb.pipeline.distributed.driver.ranks import RankClient
from dlnb.pipeline.distributed.driver.weight_sync import WeightSync
from dlnb.pipeline.distributed.protocol import pickling, programs, torch_settings
from dlnb.pipeline.distributed.protocol.messages import RankCode, TensorInfo
from dlnb.pipeline.model.attributes import plain
from dlnb.pipeline.model.batchnorm import batch_norms
from dlnb.pipeline.optim import optimizer_cost
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.plans.plan import ranges
from dlnb.pipeline.rng import generators
from dlnb.pipeline.split.export.traced_blocks import Program, TracedBlocks
from dlnb.workers.calls.module_state.changes import Change, Tracker, WithModuleChanges

_INSTEAD = 'Use `engine="threads"`.'


class PackedStages(NamedTuple):
    """What one rank of each replica is sent."""

    code: bytes  # A RankCode.
    infos: bytes  # A TensorInfo for each of `numbers`.
    optimizer_spec: bytes  # The optimizer's class, attributes and parameter groups.
    numbers: frozenset[int]  # The tensors that these stages need.
    settings: dict[str, Any]  # torch's global settings. They are here so that a change causes another send.


class StagePacker:
    def __init__(
        self, train_state: TrainState, choice: ChosenPlan, metrics: dict[str, Any], client: RankClient, sync: WeightSync
    ) -> None:
        self._train_state, self._choice, self._metrics = train_state, choice, metrics
        self._client, self._sync = client, sync
        self._extract = programs.make_extractor(choice.blocks) if isinstance(choice.blocks, TracedBlocks) else None
        self._modules, self._settings = Tracker(training=True), torch_settings.read()
        self._changes: list[Change] = []
        self._sent: list[PackedStages] = []
        self._packer = pickling.Packer()  # Records the functions, classes and modules in `_sent`.
        self._refuse_model()
        optimizer = train_state.optimizer
        refuse_step_hooks(optimizer)
        reason = "" if optimizer_cost.is_builtin(optimizer) else _why_not_splittable(train_state, choice.plan.lanes > 1)
        if reason:
            raise BadValue(f"{type(optimizer).__name__} can't run in processes: {reason}. {_INSTEAD}")

    def pack_all(self, needed: list[Program]) -> list[PackedStages]:
        self._sync.add_new_tensors()
        self._settings, infos = torch_settings.read(), self._sync.infos()
        codes = [self._code(position, needed) for position in range(self._choice.plan.lanes)]
        found, known = [self._pack_stages(code, infos) for code in codes], self._sync.numbers
        if found != self._sent:
            self._packer = pickling.Packer(known.get)
            self._packer.pack((codes, infos, type(self._train_state.optimizer), self._optimizer_attributes()))
        before = [change[:3] for change in self._changes]
        self._changes = self._modules.changes(self._packer, lambda value: pickling.Packer(known.get).pack(value))
        if [change[:3] for change in self._changes] != before:
            found = [self._pack_stages(code, infos) for code in codes]
        self._sent = found
        self._refuse_shared_buffers(found, {number: each.name for number, each in infos.items()})
        return found

    def is_outdated(self) -> bool:
        """Whether a global that the ranks read, or a setting of torch, has changed since the last send."""
        return self._modules.is_outdated() or torch_settings.read() != self._settings

    def _pack_stages(self, code: RankCode, infos: dict[int, TensorInfo]) -> PackedStages:
        numbers = set[int]()
        body = self._pack(WithModuleChanges(code, self._changes), numbers)
        own = self._pack({number: infos[number] for number in sorted(numbers)}, set(numbers), closed=True)
        return PackedStages(body, own, self._optimizer_spec(numbers), frozenset(numbers), self._settings)

    def _code(self, position: int, needed: list[Program]) -> RankCode:
        choice, plan = self._choice, self._choice.plan
        parts = list(enumerate(ranges(plan.balance)))[position :: plan.lanes]
        stages = {stage: list(choice.blocks.items[part]) for stage, part in parts}
        own = [block.index for blocks in stages.values() for block in blocks]
        extracted = [self._extract(program, own) for program in needed] if self._extract else []
        if plan.stages - 1 not in stages:
            return RankCode(stages, extracted, None, {})
        return RankCode(stages, extracted, dataclasses.replace(choice.objective, loss_count=None), self._metrics)

    def _optimizer_attributes(self) -> dict[str, Any]:
        sent_apart = ("state", "param_groups", "step", STEPPED)
        return {key: value for key, value in vars(self._train_state.optimizer).items() if key not in sent_apart}

    def _optimizer_spec(self, numbers: set[int]) -> bytes:
        optimizer, known, own = self._train_state.optimizer, self._sync.numbers, self._optimizer_attributes()
        groups = [[w for w in group["params"] if known.get(w) in numbers] for group in optimizer.param_groups]
        return self._pack((type(optimizer), own, groups), set(numbers), closed=True)

    def _pack(self, thing: Any, numbers: set[int], closed: bool = False) -> bytes:
        """Adds to `numbers` the model's tensors that `thing` refers to. If `closed`, it may refer to no others."""
        known, count = self._sync.numbers, len(numbers)
        trained = {w.untyped_storage().data_ptr() for w in self._train_state.weights.values() if w.requires_grad} - {0}

        def refer(tensor: Tensor) -> int | None:
            if tensor in known:
                numbers.add(known[tensor])
            elif pickling.is_plain(tensor) and tensor.untyped_storage().data_ptr() in trained:
                raise BadValue(f"A layer or the loss keeps a view of a weight, which can't be sent. {_INSTEAD}")
            return known.get(tensor)

        try:
            body = self._client.pack(thing, refer)
        except Error:
            raise
        except Exception as error:
            raise BadType(f"{self._culprit()} can't be sent to another process: {error}. {_INSTEAD}") from None
        if closed and len(numbers) > count:
            raise BadValue(f"The optimizer or a hook refers to weights of other stages. {_INSTEAD}")
        return body

    def _culprit(self) -> str:
        layers = reversed(list(self._train_state.model.named_modules()))
        suspects = [(f"The model's {path}.{name}".replace(" .", " "), v) for path, m in layers for name, v in plain(m)]
        suspects += [("`loss`", self._train_state.loss), ("`metrics`", self._metrics)]
        suspects += [("The model", self._train_state.model)]
        return pickling.first_unpicklable(suspects, self._sync.numbers.get) or "`optimizer` or a hook"

    def _refuse_model(self) -> None:
        behaviour, addresses = self._choice.behaviour, dict[int, str]()
        if reason := behaviour.unrepeatable or behaviour.counting or behaviour.stateful_loss:
            raise BadValue(f"Processes can't train this model: {reason}, and that would be lost. {_INSTEAD}")
        for block in (self._choice.blocks.items[index] for index in behaviour.buffer_writers):
            layers = [each for each in block.module.modules() if not isinstance(each, RunningStatsNorm)]
            if any(buffer is None for layer in layers for buffer in layer._buffers.values()):
                raise BadValue(f"Processes can't train this model: {block.label} has a buffer that is None. {_INSTEAD}")
        for number, each in self._sync.infos().items():
            tensor = self._sync.tensors[number]
            if not pickling.is_plain(tensor):
                raise BadValue(f"Processes take only plain, dense weights, and {each.name} is not one. {_INSTEAD}")
            if tensor.numel() and addresses.setdefault(tensor.data_ptr(), each.name) != each.name:
                fix = "Tie them by giving both layers the same Parameter."
                raise BadValue(f"{each.name} shares its memory with {addresses[tensor.data_ptr()]}. {fix}")

    def _refuse_shared_buffers(self, all_packed: list[PackedStages], names: dict[int, str]) -> None:
        blocks = self._choice.blocks.items
        changing = [
            *batch_norms(self._train_state.model),
            *(blocks[n].module for n in self._choice.behaviour.buffer_writers),
        ]
        for number in {self._sync.numbers[buffer] for module in changing for buffer in module.buffers()}:
            if sum(number in packed.numbers for packed in all_packed) > 1:
                raise BadValue(
                    f"{names[number]} changes as the model runs, and two processes would have it: two stages use it, "
                    f"or the loss or a metric refers to the model. {_INSTEAD}"
                )


def refuse_step_hooks(optimizer: Optimizer) -> None:
    """Refuses a replaced `step` and global hooks. A scheduler's wrapper, and dlnb's and torch's hooks, only observe."""
    own = vars(optimizer).get("step")
    if own and not (hasattr(own, SCHEDULERS_WRAPPER) and getattr(own, "__wrapped__", None) is type(optimizer).step):
        raise BadValue(f"Processes would skip the optimizer's replaced `step`. Put it in a subclass. {_INSTEAD}")
    for hook in (*OPTIMIZER_HOOKS.before_step.values(), *OPTIMIZER_HOOKS.after_step.values()):
        if not getattr(hook, "__module__", "").startswith(("dlnb.", "torch.")):
            raise BadValue(f"Processes would skip a global optimizer hook. Register it on the optimizer. {_INSTEAD}")


def _why_not_splittable(train_state: TrainState, split: bool) -> str:
    """Why the optimizer can't be split over ranks, or "". Compares steps on tiny weights by one copy and by two."""
    noise, results = torch.Generator().manual_seed(0), []
    shapes = {name: [min(size, 3) for size in weight.shape] for name, weight in train_state.weights.items()}
    samples = {  # For each weight, a starting value and four gradients.
        name: torch.randn(5, *shape, generator=noise) * (1 + n % 3) for n, (name, shape) in enumerate(shapes.items())
    }
    try:
        for parts in (1, 2)[: 1 + split]:
            tiny = {
                n: nn.Parameter(samples[n][0].to(w.dtype, copy=True), w.requires_grad)
                for n, w in train_state.weights.items()
            }
            for part in range(parts):
                optimizer, own = optimizer_cost.copy_optimizer(train_state, tiny), set(list(tiny.values())[part::parts])
                for group in optimizer.param_groups:
                    group["params"] = [weight for weight in group["params"] if weight in own]
                before = copy.copy(vars(optimizer))
                for step in range(1, 5):
                    for name, weight in tiny.items():
                        weight.grad = samples[name][step].to(weight.dtype, copy=True) if weight in own else None
                    with generators.using(generators.capture()):
                        optimizer.step()
                for key, value in vars(optimizer).items():
                    if type(value) in (int, float) and before.get(key) != value:
                        return f"it keeps {key} outside its state"
            results.append(tiny.values())
    except Exception:  # The first real step will show the error.
        return ""
    alike = all(torch.allclose(*pair, equal_nan=True) for pair in zip(results[0], results[-1], strict=True))
    return "" if alike else "a weight's update depends on other weights, or on random numbers"
