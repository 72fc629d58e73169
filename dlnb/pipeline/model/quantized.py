"""Loads the scales of bitsandbytes' quantized weights, which state_dict returns and load_state_dict refuses."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.trees import tensors


def scale_keys(model: nn.Module, state: dict[str, Any]) -> dict[str, list[str]]:
    """For each quantized layer, by its name, the keys in `state` that describe its weight."""
    layers = {name for name, layer in model.named_modules(remove_duplicate=False) if _is_quantized(layer)}
    found: dict[str, list[str]] = {}
    for key in state if layers else ():
        # 4-bit: layer.weight.absmax and the like. 8-bit: layer.SCB and layer.weight_format.
        parent, _, last = f".{key}".rpartition(".")
        layer = parent if last in ("SCB", "weight_format") else f".{key}".rpartition(".weight.")[0]
        if layer[1:] in layers and (last in ("SCB", "weight_format") or ".weight." in f".{key}"):
            found.setdefault(layer[1:], []).append(key)
    return found


def scales(weights: Iterable[Tensor]) -> list[Tensor]:
    """The tensors that 4-bit weights keep beside their values."""
    return tensors([getattr(weight, "quant_state", None) for weight in weights])


def without_scales(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    scales = {key for keys in scale_keys(model, state).values() for key in keys}
    return {key: value for key, value in state.items() if key not in scales}


def load_scales(model: nn.Module, saved: dict[str, Any], own: dict[str, Any]) -> None:
    """Gives the model's quantized layers the scales in `saved`. `own` is the model's present state_dict."""
    for name, keys in scale_keys(model, saved).items():
        if all(key in own and torch.equal(saved[key].cpu(), own[key].cpu()) for key in keys):
            continue
        layer: Any = model.get_submodule(name)
        weight = layer.weight
        if getattr(weight, "quant_state", None) is None:
            for key in keys:
                own[key].copy_(saved[key])
        else:
            parts = {key.rpartition("weight.")[2]: saved[key] for key in keys}
            layer.quant_state = weight.quant_state = type(weight.quant_state).from_dict(parts, weight.device)


def keep_trainable(model: nn.Module, cleanup: ExitStack) -> None:
    """Stops the repacking of 4-bit weights in eval mode on some CPUs, which rounds scales and ends gradients."""
    for layer in model.modules():
        if vars(layer).get("support_avx512bf16_for_cpu"):
            layer.state_dict()  # Unpacks a weight that is packed already.
            vars(layer)["support_avx512bf16_for_cpu"] = False
            cleanup.callback(vars(layer).update, support_avx512bf16_for_cpu=True)


def is_quantized(weight: Tensor) -> bool:
    """Whether it is one of bitsandbytes, or wraps other tensors, as those of torchao do."""
    return any(hasattr(weight, name) for name in ("quant_state", "SCB", "__tensor_flatten__"))


def _is_quantized(layer: nn.Module) -> bool:
    weight = layer._parameters.get("weight")
    return hasattr(weight, "quant_state") or hasattr(weight, "SCB")
