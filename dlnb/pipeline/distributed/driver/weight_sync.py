"""The user's own model and optimizer, which lag behind the ranks' until they are asked for."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.trees import map_tensors
from dlnb.pipeline.distributed.driver.ranks import Team
from dlnb.pipeline.distributed.protocol import pickling
from dlnb.pipeline.distributed.protocol.messages import Traits
from dlnb.pipeline.optim.train_state import TrainState

KINDS = ("values", "state")
_BATCH = 1 << 23  # Bytes of weights in one message, unless a single tensor has more.


class Mirror:
    def __init__(self, train_state: TrainState, team: Team, spill: Path | None) -> None:
        """With `spill`, the optimizer's state is kept in files there, and not in memory."""
        self._train_state, self._team, self._spill = train_state, team, spill
        self.tensors: list[Tensor] = []
        self.numbers: dict[Tensor, int] = {}
        self.holders: dict[int, tuple[int, ...]] = {}
        self.behind: set[str] = set()  # The kinds of which the ranks have something newer.
        self.torn: set[str] = set()  # The kinds whose fetch broke off, so that they are of two steps.
        self.told: list[dict[str, Any]] = []  # The groups' settings as the ranks have them, packed.
        self.look()

    def look(self) -> None:
        """A callback may have added tensors."""
        for module in self._train_state.modules:
            for tensor in (*module.parameters(), *module.buffers()):
                if self.numbers.setdefault(tensor, len(self.tensors)) == len(self.tensors):
                    self.tensors.append(tensor)

    def traits(self) -> dict[int, Traits]:
        keys, names = defaultdict(list), {weight: name for name, weight in self._train_state.weights.items()}
        for part, module in zip(("model", "loss"), self._train_state.modules, strict=False):
            for key, tensor in module.state_dict(keep_vars=True).items():
                if isinstance(tensor, Tensor):
                    keys[tensor].append((part, key))
            names = {tensor: name for name, tensor in module.named_buffers()} | names
        return {
            number: Traits(
                names.get(tensor, str(number)),
                keys[tensor],
                isinstance(tensor, nn.Parameter),
                tensor.requires_grad,
                vars(tensor),
                *pickling.hooks_of(tensor),
            )
            for number, tensor in enumerate(self.tensors)
        }

    def changed_settings(self) -> list[dict[str, Any]]:
        groups = self._train_state.optimizer.param_groups
        self.told += [{} for _ in groups[len(self.told) :]]
        return [_news(settings_of(group), told) for group, told in zip(groups, self.told, strict=True)]

    def push(self, kind: str, numbers: Iterable[int]) -> None:
        def item(number: int) -> Any:
            tensor = self.tensors[number]
            if kind == "state":
                return self._train_state.optimizer.state.get(tensor)
            return isinstance(tensor, nn.Parameter), tensor.detach()

        for turn in self._turns(numbers, lambda number: self.holders.get(number, ())):
            self._team.ask("take", {rank: (kind, {n: item(n) for n in some}) for rank, some in turn.items()})

    def pull(self, kinds: Collection[str] = KINDS) -> None:
        for kind in [kind for kind in (*KINDS, "gradients") if kind in kinds and kind in self.behind]:
            for turn in self._turns(self.holders, lambda number: self.holders[number][:1]):
                asked = {rank: (kind, some) for rank, some in turn.items()}
                answers = self._team.ask("give", asked, patient=bool(self.torn) or "values" not in self.behind)
                self.torn |= {kind} - {"gradients"}
                for number, item in (pair for items in answers.values() for pair in items.items()):
                    self._adopt(kind, self.tensors[number], item)
                del answers
            if kind == "state":
                self._pull_settings()
            self.behind.remove(kind)
            self.torn.discard(kind)

    def _adopt(self, kind: str, tensor: Tensor, item: Any) -> None:
        if kind == "gradients":
            tensor.grad = item
        elif kind == "state":
            if item:
                self._train_state.optimizer.state[tensor] = map_tensors(self._spilled, item) if self._spill else item
        elif (tensor.shape, tensor.dtype) == (item.shape, item.dtype) and 0 not in tensor.stride():
            tensor.data.copy_(item)
        else:
            tensor.data = item

    def _spilled(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes < 1 << 20 or not tensor.is_contiguous():
            return tensor
        with tempfile.NamedTemporaryFile(dir=self._spill) as file:
            return torch.from_file(file.name, True, tensor.numel(), dtype=tensor.dtype).view_as(tensor).copy_(tensor)

    def _pull_settings(self) -> None:
        """Some optimizers count their steps in their groups."""
        told = [dict(each) for each in self.told]
        for groups in self._team.ask("settings", dict.fromkeys(self._team.in_use, ()), patient=True).values():
            for number, before in enumerate(told):
                news = _news(groups[number], dict(before))
                news = {key: v for key, v in news.items() if not (isinstance(v, Tensor) and key == "lr")}
                self._train_state.optimizer.param_groups[number].update(_news(news, self.told[number]))

    def _turns(self, numbers: Iterable[int], ranks: Callable[[int], Iterable[int]]) -> Iterator[dict[int, list[int]]]:
        batches, sizes = defaultdict[int, list[list[int]]](list), dict[int, int]()
        for number in numbers:
            size = self.tensors[number].nbytes
            for rank in ranks(number):
                if sizes.get(rank, _BATCH) + size >= _BATCH:
                    batches[rank].append([])
                    sizes[rank] = 0
                batches[rank][-1].append(number)
                sizes[rank] += size
        for turn in range(max(map(len, batches.values()), default=0)):
            yield {rank: own[turn] for rank, own in batches.items() if turn < len(own)}


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _news(settings: dict[str, Any], told: dict[str, Any]) -> dict[str, Any]:
    """Those that differ from `told`, which then has them. A list or a tensor may have changed in place."""
    now = {
        k: (type(v), v) if type(v) in (bool, int, float, str, type(None)) else pickling.pack(v)
        for k, v in settings.items()
    }
    found = {key: value for key, value in settings.items() if now[key] != told.get(key)}
    told.update(now)
    return found
