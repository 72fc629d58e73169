"""Copies weights and optimizer state between the ranks and the user's own objects, which lag behind until a pull."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.trees import map_tensors
from dlnb.pipeline.distributed.driver.layer_settings import PLAIN_TYPES
from dlnb.pipeline.distributed.driver.ranks import RankClient
from dlnb.pipeline.distributed.protocol.messages import TensorInfo, in_buckets
from dlnb.pipeline.distributed.protocol.pickling import hooks_of, pack
from dlnb.pipeline.optim.train_state import TrainState, settings_of

WEIGHTS_AND_STATE = ("values", "state")
_MESSAGE_BYTES = 1 << 23  # A single tensor may exceed this.


class WeightSync:
    def __init__(self, train_state: TrainState, client: RankClient, offload_folder: Path | None) -> None:
        """With `offload_folder`, the optimizer's state is kept in files there, and not in memory."""
        self._train_state, self._client, self._offload_folder = train_state, client, offload_folder
        self.tensors: list[Tensor] = []  # A tensor's number is its index here.
        self.numbers: dict[Tensor, int] = {}
        self.holders: dict[int, tuple[int, ...]] = {}  # By number, the ranks that have each tensor.
        self.stale: set[str] = set()  # Which of "values", "state" and "gradients" are newer on the ranks.
        self.half_fetched: set[str] = set()  # The kinds whose fetch was cut short, so that they mix two steps.
        self.sent: list[dict[str, Any]] = []  # The settings of each parameter group as the ranks have them.
        self.add_new_tensors()

    def add_new_tensors(self) -> None:
        """A callback may have added tensors."""
        for module in self._train_state.modules:
            for tensor in (*module.parameters(), *module.buffers()):
                if self.numbers.setdefault(tensor, len(self.tensors)) == len(self.tensors):
                    self.tensors.append(tensor)

    def infos(self) -> dict[int, TensorInfo]:
        keys, names = defaultdict(list), {weight: name for name, weight in self._train_state.weights.items()}
        for part, module in zip(("model", "loss"), self._train_state.modules, strict=False):
            for key, tensor in module.state_dict(keep_vars=True).items():
                if isinstance(tensor, Tensor):
                    keys[tensor].append((part, key))
            names = {tensor: name for name, tensor in module.named_buffers()} | names
        return {
            number: TensorInfo(
                names.get(tensor, str(number)), keys[tensor], tensor.requires_grad, vars(tensor), hooks_of(tensor)
            )
            for number, tensor in enumerate(self.tensors)
        }

    def changed_settings(self) -> list[dict[str, Any]]:
        groups = self._train_state.optimizer.param_groups
        self.sent += [{} for _ in groups[len(self.sent) :]]
        return [_changed(settings_of(group), sent) for group, sent in zip(groups, self.sent, strict=True)]

    def push(self, kind: str, numbers: Iterable[int]) -> None:
        def item(number: int) -> Any:
            tensor = self.tensors[number]
            if kind == "state":
                return self._train_state.optimizer.state.get(tensor)
            return isinstance(tensor, nn.Parameter), tensor.detach()

        for each_round in self._rounds(numbers, lambda number: self.holders.get(number, ())):
            self._client.ask("store", {rank: (kind, {n: item(n) for n in some}) for rank, some in each_round.items()})

    def pull(self, kinds: Collection[str] = WEIGHTS_AND_STATE) -> None:
        for kind in [kind for kind in (*WEIGHTS_AND_STATE, "gradients") if kind in kinds and kind in self.stale]:
            for each_round in self._rounds(self.holders, lambda number: self.holders[number][:1]):
                asked = {rank: (kind, some) for rank, some in each_round.items()}
                patient = bool(self.half_fetched) or "values" not in self.stale  # Stopping now would mix two steps.
                answers = self._client.ask("fetch", asked, patient=patient)
                self.half_fetched |= {kind} - {"gradients"}
                for number, item in (pair for items in answers.values() for pair in items.items()):
                    self._load(kind, self.tensors[number], item)
                del answers
            if kind == "state":
                self._pull_settings()
            self.stale.remove(kind)
            self.half_fetched.discard(kind)

    def _load(self, kind: str, tensor: Tensor, item: Any) -> None:
        if kind == "gradients":
            tensor.grad = item
        elif kind == "state":
            if item:
                self._train_state.optimizer.state[tensor] = map_tensors(self._offloaded, item)
        elif (tensor.shape, tensor.dtype) == (item.shape, item.dtype) and 0 not in tensor.stride():
            tensor.data.copy_(item)
        else:
            tensor.data = item

    def _offloaded(self, tensor: Tensor) -> Tensor:
        if not self._offload_folder or tensor.nbytes < 1 << 20 or not tensor.is_contiguous():
            return tensor
        with tempfile.NamedTemporaryFile(dir=self._offload_folder) as file:
            return torch.from_file(file.name, True, tensor.numel(), dtype=tensor.dtype).view_as(tensor).copy_(tensor)

    def _pull_settings(self) -> None:
        """Some optimizers count their steps in their groups."""
        sent = [dict(each) for each in self.sent]
        for groups in self._client.ask("settings", dict.fromkeys(self._client.in_use, ()), patient=True).values():
            for number, before in enumerate(sent):
                changed = _changed(groups[number], dict(before))
                changed = {key: v for key, v in changed.items() if not (isinstance(v, Tensor) and key == "lr")}
                self._train_state.optimizer.param_groups[number].update(_changed(changed, self.sent[number]))

    def _rounds(self, numbers: Iterable[int], ranks: Callable[[int], Iterable[int]]) -> Iterator[dict[int, list[int]]]:
        """Splits a transfer into rounds, each with at most one message for each rank."""
        by_rank = defaultdict(list)
        for number in numbers:
            for rank in ranks(number):
                by_rank[rank].append(number)
        buckets = [in_buckets(own, lambda n: self.tensors[n].nbytes, _MESSAGE_BYTES) for own in by_rank.values()]
        for each_round in zip_longest(*buckets):
            yield {rank: bucket for rank, bucket in zip(by_rank, each_round, strict=True) if bucket}


def _changed(settings: dict[str, Any], sent: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that differ from `sent`, and updates `sent`. Pickling reveals changes made in place."""
    now = {k: (type(v), v) if type(v) in PLAIN_TYPES else pack(v) for k, v in settings.items()}
    found = {key: value for key, value in settings.items() if now[key] != sent.get(key)}
    sent.update(now)
    return found
