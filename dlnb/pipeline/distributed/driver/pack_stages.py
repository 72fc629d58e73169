"""Packs each lane's code, finds the tensors that it needs, and refuses what processes would train differently."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlnb.core.errors import BadType, BadValue, Error
from dlnb.pipeline.common.torch_internals import OPTIMIZER_HOOKS, SCHEDULERS_WRAPPER, STEPPED, RunningStatsNorm
from dlnb.pipeline.distributed.driver.ranks import Team
from dlnb.pipeline.distributed.driver.weight_sync import Mirror
from dlnb.pipeline.distributed.protocol import pickling, programs, torch_settings
from dlnb.pipeline.distributed.protocol.messages import Part, Traits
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
    """What one lane is dealt."""

    part: bytes
    traits: bytes
    recipe: bytes  # Of its optimizer.
    numbers: frozenset[int]
    settings: dict[str, Any]  # Of torch itself. A change of these too makes the ranks be dealt again.


class StagePacker:
    def __init__(
        self, train_state: TrainState, choice: ChosenPlan, metrics: dict[str, Any], team: Team, mirror: Mirror
    ) -> None:
        self._train_state, self._choice, self._metrics, self._team, self._mirror = (
            train_state,
            choice,
            metrics,
            team,
            mirror,
        )
        self._port = programs.porter(choice.blocks) if isinstance(choice.blocks, TracedBlocks) else None
        self._modules, self._settings = Tracker(training=True), torch_settings.read()
        self._changes: list[Change] = []
        self._dealt: list[PackedStages] = []
        self._packer = pickling.Packer()  # It knows the functions, classes and modules in `_dealt`.
        self._refuse_model()
        refuse_additions(train_state.optimizer)
        if not optimizer_cost.is_torchs(train_state.optimizer) and (
            reason := _optimizers_flaw(train_state, choice.plan.lanes > 1)
        ):
            raise BadValue(f"{type(train_state.optimizer).__name__} can't run in processes: {reason}. {_INSTEAD}")

    def hands(self, needed: list[Program]) -> list[PackedStages]:
        self._mirror.look()
        self._settings, traits = torch_settings.read(), self._mirror.traits()
        parts = [self._part(lane, needed) for lane in range(self._choice.plan.lanes)]
        found, known = [self._hand(part, traits) for part in parts], self._mirror.numbers
        if found != self._dealt:
            self._packer = pickling.Packer(known.get)
            self._packer.pack((parts, traits, type(self._train_state.optimizer), self._optimizers_attributes()))
        before = [change[:3] for change in self._changes]
        self._changes = self._modules.changes(self._packer, lambda value: pickling.Packer(known.get).pack(value))
        if [change[:3] for change in self._changes] != before:
            found = [self._hand(part, traits) for part in parts]
        self._dealt = found
        self._refuse_shared_buffers(found, {number: each.name for number, each in traits.items()})
        return found

    def is_outdated(self) -> bool:
        """Whether a global that the ranks read, or a setting of torch, has changed since they were dealt."""
        return self._modules.is_outdated() or torch_settings.read() != self._settings

    def _hand(self, part: Part, traits: dict[int, Traits]) -> PackedStages:
        numbers = set[int]()
        body = self._pack(WithModuleChanges(part, self._changes), numbers)
        own = self._pack({number: traits[number] for number in sorted(numbers)}, set(numbers), closed=True)
        return PackedStages(body, own, self._recipe(numbers), frozenset(numbers), self._settings)

    def _part(self, lane: int, needed: list[Program]) -> Part:
        choice, plan = self._choice, self._choice.plan
        parts = list(enumerate(ranges(plan.balance)))[lane :: plan.lanes]
        stages = {stage: list(choice.blocks.items[part]) for stage, part in parts}
        own = [block.index for blocks in stages.values() for block in blocks]
        ported = [self._port(program, own) for program in needed] if self._port else []
        if plan.stages - 1 not in stages:
            return Part(stages, ported, None, {})
        return Part(stages, ported, dataclasses.replace(choice.objective, loss_count=None), self._metrics)

    def _optimizers_attributes(self) -> dict[str, Any]:
        sent_apart = ("state", "param_groups", "step", STEPPED)
        return {key: value for key, value in vars(self._train_state.optimizer).items() if key not in sent_apart}

    def _recipe(self, numbers: set[int]) -> bytes:
        optimizer, known, own = self._train_state.optimizer, self._mirror.numbers, self._optimizers_attributes()
        groups = [[w for w in group["params"] if known.get(w) in numbers] for group in optimizer.param_groups]
        return self._pack((type(optimizer), own, groups), set(numbers), closed=True)

    def _pack(self, thing: Any, numbers: set[int], closed: bool = False) -> bytes:
        """Adds to `numbers` the model's tensors that `thing` refers to. If `closed`, it may refer to no others."""
        known, count = self._mirror.numbers, len(numbers)
        trained = {w.untyped_storage().data_ptr() for w in self._train_state.weights.values() if w.requires_grad} - {0}

        def refer(tensor: Tensor) -> int | None:
            if tensor in known:
                numbers.add(known[tensor])
            elif pickling.is_plain(tensor) and tensor.untyped_storage().data_ptr() in trained:
                raise BadValue(
                    f"A layer or the loss keeps a view of a weight, which a process can't follow. {_INSTEAD}"
                )
            return known.get(tensor)

        try:
            body = self._team.pack(thing, refer)
        except Error:
            raise
        except Exception as error:
            culprit = self._culprit(lambda each: pickling.Packer(known.get).pack(each))
            raise BadType(f"{culprit} can't be sent to another process: {error}. {_INSTEAD}") from None
        if closed and len(numbers) > count:
            raise BadValue(f"The optimizer or a hook refers to weights of other stages. {_INSTEAD}")
        return body

    def _culprit(self, pack: Callable[[Any], Any]) -> str:
        layers = reversed(list(self._train_state.model.named_modules()))
        suspects = [(f"The model's {path}.{name}".replace(" .", " "), v) for path, m in layers for name, v in plain(m)]
        suspects += [("`loss`", self._train_state.loss), ("`metrics`", self._metrics)]
        for title, thing in [*suspects, ("The model", self._train_state.model)]:
            try:
                pack(thing)
            except Exception:
                return title
        return "`optimizer` or a hook"

    def _refuse_model(self) -> None:
        behaviour, addresses = self._choice.behaviour, dict[int, str]()
        if reason := behaviour.unrepeatable or behaviour.counting or behaviour.stateful_loss:
            raise BadValue(f"Processes can't train this model: {reason}, and that would be lost. {_INSTEAD}")
        for block in (self._choice.blocks.items[index] for index in behaviour.writers):
            layers = [each for each in block.module.modules() if not isinstance(each, RunningStatsNorm)]
            if any(buffer is None for layer in layers for buffer in layer._buffers.values()):
                raise BadValue(f"Processes can't train this model: {block.label} has a buffer that is None. {_INSTEAD}")
        for number, each in self._mirror.traits().items():
            tensor = self._mirror.tensors[number]
            if not pickling.is_plain(tensor):
                raise BadValue(f"Processes take only plain, dense weights, and {each.name} is not one. {_INSTEAD}")
            if tensor.numel() and addresses.setdefault(tensor.data_ptr(), each.name) != each.name:
                fix = "Tie them by giving both layers the same Parameter."
                raise BadValue(f"{each.name} shares its memory with {addresses[tensor.data_ptr()]}. {fix}")

    def _refuse_shared_buffers(self, hands: list[PackedStages], names: dict[int, str]) -> None:
        blocks = self._choice.blocks.items
        changing = [*batch_norms(self._train_state.model), *(blocks[n].module for n in self._choice.behaviour.writers)]
        for number in {self._mirror.numbers[buffer] for module in changing for buffer in module.buffers()}:
            if sum(number in hand.numbers for hand in hands) > 1:
                raise BadValue(
                    f"{names[number]} changes as the model runs, and two processes would have it: two stages use it, "
                    f"or the loss or a metric refers to the model. {_INSTEAD}"
                )


