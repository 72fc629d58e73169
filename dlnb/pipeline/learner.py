"""The user's objects that training changes, checked against each other, and their state by name."""

import inspect
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dlnb.core.errors import BadType, BadValue, one_of
from dlnb.pipeline import losses
from dlnb.pipeline.trees import map_tensors

_OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and name not in ("Optimizer", "LBFGS")
}


@dataclass(frozen=True)
class Learner:
    model: nn.Module
    loss: losses.Loss
    optimizer: Optimizer
    weights: dict[str, Tensor]  # The model's and the loss's, each once.

    @classmethod
    def of(cls, model: Any, loss: Any, optimizer: Any, lr: float | None) -> "Learner":
        if not isinstance(model, nn.Module):
            raise BadType(f"`model` must be a torch.nn.Module; got a {type(model).__name__}.")
        loss = losses.resolve(loss)
        names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        for name, weight in loss.named_parameters("<loss>") if isinstance(loss, nn.Module) else ():
            names.setdefault(weight, name)
        for tensor, name in [*names.items(), *((buffer, name) for name, buffer in model.named_buffers())]:
            if nn.parameter.is_lazy(tensor):
                raise BadValue(f"{name} belongs to a lazy layer. Call the model on one batch first, to size it.")
            if tensor.is_meta:
                raise BadValue(f"{name} is on the meta device and has no values. Load the weights first.")
        if not any(weight.requires_grad for weight in names):
            raise BadValue("The model has nothing to train: none of its parameters has requires_grad set.")
        return cls(model, loss, _optimizer(optimizer, lr, names), {name: weight for weight, name in names.items()})

    @property
    def modules(self) -> list[nn.Module]:
        return [self.model, self.loss] if isinstance(self.loss, nn.Module) else [self.model]

    @property
    def dtype(self) -> torch.dtype:
        floats = (weight.dtype for weight in self.weights.values() if weight.is_floating_point())
        return next(floats, torch.get_default_dtype())

    def groups(self) -> list[list[str]]:
        """The names of the weights in each of the optimizer's groups."""
        names = {weight: name for name, weight in self.weights.items()}
        return [[names[weight] for weight in group["params"]] for group in self.optimizer.param_groups]

    def state(self) -> dict[str, Any]:
        state = dict(self.optimizer.state_dict())
        names = self._names_by_index(state)
        state["state"] = {names[index]: entry for index, entry in state["state"].items()}
        state["param_groups"] = [
            {**group, "params": [names[index] for index in group["params"]]} for group in state["param_groups"]
        ]
        return {
            "model": self.model.state_dict(),
            "frozen": self._frozen(),
            "loss": self._loss_state(),
            "optimizer": state,
            "optimizer_class": type(self.optimizer).__name__,
        }

    def check(self, saved: dict[str, Any]) -> None:
        """Refuse the state of another model or optimizer."""
        for what, own in [("model", self.model.state_dict()), ("loss", self._loss_state())]:
            same_keys(what, saved[what], own, f"Build the same {what}, or choose another folder for `save`.")
        if saved["optimizer_class"] != type(self.optimizer).__name__:
            raise BadValue(
                f"The checkpoint's optimizer is {saved['optimizer_class']}, and this run's is "
                f"{type(self.optimizer).__name__}. Resume with the same `optimizer`."
            )
        saved_groups = [group["params"] for group in saved["optimizer"]["param_groups"]]
        for number, (theirs, ours) in enumerate(zip_longest(saved_groups, self.groups(), fillvalue=list[str]()), 1):
            if odd := sorted(set(theirs) ^ set(ours)):
                raise BadValue(
                    f"The checkpoint's optimizer and this one differ in whether group {number} has {odd[0]}. "
                    "Resume with the same parameter groups and the same frozen layers."
                )

    def load(self, saved: dict[str, Any]) -> None:
        load_weights(self.model, saved["model"])
        if saved["loss"] and isinstance(self.loss, nn.Module):
            self.loss.load_state_dict(saved["loss"])
        own, state = self.optimizer.state_dict(), dict(saved["optimizer"])
        indices = {name: index for index, name in self._names_by_index(own).items()}
        state["state"] = {indices[name]: entry for name, entry in state["state"].items()}
        state["param_groups"] = [
            theirs | {key: ours[key] for key in ("params", "param_names") if key in ours}
            for theirs, ours in zip(state["param_groups"], own["param_groups"], strict=True)
        ]
        self.optimizer.load_state_dict(state)
        # That cast the state to its weight's type, which would round the float32 state of a bfloat16 weight.
        for name, entry in saved["optimizer"]["state"].items():
            weight = self.weights[name]
            if getattr(saved["model"].get(name), "dtype", None) == weight.dtype:
                loaded = self.optimizer.state[weight]
                for key, value in entry.items():
                    if isinstance(value, Tensor) and getattr(loaded.get(key), "dtype", value.dtype) != value.dtype:
                        loaded[key] = value.to(loaded[key].device)

    def snapshot(self, without: Iterable[str]) -> dict[str, Any]:
        left_out = {*without, *self._frozen()}
        state = {name: value for name, value in self.model.state_dict(keep_vars=True).items() if name not in left_out}
        return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), state)  # type: ignore[no-any-return]

    def put_back(self, snapshot: dict[str, Any]) -> None:
        load_weights(self.model, self.model.state_dict() | snapshot)

    def drop_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def _frozen(self) -> list[str]:
        return [
            name for name, weight in self.model.named_parameters(remove_duplicate=False) if not weight.requires_grad
        ]

    def _loss_state(self) -> dict[str, Any]:
        # A stock loss's class weights are an argument, not something learned.
        return self.loss.state_dict() if isinstance(self.loss, nn.Module) and not losses.is_stock(self.loss) else {}

    def _names_by_index(self, state: dict[str, Any]) -> dict[int, str]:
        pairs = zip(state["param_groups"], self.groups(), strict=True)
        return {index: name for group, names in pairs for index, name in zip(group["params"], names, strict=True)}


