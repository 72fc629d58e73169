"""Packs the arguments of `fit` for a detached job: one file of objects, and one of tensors that is memory-mapped."""

import mmap
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dlnb.core.errors import BadType
from dlnb.pipeline.distributed.protocol import pickling, torch_settings
from dlnb.workers.calls.module_state.changes import Tracker, WithModuleChanges

OBJECTS, TENSORS = "arguments.pkl", "arguments.pt"


def pack(arguments: dict[str, Any], folder: Path) -> pickling.Packer:
    """Returns the packer, which has recorded the modules and the code that the arguments need."""
    tensors: dict[Tensor, int] = {}
    packer = partial(pickling.Packer.numbering, tensors)

    # Pickling a tensor drops its hooks, and fails on attributes that only cloudpickle can handle.
    extras = [(w, vars(w), pickling.hooks_of(w)) for w in arguments["model"].parameters()]
    # Pickling an optimizer keeps only its state and its groups.
    own = {name: value for name, value in vars(arguments["optimizer"]).items() if name != "step"}
    content = arguments, extras, own, torch_settings.read()
    try:
        body = (used := packer()).pack(WithModuleChanges(content))
    except OSError:
        raise
    except Exception as error:
        named = ((f"`{name}`", value) for name, value in arguments.items())
        culprit = pickling.first_unpicklable(named, lambda tensor: 0 if pickling.is_plain(tensor) else None) or "A hook"
        raise BadType(
            f"{culprit} can't be sent to the workers: {error}. A detached job takes a copy of all its arguments. "
            "Give a list, a Dataset or a new DataLoader as data, or leave `background` out."
        ) from None
    if changes := Tracker(training=True).changes(used, lambda value: packer().pack(value)):
        body = (used := packer()).pack(WithModuleChanges(content, changes))
    (folder / OBJECTS).write_bytes(body)
    torch.save([(isinstance(t, torch.nn.Parameter), t.requires_grad, t.detach()) for t in tensors], folder / TENSORS)
    return used


def unpack(folder: Path) -> dict[str, Any]:
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):  # So that the system can page all of it out.
        found = torch.load(folder / TENSORS, "cpu", weights_only=True, mmap=True)
    tensors = [torch.nn.Parameter(t, grad) if is_weight else t.requires_grad_(grad) for is_weight, grad, t in found]
    arguments, extras, own, settings = pickling.unpack((folder / OBJECTS).read_bytes(), dict(enumerate(tensors)))
    torch_settings.adopt(settings)
    vars(arguments["optimizer"]).update(own)
    warnings.filterwarnings("ignore", "Seems like `optimizer.step")  # Pickling dropped the scheduler's wrapper.
    for weight, attributes, hooks in extras:
        vars(weight).update(attributes)
        pickling.set_hooks(weight, *hooks)
    for name in (OBJECTS, TENSORS):
        (folder / name).unlink()
    return dict(arguments)
