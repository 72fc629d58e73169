"""Runs modules that torch.compile has wrapped without it, since compiled code would not stop at their layers."""

from contextlib import ExitStack

from torch import nn

from dlnb.core.patches import Patches
from dlnb.pipeline.common.torch_internals import COMPILED_MODULE, MODULE_CALL


def run_eagerly(model: nn.Module, cleanup: ExitStack) -> bool:
    """Lasts until `cleanup` closes. Returns whether anything was compiled."""
    patches, found = cleanup.enter_context(Patches()), False
    for module in model.modules():
        if COMPILED_MODULE in module._modules and "forward" in vars(module):
            patches.put(module, "forward", module.get_submodule(COMPILED_MODULE).__call__)
            found = True
        if vars(module).get(MODULE_CALL):
            patches.put(module, MODULE_CALL, None)
            found = True
    return found