def refuse_additions(optimizer: Optimizer) -> None:
    """A scheduler's wrapper only notes the call, and dlnb's and torch's own hooks only watch."""
    own = vars(optimizer).get("step")
    if own and not (hasattr(own, SCHEDULERS_WRAPPER) and getattr(own, "__wrapped__", None) is type(optimizer).step):
        raise BadValue(f"Processes would skip the optimizer's replaced `step`. Put it in a subclass. {_INSTEAD}")
    for hook in (*OPTIMIZER_HOOKS.before_step.values(), *OPTIMIZER_HOOKS.after_step.values()):
        if not getattr(hook, "__module__", "").startswith(("dlnb.", "torch.")):
            raise BadValue(f"Processes would skip a global optimizer hook. Register it on the optimizer. {_INSTEAD}")


def _optimizers_flaw(train_state: TrainState, split: bool) -> str:
    """From steps on tiny weights: by one optimizer, and by two that have half of them each."""
    noise, results = torch.Generator().manual_seed(0), []
    shapes = {name: [min(size, 3) for size in weight.shape] for name, weight in train_state.weights.items()}
    draws = {
        name: torch.randn(5, *shape, generator=noise) * (1 + n % 3) for n, (name, shape) in enumerate(shapes.items())
    }
    try:
        for parts in (1, 2)[: 1 + split]:
            tiny = {
                n: nn.Parameter(draws[n][0].to(w.dtype, copy=True), w.requires_grad)
                for n, w in train_state.weights.items()
            }
            for part in range(parts):
                twin, own = optimizer_cost.twin(train_state, tiny), set(list(tiny.values())[part::parts])
                for group in twin.param_groups:
                    group["params"] = [weight for weight in group["params"] if weight in own]
                before = copy.copy(vars(twin))
                for step in range(1, 5):
                    for name, weight in tiny.items():
                        weight.grad = draws[name][step].to(weight.dtype, copy=True) if weight in own else None
                    with generators.using(generators.capture()):
                        twin.step()
                for key, value in vars(twin).items():
                    if type(value) in (int, float) and before.get(key) != value:
                        return f"it keeps {key} outside its state"
            results.append(tiny.values())
    except Exception:  # The first step will tell.
        return ""
    alike = all(torch.allclose(*pair, equal_nan=True) for pair in zip(results[0], results[-1], strict=True))
    return "" if alike else "a weight's update depends on other weights, or on chance"
