"""Holds the model, the loss and the optimizer, and saves and loads their state by parameter name."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlnb.core.errors import BadType, BadValue, one_of
from dlnb.pipeline.common import disk, pages
from dlnb.pipeline.common.devices import all_tensors, state_tensors
from dlnb.pipeline.common.torch_internals import LAYER_VERSIONS
from dlnb.pipeline.common.trees import map_tensors
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.model import quantized

LOSS = "<loss>"  # The prefix of the names of the loss's own weights.
_OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and name not in ("Optimizer", "LBFGS")
}


@dataclass(frozen=True)
class TrainState:
    model: nn.Module
    loss: builtin_losses.Loss
    optimizer: Optimizer
    weights: dict[str, Tensor]  # The model's and the loss's. A tied weight appears once.

    @classmethod
    def of(cls, model: Any, loss: Any, optimizer: Any, lr: float | None) -> "TrainState":
        if not isinstance(model, nn.Module):
            raise BadType(f"`model` must be a torch.nn.Module; got a {type(model).__name__}.")
        loss = builtin_losses.resolve(loss)
        names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        for name, weight in loss.named_parameters(LOSS) if isinstance(loss, nn.Module) else ():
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

    def held(self) -> list[Tensor]:
        """What stays in memory between steps: weights, buffers, gradients and the optimizer's state."""
        own = [tensor for module in self.modules for tensor in all_tensors(module)]
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        return [*own, *quantized.scales(own), *gradients, *state_tensors(self.optimizer)]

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
        model = self.model.state_dict()
        return {
            "model": model,
            "frozen": self._frozen(model),
            "loss": self._loss_state(),
            "optimizer": state,
            "optimizer_class": type(self.optimizer).__name__,
        }

    def check(self, saved: dict[str, Any]) -> None:
        """Refuses a checkpoint of another model, loss or optimizer."""
        check_same_model(saved["model"], self.model, ", or choose another folder for `save`")
        _check_same_keys("loss", saved["loss"], self._loss_state(), ", or choose another folder for `save`")
        if saved["optimizer_class"] != type(self.optimizer).__name__:
            raise BadValue(
                f"The checkpoint's optimizer is {saved['optimizer_class']}, and this run's is "
                f"{type(self.optimizer).__name__}. Resume with the same `optimizer`."
            )
        saved_groups = [group["params"] for group in saved["optimizer"]["param_groups"]]
        for number, (theirs, ours) in enumerate(zip_longest(saved_groups, self.groups(), fillvalue=list[str]()), 1):
            # A callback of the saved run may have frozen a layer, or unfrozen one and added it to the optimizer.
            if odd := sorted((set(theirs) ^ set(ours)) - set(saved["layers"]["changed_weights"])):
                raise BadValue(
                    f"The checkpoint's optimizer and this one differ in whether group {number} has {odd[0]}. "
                    "Resume with the same parameter groups and the same frozen layers."
                )

    def regroup(self, saved: dict[str, Any]) -> None:
        """Gives the optimizer the saved run's parameter groups."""
        theirs, groups = [group["params"] for group in saved["optimizer"]["param_groups"]], self.optimizer.param_groups
        named = "param_names" in groups[0]
        del groups[len(theirs) :]
        for group, ours, names in zip(groups, self.groups(), theirs, strict=False):
            if set(ours) != set(names):
                group["params"] = [self.weights[name] for name in names]
                if named:
                    group["param_names"] = names
        for names in theirs[len(groups) :]:
            weights = [(name, self.weights[name]) if named else self.weights[name] for name in names]
            self.optimizer.add_param_group({"params": weights})

    def load(self, saved: dict[str, Any]) -> None:
        self.load_modules(saved)
        self.load_optimizer(saved)

    def load_modules(self, saved: dict[str, Any]) -> None:
        load_weights(self.model, saved["model"])
        if saved["loss"] and isinstance(self.loss, nn.Module):
            load_weights(self.loss, saved["loss"])
        self.regroup(saved)

    def load_optimizer(self, saved: dict[str, Any]) -> None:
        own, state = self.optimizer.state_dict(), dict(saved["optimizer"])
        indices = {name: index for index, name in self._names_by_index(own).items()}
        entries = map_tensors(owned, state["state"])
        state["state"] = {indices[name]: entry for name, entry in entries.items()}
        state["param_groups"] = [
            theirs | {key: ours[key] for key in ("params", "param_names") if key in ours}
            for theirs, ours in zip(state["param_groups"], own["param_groups"], strict=True)
        ]
        self.optimizer.load_state_dict(state)
        # load_state_dict casts state to its weight's dtype, which would round a bfloat16 weight's float32 state.
        for name, entry in entries.items():
            weight = self.weights[name]
            if getattr(saved["model"].get(name), "dtype", None) == weight.dtype:
                loaded = self.optimizer.state[weight]
                for key, value in entry.items():
                    if isinstance(value, Tensor) and getattr(loaded.get(key), "dtype", value.dtype) != value.dtype:
                        loaded[key] = value.to(loaded[key].device)

    def snapshot(self, without: Iterable[str], copy: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        """Copies the state of the model and the loss, except frozen weights and the names in `without`."""
        state = self._live_state()
        left_out = {*without, *self._frozen(state), *(name for name in state if _is_frozen(state[name]))}
        return copy({name: value for name, value in state.items() if name not in left_out})

    def frozen_weights(self) -> dict[str, Tensor]:
        """Keyed as in a snapshot. Quantized weights are left out, since they mean nothing without their scales."""
        state = self._live_state()
        return {name: value for name, value in state.items() if _is_frozen(value) and type(value) is nn.Parameter}

    def load_snapshot(self, snapshot: dict[str, Any], model: nn.Module | None = None) -> None:
        """Loads a snapshot. If `model` is another model, it gets the frozen weights too, and the loss is left alone."""
        of_model, of_loss = split_snapshot(snapshot)
        weights, model = self.model.state_dict() | of_model, self.model if model is None else model
        check_same_model(weights, model)
        load_weights(model, weights)
        if of_loss and isinstance(self.loss, nn.Module) and model is self.model:
            load_weights(self.loss, self.loss.state_dict() | of_loss)

    def drop_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def _live_state(self) -> dict[str, Any]:
        state = self.model.state_dict(keep_vars=True)
        in_model, of_loss = set(map(id, state.values())), self._loss_state(keep_vars=True)
        return state | {f"{LOSS}.{name}": value for name, value in of_loss.items() if id(value) not in in_model}

    def _frozen(self, state: dict[str, Any]) -> list[str]:
        """The keys of the model's `state` that no step changes."""
        weights = self.model.named_parameters(remove_duplicate=False)
        scales = (key for keys in quantized.scale_keys(self.model, state).values() for key in keys)
        return [*(name for name, weight in weights if not weight.requires_grad), *scales]

    def _loss_state(self, keep_vars: bool = False) -> dict[str, Any]:
        # A stock loss's class weights are an argument, not something learned.
        if isinstance(self.loss, nn.Module) and not builtin_losses.is_builtin(self.loss):
            return self.loss.state_dict(keep_vars=keep_vars)
        return {}

    def _names_by_index(self, state: dict[str, Any]) -> dict[int, str]:
        pairs = zip(state["param_groups"], self.groups(), strict=True)
        return {index: name for group, names in pairs for index, name in zip(group["params"], names, strict=True)}


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    def copy(tensor: Tensor) -> Tensor:
        return disk.copy_in_ram(tensor) if pages.mapping_of(tensor) else tensor.detach().to("cpu", copy=True)

    return map_tensors(copy, state)  # type: ignore[no-any-return]


def owned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it maps a checkpoint's file, which the next save deletes."""
    return disk.copy_in_ram(tensor) if pages.mapping_of(tensor) and not pages.own_file(tensor) else tensor


def split_snapshot(snapshot: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a snapshot into the model's part and the loss's part."""
    prefix = f"{LOSS}."
    of_loss = {name.removeprefix(prefix): value for name, value in snapshot.items() if name.startswith(prefix)}
    return {name: value for name, value in snapshot.items() if not name.startswith(prefix)}, of_loss


def load_weights(model: nn.Module, saved: dict[str, Any]) -> None:
    own = model.state_dict()
    weights: Any = OrderedDict(quantized.without_scales(model, saved))
    setattr(weights, LAYER_VERSIONS, getattr(own, LAYER_VERSIONS, None))
    with disk.CopyInPieces():
        model.load_state_dict(weights)
    quantized.load_scales(model, saved, own)


def check_same_model(saved: dict[str, Any], model: nn.Module, other_fix: str = "") -> None:
    """Refuses the weights of another model."""

    def comparable(state: dict[str, Any]) -> dict[str, Any]:  # A 4-bit layer's settings are a string of any length.
        return dict.fromkeys(state) | quantized.without_scales(model, state)

    _check_same_keys("model", comparable(saved), comparable(model.state_dict()), other_fix)


def _is_frozen(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and not value.requires_grad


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
        raise BadValue(f"{type(given).__name__} needs a closure, which dlnb doesn't support. Use another `optimizer`.")
    return given


def _check_same_keys(what: str, theirs: dict[str, Any], ours: dict[str, Any], other_fix: str) -> None:
    def describe(state: dict[str, Any], key: str) -> str:
        if key not in state:
            return "is missing"
        return f"has the shape {tuple(state[key].shape)}" if isinstance(state[key], Tensor) else "is present"

    for key in {**ours, **theirs}:
        if describe(theirs, key) != describe(ours, key):
            raise BadValue(
                f"The checkpoint is of another {what}: {key} {describe(theirs, key)} there, and "
                f"{describe(ours, key)} here. Build the same {what}{other_fix}."
            )