def load_weights(model: nn.Module, saved: dict[str, Any]) -> None:
    weights: Any = OrderedDict(saved)
    weights._metadata = getattr(model.state_dict(), "_metadata", None)  # The layers' versions.
    model.load_state_dict(weights)


def make_scheduler(given: Any, optimizer: Optimizer, lr_every: str) -> Any:
    if given is None:
        return None
    scheduler = given(optimizer) if is_scheduler_maker(given) else given
    if not hasattr(scheduler, "step"):
        raise BadType(
            f"`lr_scheduler` must be a scheduler, or a function(optimizer) that returns one; "
            f"got a {type(scheduler).__name__}."
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise BadValue(
            "`lr_scheduler` was made for another optimizer. Pass that one as `optimizer`, "
            "or give a function(optimizer) that makes the scheduler."
        )
    if isinstance(scheduler, ReduceLROnPlateau) and lr_every != "val":
        raise BadValue('ReduceLROnPlateau follows validation. Give `val` and `lr_every="val"`.')
    return scheduler


def is_scheduler_maker(given: Any) -> bool:
    return isinstance(given, type) or (callable(given) and not hasattr(given, "step"))


def _optimizer(given: Any, lr: float | None, names: dict[Tensor, str]) -> Optimizer:
    if isinstance(given, str):
        given = _OPTIMIZERS[one_of("optimizer", given.lower(), _OPTIMIZERS)]
    if not isinstance(given, Optimizer) and callable(given):
        given = given([weight for weight in names if weight.requires_grad], **({} if lr is None else {"lr": lr}))
    elif lr is not None and isinstance(given, Optimizer):
        raise BadValue("`lr` was given beside an optimizer object, which has its own. Set it there, and drop `lr`.")
    if not isinstance(given, Optimizer):
        raise BadType(f"`optimizer` must be a torch optimizer or a name like adamw; got a {type(given).__name__}.")
    held = [weight for group in given.param_groups for weight in group["params"]]
    if foreign := sum(weight not in names for weight in held):
        raise BadValue(
            f"`optimizer` was made for another model: {foreign} of its {len(held)} parameters are not in this "
            "one. Make it again from model.parameters(). Parameters of a loss belong in a loss that is an nn.Module."
        )
    if not any(weight.requires_grad for weight in held):
        raise BadValue("`optimizer` has only frozen parameters. Make it again from model.parameters().")
    closure = inspect.signature(type(given).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise BadValue(f"{type(given).__name__} needs a closure, and a step here is one pass. Use another `optimizer`.")
    return given


def same_keys(what: str, theirs: dict[str, Any], ours: dict[str, Any], fix: str) -> None:
    def describe(state: dict[str, Any], key: str) -> str:
        if key not in state:
            return "is missing"
        return f"has the shape {tuple(state[key].shape)}" if isinstance(state[key], Tensor) else "is present"

    for key in {**ours, **theirs}:
        if describe(theirs, key) != describe(ours, key):
            raise BadValue(
                f"The checkpoint is of another {what}: {key} {describe(theirs, key)} there, and "
                f"{describe(ours, key)} here. {fix}"
            )
