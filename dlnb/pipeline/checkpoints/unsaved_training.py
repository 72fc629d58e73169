"""Keeps a resume from replacing training that exists only in memory.

A model that this process has never saved to a folder or loaded from it may be resumed from there, whatever it holds.
So Run All works in a new kernel, also where an earlier cell trains the model a little.
"""

import os
import weakref
from pathlib import Path

from torch import nn

from dlnb.core.errors import BadValue
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.common.digests import digest_of

# For each model and each checkpoint's place, the digests of the weights that the model had when it was in step with it.
_IN_STEP: weakref.WeakKeyDictionary[nn.Module, dict[str, set[str]]] = weakref.WeakKeyDictionary()


def note(model: nn.Module, place: str | Path) -> None:
    """The checkpoint at `place`, a folder or an address in S3, has all that is worth keeping of the model as it is."""
    _IN_STEP.setdefault(model, {}).setdefault(_key(place), set()).add(_digest(model))


def check(model: nn.Module, place: str | Path) -> list[str]:
    """Refuses to resume from `place` if that would lose training. Returns a warning if it is saved somewhere else."""
    known = _IN_STEP.get(model, {})
    if _key(place) not in known:
        return []
    digest = _digest(model)
    holders = [key for key, digests in known.items() if digest in digests and _exists(key)]
    if _key(place) in holders:
        return []
    if holders:
        return [
            f"The model had later training, which this resume has replaced. That training is saved in {holders[0]}."
        ]
    raise BadValue(
        f"The model's weights have changed since the checkpoint in {place}, and `resume` would replace them with the "
        "older ones. To train on from the present weights, choose another `save`. To give them up, first call "
        f"dlnb.load({str(place)!r}, model)."
    )


def _key(place: str | Path) -> str:
    return place.rstrip("/") if isinstance(place, str) else os.path.realpath(place)


def _exists(key: str) -> bool:
    return key.startswith("s3://") or CheckpointFolder(Path(key)).has_checkpoint()


def _digest(model: nn.Module) -> str:
    return digest_of(dict(model.named_parameters()))
